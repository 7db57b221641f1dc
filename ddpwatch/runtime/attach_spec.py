"""What a monitor is made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ddpwatch.compat.optimizers import trainers_of
from ddpwatch.compat.world import current_world
from ddpwatch.core.options import Options, resolve
from ddpwatch.layout import LayoutOverrides, as_module, checked_group, declarations
from ddpwatch.layout.overrides import Exclusions
from ddpwatch.runtime import hooks
from ddpwatch.sampling.probe import MidStep

_UNWATCHED_PARTS = (
    "the learning rates are NOT COMPARED, since no optimizer is watched. Each rank updates a part "
    "of the weights and the result is gathered, so a wrong rate leaves them equal. Pass the "
    "optimizer to attach()"
)


@dataclass(frozen=True)
class AttachSpec:
    """The validated arguments of `attach`, and what only the launcher and the callbacks set."""

    model: nn.Module
    optimizers: tuple[Any, ...]
    options: Options
    overrides: LayoutOverrides
    mid_step: MidStep | None = None
    """Set by `ddpwatch run`, which attaches from inside the first step."""

    @classmethod
    def from_arguments(
        cls,
        arguments: Mapping[str, Any],
        excluded: Exclusions | None = None,
        mid_step: MidStep | None = None,
        companions: Mapping[str, nn.Module] | None = None,
    ) -> "AttachSpec":
        model = as_module(arguments["model"])
        options, group = resolve(arguments), checked_group(arguments.get("group"))
        replicas = declarations(arguments.get("replicas"), current_world())
        hooked, launched = hooks.all_hookable(arguments["optimizer"]), mid_step is not None
        unread: tuple[str, ...] = ()
        if not hooked:
            # `monitor.step()` would find the weights not yet final, or made equal by the gather.
            # Declared replicas may be meant to agree only at that call.
            found = trainers_of(model)
            alone = len(found) == 1 and not replicas
            needed = (e for e in found if e.gathers_late() or (alone and e.may_partition()))
            hooked = tuple(each.optimizer for each in needed)
            if not hooked and any(each.may_partition() for each in found):
                unread = (_UNWATCHED_PARTS,)
        overrides = LayoutOverrides(
            group, replicas, options.ignore, excluded or {}, launched, companions or {}, unread
        )
        return cls(model, hooked, options, overrides, mid_step)
