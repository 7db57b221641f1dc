"""What the adapters for training libraries have in common."""

from collections.abc import Iterator, Set
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.compat.method_hooks import CallCounter
from ddpwatch.core.report import Kind
from ddpwatch.layout.adapter import Adapter, Claim, Excluded

_UNKNOWN = Excluded("not known to the wrapper")


class EngineAdapter(Adapter):
    """It finds each tensor's replicas from the marks that the library has put on it."""

    wrapper_class = ("", "")
    encloses = is_engine = True
    reducing_method: ClassVar[str]
    """The wrapper's method that averages whole gradients."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self._claims: dict[int, Claim | Excluded] = {}
        self._reductions: CallCounter | None = None

    def claims(self) -> Iterator[tuple[Tensor, Claim | Excluded]]:
        """For each tensor of the model. It may raise whatever a missing attribute does."""
        raise NotImplementedError

    def data_parallel_group(self) -> dist.ProcessGroup:
        raise NotImplementedError

    @internals.or_none
    def reducer_state(self) -> int | None:
        """The group's count of collectives will not do: losses and norms are reduced there too."""
        if self._reductions is None:
            self._reductions = CallCounter(self.wrapper, self.reducing_method)
        return self._reductions.calls if self._reductions else None

    def prepare(self) -> Set[int]:
        self._claims = {id(tensor): claim for tensor, claim in self.claims()}
        return frozenset()

    def claim(self, tensor: Tensor, kind: Kind, *, owned: bool) -> Claim | Excluded:
        return self._claims.get(id(tensor), _UNKNOWN)

    def claim_outside(self, *, trained: bool) -> Claim | None:
        group = self.gradient_group()
        return None if group is None else Claim(group, inferred=not trained)

    @internals.or_none
    def gradient_group(self) -> dist.ProcessGroup | None:
        return self.data_parallel_group()
