"""Notices that the script has replaced the optimizer whose steps were counted."""

import weakref
from collections.abc import Callable

from torch import nn
from torch.optim import Optimizer

from ddpwatch.compat.heap import instances
from ddpwatch.compat.internals import held_by


def when_replaced(
    optimizer: Optimizer, model: nn.Module, tell: Callable[[], None]
) -> Callable[[], object]:
    """Tells if the optimizer dies while another holds the model. Returns the call that cancels."""
    weak_model = weakref.ref(model)
    inner = id(getattr(optimizer, "optim", None))  # ZeRO's and post-local SGD's own.

    def look_for_successor() -> None:
        if (alive := weak_model()) is not None:
            own = set(map(id, alive.parameters()))
            others = (
                each
                for each in instances(Optimizer)
                if vars(each).get("param_groups") and id(each) != inner
            )
            if any(own.intersection(held_by(each)) for each in others):
                tell()

    finalizer = weakref.finalize(optimizer, look_for_successor)
    finalizer.atexit = False
    return finalizer.detach
