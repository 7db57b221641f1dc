"""Validates what the user says about the layout: the model, `group=` and `replicas=`."""

import fnmatch
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch.distributed as dist
from torch import nn

from ddpwatch.compat import internals
from ddpwatch.core.context import World
from ddpwatch.core.ranks import Group, format_ranks, replicas_of
from ddpwatch.core.report import OTHER_OPTIMIZER
from ddpwatch.core.text import bare_name, owner_of, with_blank_wrappers
from ddpwatch.layout.adapter import Excluded

Declared = Mapping[str, "dist.ProcessGroup | Iterable[int]"]
Exclusions = Mapping[str, Excluded]
"""What the launcher or a callback leaves out, by a tensor's name or a module's name and a dot."""

OF_ANOTHER_OPTIMIZER = Excluded(OTHER_OPTIMIZER, chosen=True)
_CACHE = Excluded("non-persistent, and filled before ddpwatch run attached")


@dataclass(frozen=True)
class LayoutOverrides:
    """The user's `group=`, `replicas=` and `ignore=`."""

    group: dist.ProcessGroup | None = None
    replicas: tuple[tuple[str, Group], ...] = ()
    ignore: tuple[str, ...] = ()
    excluded: Exclusions = field(default_factory=dict)
    only_persistent: bool = False
    """Leaves out non-persistent buffers, which `ddpwatch run` finds filled by each rank's batch."""
    companions: Mapping[str, nn.Module] = field(default_factory=dict)
    """Untrained models, such as a reference model, by the prefix of their tensors' names."""
    unread: tuple[str, ...] = ()
    """Sentences that say what these arguments keep from being compared."""

    def is_companion(self, path: str) -> bool:
        return bool(self.companions) and path.partition(".")[0] in self.companions

    def exclusion(self, name: str, *, persistent: bool = True) -> Excluded | None:
        if self.excluded:
            modules = (name[: end + 1] for end, character in enumerate(name) if character == ".")
            if found := next(filter(None, map(self.excluded.get, (name, *modules))), None):
                return found
        return _CACHE if self.only_persistent and not persistent else None


def replicas_of_group(group: dist.ProcessGroup) -> Group:
    return replicas_of(dist.get_process_group_ranks(group))


def require_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        several = "; put several in an nn.ModuleDict" * isinstance(model, list | tuple | dict)
        name = type(model).__name__
        raise TypeError(f"ddpwatch: model must be a torch.nn.Module, not {name}{several}")
    return model


def as_module(models: object) -> nn.Module:
    """Returns one module for a list or a dict of them. Positions or keys begin the names."""
    if isinstance(models, Mapping) and models:
        named = {str(key).replace(".", "_"): each for key, each in models.items()}
    elif isinstance(models, list | tuple) and len(models) > 1:
        named = {str(position): each for position, each in enumerate(models)}
    elif isinstance(models, list | tuple | Mapping):
        if not models:
            raise ValueError(f"ddpwatch: model is an empty {type(models).__name__}")
        return require_module(next(iter(models)))
    else:
        return require_module(models)
    return internals.module_dict({key: require_module(each) for key, each in named.items()})


def checked_group(group: object) -> dist.ProcessGroup | None:
    if group is None or isinstance(group, dist.ProcessGroup):
        return group and _registered(group, "ddpwatch: group=")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("ddpwatch: this rank is not a member of group=; pass its own group")
    hint = "; pass mesh.get_group()" if hasattr(group, "get_group") else ""
    raise TypeError(f"ddpwatch: group must be a process group; got {group!r:.80}{hint}")


def _registered(group: dist.ProcessGroup, what: str) -> dist.ProcessGroup:
    try:
        dist.get_process_group_ranks(group)
    except KeyError:
        raise ValueError(
            f"{what} is no group of this world's ranks: it was destroyed, or it spans torchft's "
            "replica groups, which cannot be compared"
        ) from None
    return group


def declarations(replicas: object, world: World) -> tuple[tuple[str, Group], ...]:
    """Validates `replicas=`. The first pattern that matches a name decides."""
    if replicas is None:
        return ()
    if not isinstance(replicas, Mapping) or not all(isinstance(key, str) for key in replicas):
        raise TypeError(
            "ddpwatch: replicas must map glob patterns to process groups or lists of ranks, "
            f'such as {{"experts.*": [0, 2]}}; got {replicas!r:.80}'
        )
    return tuple((key, _members(key, value, world)) for key, value in replicas.items())


def _members(pattern: str, value: object, world: World) -> Group:
    what = f"ddpwatch: replicas[{pattern!r}]"
    if isinstance(value, dist.ProcessGroup):
        return replicas_of_group(_registered(value, what))
    ranks = list(value) if isinstance(value, Iterable) else [None]
    if not all(isinstance(rank, numbers.Integral) for rank in ranks):
        raise TypeError(f"{what} must be this rank's process group or a list of global ranks")
    found = replicas_of(int(rank) for rank in ranks if rank is not None)
    if world.size == 1:  # A script that is tried in one process should still run.
        return replicas_of([world.rank])
    if world.rank not in found.ranks:
        raise ValueError(f"{what} must include this rank, {world.rank}; got {list(found.ranks)}")
    if found.ranks[0] < 0 or found.ranks[-1] >= world.size:
        raise ValueError(
            f"{what} names {format_ranks(found.ranks)}, but the job has {world.size} ranks"
        )
    return found


def matches(names: Iterable[str], pattern: str) -> bool:
    """Whether a pattern of `ignore=` or `replicas=` matches one of a tensor's names.

    Either may have or lack the components that wrappers add, such as `module.`. A pattern for a
    parameter also matches its optimizer state.
    """
    spells_wrapper, patterns = bare_name(pattern) != pattern, {pattern, _unwrapped(pattern)}
    forms = set()
    for name in names:
        # A wildcard may stand for a whole wrapper, but `*_module.*` must not match inside one.
        wrapped = name if spells_wrapper else with_blank_wrappers(name)
        forms |= {wrapped, bare_name(name), bare_name(owner_of(name))}
    return any(form == p or fnmatch.fnmatchcase(form, p) for form in forms for p in patterns)


def _unwrapped(pattern: str) -> str:
    """Drops the wrappers before the first wildcard, unless the pattern would then begin with it."""
    literal = re.split(r"[*?[]", pattern, maxsplit=1)[0]
    return bare + pattern[len(literal) :] if (bare := bare_name(literal)) else pattern
