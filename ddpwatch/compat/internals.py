"""Every private attribute of torch that ddpwatch reads. Each reader degrades when it is absent."""

import enum
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

P = ParamSpec("P")
T = TypeVar("T")


def _or_none(builder: Callable[P, T]) -> Callable[P, T | None]:
    @functools.wraps(builder)
    def degrading(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return builder(*args, **kwargs)
        except (AttributeError, RuntimeError):
            return None

    return degrading


def loaded_class(module: str, name: str) -> tuple[type, ...]:
    """For `isinstance`, without a slow import: whoever holds an instance has made it."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if isinstance(found, type) else ()


# Process groups


def default_group() -> dist.ProcessGroup:
    return dist.distributed_c10d._get_default_group()


def default_store() -> dist.Store:
    """The object that lives exactly as long as the default process group is registered."""
    return dist.distributed_c10d._get_default_store()


def sequence_number(group: Any) -> int | None:
    """How many collectives this rank has started on the group. It is read at every step."""
    try:
        count: int = group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):
        return None
    return count


@_or_none
def existing_group(ranks: Iterable[int]) -> dist.ProcessGroup | None:
    """The oldest group of exactly these ranks, which is the same one on each of them."""
    wanted = set(ranks)
    groups = dist.distributed_c10d._world.pg_group_ranks
    return next((group for group, members in groups.items() if members.keys() == wanted), None)


def weak_group(group: dist.ProcessGroup | None) -> Callable[[], dist.ProcessGroup | None]:
    """A group that is held keeps its connections and its store open after it is destroyed."""
    try:
        return weakref.ref(group)
    except TypeError:
        return lambda: group


# Modules and their wrappers


def registries(
    module: nn.Module,
) -> tuple[Mapping[str, Any], Mapping[str, Any], Mapping[str, Any]]:
    """A module's own parameters, buffers and children: ten times faster than `named_*`."""
    return module._parameters, module._buffers, module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


class Wrapper(enum.Enum):
    DDP = enum.auto()
    REPLICATE = enum.auto()
    FSDP1 = enum.auto()
    FSDP2 = enum.auto()


_WRAPPERS = {
    Wrapper.DDP: ("torch.nn.parallel", "DistributedDataParallel"),
    Wrapper.REPLICATE: ("torch.distributed._composable.replicate", "DDP"),
    Wrapper.FSDP1: ("torch.distributed.fsdp", "FullyShardedDataParallel"),
    Wrapper.FSDP2: ("torch.distributed.fsdp", "FSDPModule"),
}


def wrapper_of(kind: type) -> Wrapper | None:
    return next((w for w, path in _WRAPPERS.items() if issubclass(kind, loaded_class(*path))), None)


def enclosing_classes() -> tuple[type, ...]:
    """The wrappers that hold a model without leaving a trace on it."""
    return loaded_class(*_WRAPPERS[Wrapper.DDP]) + loaded_class(*_WRAPPERS[Wrapper.FSDP1])


def is_under_fsdp(module: nn.Module) -> bool:
    """FSDP marks the modules that it manages, for the compiler's sake."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def pipeline_stage_class() -> tuple[type, ...]:
    return loaded_class("torch.distributed.pipelining.stage", "_PipelineStageBase")


@_or_none
def ddp_of_replicate(module: nn.Module) -> Any:
    """The DDP that `replicate()` builds in its first forward pass."""
    replicate = sys.modules["torch.distributed._composable.replicate"].replicate
    return replicate.state(module)._ddp


def ddp_ignored(ddp: Any) -> set[int]:
    """The ids of the parameters and buffers that DDP was told to leave alone."""
    names = getattr(ddp, "parameters_to_ignore", ())
    if not names:
        return set()
    inner: nn.Module = ddp.module
    named = [*inner.named_parameters(remove_duplicate=False), *inner.named_buffers()]
    # DDP writes the name of a parameter of the root module with a leading dot in one place.
    ignored = {id(tensor) for name, tensor in named if name in names or f".{name}" in names}
    return ignored - set(map(id, getattr(ddp, "_delay_all_reduce_params", ())))


def rebroadcasts_buffers(ddp: Any) -> bool:
    """The DDP inside `replicate()` never does, since it holds parameters only."""
    return bool(ddp.broadcast_buffers and getattr(ddp, "named_module_buffers", True))


@_or_none
def ddp_parameters(ddp: Any) -> list[Tensor]:
    """The parameters whose gradients DDP averages: those that were trainable when it was built."""
    held = list(ddp._module_parameters)
    hooked = len(ddp.reducer.get_backward_stats())
    if hooked < len(held):
        held = [parameter for parameter in held if parameter.requires_grad]
    if hooked < len(held):
        held = list(filter(may_be_reduced, held))
    return [*held, *getattr(ddp, "_delay_all_reduce_params", ())]


def may_be_reduced(parameter: Tensor) -> bool:
    """A reducer keeps alive the gradient accumulators that it hooked; others die at once."""
    with torch.inference_mode(False), torch.enable_grad():
        metadata: Any = torch.autograd.graph.get_gradient_edge(parameter).node.metadata
        metadata["ddpwatch"] = True
        metadata = torch.autograd.graph.get_gradient_edge(parameter).node.metadata
        return bool(metadata.pop("ddpwatch", False))


@_or_none
def reducer_trace(ddp: Any) -> list[int] | None:
    """Timings that change whenever the reducer runs."""
    if getattr(ddp, "_use_python_reducer", False):
        return None
    return list(ddp.reducer.get_backward_stats())


@_or_none
def has_joined(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


@dataclass(frozen=True)
class FlatPiece:
    """The part of an original parameter that lies in this rank's shard of an FSDP1 unit."""

    name: str
    """Relative to the unit."""
    owner: Tensor
    """What the optimizer holds: the original parameter, or the flat one."""
    data: Tensor
    shape: tuple[int, ...]
    start: int
    """Where `data` begins in the flattened original."""


@dataclass(frozen=True)
class FlatUnit:
    pieces: list[FlatPiece]
    hidden: set[tuple[int, str]]
    """The (id of module, attribute) under which views of the flat parameter may be registered."""


@_or_none
def flat_unit(fsdp: Any) -> FlatUnit:
    if fsdp._handle is None:
        return FlatUnit([], set())
    flat = fsdp._handle.flat_param
    # After a forward pass without a backward one, `data` is still the gathered whole.
    shard = getattr(flat, "_local_shard", flat).detach()
    owners = flat._params or [flat] * len(flat._fqns)
    pieces = []
    for name, owner, shape, part in zip(
        flat._fqns, owners, flat._shapes, flat._shard_param_infos, strict=True
    ):
        offset, numel = (part.offset_in_shard, part.numel_in_shard) if part.in_shard else (0, 0)
        data = shard[offset : offset + numel]
        pieces.append(FlatPiece(name, owner, data, tuple(shape), part.intra_param_start_idx or 0))
    hidden = {(id(i.module), i.param_name) for i in (*flat._param_infos, *flat._shared_param_infos)}
    return FlatUnit(pieces, hidden | {(id(fsdp.module), "_flat_param")})


def fsdp1_groups(fsdp: Any) -> tuple[dist.ProcessGroup | None, dist.ProcessGroup | None]:
    """The groups across which the unit is sharded and replicated."""
    if fsdp.sharding_strategy.name == "NO_SHARD":
        return None, fsdp.process_group
    return fsdp.process_group, getattr(fsdp, "_inter_node_pg", None)


def _fsdp2_parameter_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return [g for g in ([state._fsdp_param_group] if groups is None else groups) if g is not None]


@_or_none
def fsdp2_shards(module: nn.Module) -> dict[tuple[int, str], Tensor]:
    """Sharded parameters by (id of module, attribute), under which a gathered copy may stand."""
    shards = {}
    for group in _fsdp2_parameter_groups(module):
        for parameter in group.fsdp_params:
            info = parameter._module_info
            holders = [info.module, *info.shared_modules]
            for holder, name in zip(
                holders, [info.param_name, *info.shared_param_names], strict=True
            ):
                shards[id(holder), name] = parameter.sharded_param
    return shards


@_or_none
def fsdp2_group(module: nn.Module) -> dist.ProcessGroup | None:
    """The group that averages gradients last: the replicas', if there are any."""
    for group in _fsdp2_parameter_groups(module):
        found: dist.ProcessGroup | None = getattr(group.mesh_info, "replicate_process_group", None)
        return found or group.mesh_info.shard_process_group
    return None


# Optimizers


def held_by(optimizer: Any) -> dict[int, int]:
    """The position of each of the optimizer's parameters, by its id."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return {id(parameter): position for position, parameter in enumerate(parameters)}


def runs_step_hooks(optimizer: object) -> bool:
    """Wrappers that derive from `Optimizer` without initialising it take no hooks."""
    return isinstance(optimizer, Optimizer) and "_optimizer_step_pre_hooks" in vars(optimizer)


def wraps_step(optimizer: Optimizer) -> bool:
    """False for a wrapper that makes the tables of hooks by hand, so that nothing runs them."""
    return hasattr(type(optimizer).step, "hooked") or "_zero_grad_profile_name" in vars(optimizer)


def is_step_frame(frame: FrameType, optimizer: Optimizer) -> bool:
    """Whether this is the function in which torch runs the optimizer's hooks."""
    return (
        frame.f_code.co_name == "wrapper"
        and frame.f_globals.get("__name__") == Optimizer.__module__
        and frame.f_locals.get("self") is optimizer
    )


def is_state_initialiser(frame: FrameType) -> bool:
    """Whether this is where distributed checkpointing steps an optimizer with zero gradients."""
    return frame.f_code.co_name == "_init_optim_state"


# Distributed tensors


def dtensor_class() -> tuple[type, ...]:
    return loaded_class("torch.distributed.tensor", "DTensor")


def local_tensor(tensor: Tensor) -> Tensor:
    """Unlike `to_local()`, this makes no view and no autograd node."""
    return getattr(tensor, "_local_tensor", tensor)


def completed(tensor: Tensor) -> Tensor:
    """The result of an asynchronous collective, after the wait that its next use would make."""
    kind = loaded_class("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    return tensor.trigger_wait() if isinstance(tensor, kind) else tensor  # type: ignore[attr-defined]


# Where a shard lies in its whole tensor


@dataclass(frozen=True)
class MeshPlacement:
    """How a tensor of this shape is laid out over a device mesh."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]


def mesh_placement(tensor: Tensor) -> MeshPlacement | None:
    """Also for the plain parameters that stand in for DTensors under DDP."""
    spec = tensor if isinstance(tensor, dtensor_class()) else getattr(tensor, "_st_info", None)
    return _mesh_placement(spec)


def _mesh_placement(spec: Any) -> MeshPlacement | None:
    if not hasattr(spec, "placements"):
        return None
    return MeshPlacement(spec.device_mesh, tuple(spec.placements), tuple(spec.shape))


def sharding_of(placement: Any) -> tuple[int, int] | None:
    """The axis that a `Shard` or `_StridedShard` cuts, and into how many stripes before that."""
    if not {"Shard", "_StridedShard"} & {base.__name__ for base in type(placement).__mro__}:
        return None
    return int(placement.dim), int(getattr(placement, "split_factor", 1))


@dataclass(frozen=True)
class FlatOrigin:
    """What a parameter was before FSDP1 flattened it."""

    aliases: tuple[str, ...] = ()
    """The other names under which it was tied, relative to the unit."""
    spread: MeshPlacement | None = None
    """For a DTensor, of which the unit holds the local part."""


@_or_none
def flat_origins(fsdp: Any) -> dict[str, FlatOrigin]:
    """By the name of each piece of the unit."""
    flat = fsdp._handle.flat_param
    aliases: dict[str, list[str]] = {}
    for info in flat._shared_param_infos:
        first = f"{info.prim_module_name}.{info.prim_param_name}".lstrip(".")
        aliases.setdefault(first, []).append(f"{info.module_name}.{info.param_name}".lstrip("."))
    return {
        name: FlatOrigin(tuple(aliases.get(name, ())), _mesh_placement(extension))
        for name, extension in zip(flat._fqns, flat._param_extensions, strict=True)
    }
