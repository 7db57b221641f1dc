"""The adapters for `DistributedDataParallel` and its composable form, `replicate()`."""

import sys
from collections.abc import Set
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat.internals import may_be_reduced, named_tensors, or_none
from ddpwatch.core.records import Reducer
from ddpwatch.core.report import Kind
from ddpwatch.layout.adapter import Adapter, Claim, Excluded

_REBROADCAST = Excluded("re-broadcast by DDP", final=True)


class DDPAdapter(Adapter):
    """The adapter for DDP, which replicates every tensor across its process group."""

    wrapper_class = ("torch.nn.parallel", "DistributedDataParallel")
    encloses = allows_unused = True
    reducer = Reducer(
        "DDP's reducer",
        "Call the wrapper, model(x), not model.module(x) or a method that calls self.forward. "
        "Leave no_sync() for the last micro-batch. Use loss.backward(), not autograd.grad, "
        "and have forward return tensors, or tuples or dicts of them.",
        "Look for steps that are unlike the others, such as an epoch's last one under no_sync().",
    )

    _reduced: set[int] | None = None
    """The ids of the parameters whose gradients it averages. None if this torch does not tell."""
    _ignored: Set[int] = frozenset()

    @property
    def ddp(self) -> Any:
        return self.wrapper

    @or_none
    def reducer_state(self) -> list[int] | None:
        if getattr(self.ddp, "_use_python_reducer", False):
            return None
        return list(self.ddp.reducer.get_backward_stats())

    def under_join(self) -> bool:
        return bool(getattr(getattr(self.ddp, "_join_config", None), "enable", False))

    def prepare(self) -> Set[int]:
        if self._reduced is None:  # Only once: parameters may be frozen or unfrozen later.
            self._reduced = _reduced_ids(self.ddp)
        self._ignored = _ignored_ids(self.ddp)
        return self._reduced or frozenset()

    def claim(self, tensor: Tensor, kind: Kind, *, owned: bool) -> Claim | Excluded | None:
        ddp = self.ddp
        if id(tensor) in self._ignored:
            return Excluded("ignored by DDP", chosen=True)
        # The DDP inside `replicate()` holds parameters only, so it broadcasts no buffer.
        broadcasts = ddp.broadcast_buffers and getattr(ddp, "named_module_buffers", True)
        if kind is Kind.BUFFER and broadcasts:
            return _REBROADCAST
        reduced = self._reduced is None or id(tensor) in self._reduced
        return Claim(ddp.process_group, reduced=reduced)

    def overwrites(self, tensor: Tensor, kind: Kind) -> bool:
        if kind is not Kind.BUFFER or self.ddp is None or self.ddp.process_group.rank() == 0:
            return False
        self._ignored = self._ignored or _ignored_ids(self.ddp)
        return self.claim(tensor, kind, owned=False) is _REBROADCAST

    def claim_outside(self, *, trained: bool) -> Claim | None:
        # What this optimizer does not train may be any rank's private tensor.
        return Claim(self.ddp.process_group, inferred=not trained)

    def averages_after_hooks(self) -> dist.ProcessGroup | None:
        ddp = self.ddp
        in_hooks = ("_use_python_reducer", "_delay_all_reduce_params")
        if ddp is None or any(getattr(ddp, name, False) for name in in_hooks):
            return None
        return self.gradient_group()

    def gradient_group(self) -> dist.ProcessGroup | None:
        return self.ddp.process_group  # type: ignore[no-any-return]


def _ignored_ids(ddp: Any) -> set[int]:
    """Returns the ids of the parameters and buffers that DDP was told to leave alone."""
    if not (names := getattr(ddp, "parameters_to_ignore", ())):
        return set()
    named = named_tensors(ddp.module)
    # DDP writes the name of a parameter of the root module with a leading dot in one place.
    ignored = {id(tensor) for name, tensor in named if name in names or f".{name}" in names}
    return ignored - set(map(id, getattr(ddp, "_delay_all_reduce_params", ())))


@or_none
def _reduced_ids(ddp: Any) -> set[int]:
    """Returns the ids of the parameters that were trainable when DDP was built."""
    held = list(ddp._module_parameters)
    hooked = len(ddp.reducer.get_backward_stats())
    if hooked < len(held):
        held = [parameter for parameter in held if parameter.requires_grad]
    if hooked < len(held):
        held = list(filter(may_be_reduced, held))
    return set(map(id, [*held, *getattr(ddp, "_delay_all_reduce_params", ())]))


class ReplicateAdapter(DDPAdapter):
    """The adapter for `replicate()`, which builds its DDP only in the first forward pass."""

    wrapper_class = ("torch.distributed._composable.replicate", "DDP")
    encloses = False

    @property
    @or_none
    def ddp(self) -> Any:
        replicate = sys.modules[self.wrapper_class[0]].replicate
        return getattr(replicate.state(self.wrapper), "_ddp", None)

    @property
    def active(self) -> bool:
        return self.ddp is not None

    def claim(self, tensor: Tensor, kind: Kind, *, owned: bool) -> Claim | Excluded | None:
        if not self.active:
            return Excluded("replicate() has not run yet")
        return super().claim(tensor, kind, owned=owned)
