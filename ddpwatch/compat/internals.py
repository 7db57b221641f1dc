"""The private attributes of torch that ddpwatch reads. A wrapper's are in its adapter.

Each reader degrades when its attribute is absent.
"""

import contextlib
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import _disable_current_modes

P = ParamSpec("P")
T = TypeVar("T")


def or_none(reader: Callable[P, T]) -> Callable[P, T | None]:
    """Makes a reader of private attributes return None where this torch lacks them."""

    @functools.wraps(reader)
    def degrading(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return reader(*args, **kwargs)
        except (AttributeError, RuntimeError):
            return None

    return degrading


def loaded_class(module: str, name: str) -> tuple[type, ...]:
    """Returns the class as a tuple for `isinstance`, or () if its module is not imported."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if isinstance(found, type) else ()


# Process groups


def timeout_of(store: Any) -> float:
    """Returns the seconds that the job allows a wait on its store."""
    return float(store.timeout.total_seconds())


def default_group() -> dist.ProcessGroup:
    return dist.distributed_c10d._get_default_group()


def default_store() -> dist.Store:
    """Returns the store, which lives exactly as long as the default group is registered."""
    return dist.distributed_c10d._get_default_store()


SEQUENCE_NUMBER = "_get_sequence_number_for_group"


def sequence_number(group: Any) -> int | None:
    """Returns how many collectives this rank has started on the group. Each step calls it."""
    try:
        count: int = getattr(group, SEQUENCE_NUMBER)()
    except (AttributeError, RuntimeError):
        return None
    return count


@or_none
def existing_group(ranks: Iterable[int]) -> dist.ProcessGroup | None:
    """Returns the oldest group of exactly these ranks, which is the same on each of them."""
    wanted = set(ranks)
    groups = dist.distributed_c10d._world.pg_group_ranks
    return next((group for group, members in groups.items() if members.keys() == wanted), None)


@or_none
def collectives_on_all_groups() -> int:
    return sum(sequence_number(group) or 0 for group in dist.distributed_c10d._world.pg_group_ranks)


def weak_group(group: dist.ProcessGroup | None) -> Callable[[], dist.ProcessGroup | None]:
    """Returns a weak reference. A strong one would keep a destroyed group's connections open."""
    try:
        return weakref.ref(group)
    except TypeError:
        return lambda: group


# Modules


def registries(module: nn.Module) -> tuple[Mapping[str, Any], Mapping[str, Any], Mapping[str, Any]]:
    """Returns a module's own parameters, buffers and children, ten times faster than `named_*`."""
    return module._parameters, module._buffers, module._modules


def named_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields each module once. It calls none of their methods, which attributes can shadow."""
    pending, seen = [("", root)], set()
    while pending:
        path, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            children = reversed(list(registries(module)[2].items()))
            pending += ((f"{path}.{n}" if path else n, c) for n, c in children if c is not None)


def children(module: nn.Module) -> list[nn.Module]:
    return [child for child in registries(module)[2].values() if child is not None]


def named_tensors(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the registered parameters and buffers."""
    for path, module in named_modules(root):
        parameters, buffers, _ = registries(module)
        for name, tensor in (*parameters.items(), *buffers.items()):
            if tensor is not None:
                yield f"{path}.{name}" if path else name, tensor


def module_dict(modules: Mapping[str, nn.Module]) -> nn.ModuleDict:
    """Returns a ModuleDict of the modules, even under names that it refuses, such as "train"."""
    container = nn.ModuleDict()
    container._modules.update(modules)
    return container


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def pipeline_stage_class() -> tuple[type, ...]:
    return loaded_class("torch.distributed.pipelining.stage", "_PipelineStageBase")


def may_be_reduced(parameter: Tensor) -> bool:
    """Whether something, such as DDP's reducer, keeps its gradient accumulator alive."""
    # An accumulator that nothing holds is made anew for each call, and so loses the mark.
    with torch.inference_mode(False), torch.enable_grad():
        metadata: Any = torch.autograd.graph.get_gradient_edge(parameter).node.metadata
        metadata["ddpwatch"] = True
        metadata = torch.autograd.graph.get_gradient_edge(parameter).node.metadata
        return bool(metadata.pop("ddpwatch", False))


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


after_backward: Callable[[Callable[[], None]], None]
after_backward = torch.autograd.Variable._execution_engine.queue_callback
"""Queues a function, from within a backward pass, to be called as that pass ends."""


raw_stream: Callable[[int], int] | None = getattr(torch._C, "_cuda_getCurrentRawStream", None)
"""Returns a device's current stream without a Python frame. It is None in a build without CUDA."""


without_overrides: Callable[[], contextlib.AbstractContextManager[None]]
without_overrides = torch._C.DisableTorchFunction
"""Turns off `__torch_function__`, which slows each tensor method under `set_default_device`."""


without_autocast: Callable[[], contextlib.AbstractContextManager[None]]
without_autocast = torch._C._DisableAutocast


def flash_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Leaves torch no choice of kernel. It might choose cuDNN's, and first load that library."""
    if query.is_cpu:
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, True)[0]
    return torch._scaled_dot_product_flash_attention(query, key, value, 0.0, True)[0]


def has_cuda_context() -> bool:
    """Whether this process has used its current GPU, so that using it costs no further memory."""
    native: Any = torch._C
    cuda = torch.cuda
    return bool(cuda.is_initialized() and native._cuda_hasPrimaryContext(cuda.current_device()))


version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
"""Returns a counter that rises with each change in place, except one through `.data`."""


def renormalises(module: nn.Module) -> bool:
    """Whether its forward pass writes to its weight, as an embedding with `max_norm` does."""
    return vars(module).get("max_norm") is not None


def holds_packed_bits(module: nn.Module | None, name: str) -> bool:
    """Whether bitsandbytes stores 4-bit codes here in a float dtype, so that some read as NaN."""
    return module is not None and name == "weight" and "quant_storage" in vars(module)


def no_backward_follows() -> bool:
    """Whether this forward pass is an evaluation.

    Reentrant activation checkpointing also runs without gradients, but it turns off forward AD.
    """
    inside_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return not (torch.is_grad_enabled() or inside_function)


def in_transform() -> bool:
    """Whether a `torch.func` transform is active, under which new tensors have no memory."""
    return bool(torch._C._are_functorch_transforms_active())


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides operations from dispatch modes. Selective checkpointing counts those of a pass."""
    with _disable_current_modes(), torch.no_grad():
        yield


def is_compiling() -> bool:
    """Whether this thread is inside the compiler, which may be timing kernels."""
    return torch._guards.CompileContext.try_get() is not None


def never_compile(function: Any) -> None:
    """Keeps Dynamo from compiling the function.

    Unlike `torch.compiler.disable`, it adds nothing to a call, and does not cover callees.
    """
    eval_frame: Any = torch._dynamo.eval_frame
    eval_frame.skip_code(function.__code__)


def outside_graph(
    function: Callable[..., None], if_traced: Callable[[], None]
) -> Callable[..., None]:
    """Returns a step hook that breaks a compiled graph to call `function`.

    If the graph must not break, as under `fullgraph=True`, the hook is left out of it, and
    `if_traced` is called once, during compilation.
    """
    disabled = torch.compiler.disable(function)

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def must_not_end() -> bool:
        tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        if whole := bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False)):
            if_traced()
        return whole

    is_compiling = torch.compiler.is_dynamo_compiling
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

    def hook(optimizer: object, args: object, kwargs: object) -> None:
        if not is_compiling():
            compiler = set_eval_frame(None)  # This is all that `disabled` would do, but quicker.
            try:
                function(optimizer, args, kwargs)
            finally:
                set_eval_frame(compiler)
        elif not must_not_end():
            disabled(optimizer, args, kwargs)

    never_compile(hook)
    return hook


def placeholder_elements(parameter: Tensor) -> int:
    """Returns the true size of a parameter that ZeRO-3 has emptied, and 0 for any other."""
    elements = getattr(parameter, "ds_numel", 0)
    return elements if isinstance(elements, int) and elements and not parameter.numel() else 0


def partition_elements(parameter: Any) -> int:
    """Returns the size of each rank's part of a ZeRO-3 parameter, with its padding."""
    return int(parameter.ds_tensor.ds_numel)


# Optimizers


def steps_in_backward(parameter: Tensor) -> bool:
    """Whether torch's `_apply_optimizer_in_backward` has given it an optimizer."""
    return hasattr(parameter, "_in_backward_optimizers")


def runs_step_hooks(optimizer: object) -> bool:
    """Whether it takes step hooks. A wrapper that never calls `Optimizer.__init__` does not."""
    return isinstance(optimizer, Optimizer) and "_optimizer_step_pre_hooks" in vars(optimizer)


def wraps_step(optimizer: Optimizer) -> bool:
    """Whether torch has wrapped `step` to run the hooks. Some wrappers only make hook tables."""
    return hasattr(type(optimizer).step, "hooked") or "_zero_grad_profile_name" in vars(optimizer)


def is_step_frame(frame: FrameType, optimizer: Optimizer) -> bool:
    """Whether this is the function in which torch runs the optimizer's hooks."""
    return (
        frame.f_code.co_name == "wrapper"
        and frame.f_globals.get("__name__") == Optimizer.__module__
        and frame.f_locals.get("self") is optimizer
    )


def is_state_initialiser(frame: FrameType) -> bool:
    """Whether torch's or torchtitan's checkpointing steps an optimizer here, to make its state."""
    return frame.f_code.co_name in ("_init_optim_state", "init_optim_state")


# Distributed tensors


def dtensor_class() -> tuple[type, ...]:
    return loaded_class("torch.distributed.tensor", "DTensor")


def sharded_tensor_class() -> tuple[type, ...]:
    return loaded_class("torch.distributed._shard.sharded_tensor", "ShardedTensor")


def local_tensor(tensor: Tensor) -> Tensor:
    """Returns a DTensor's local tensor, without the view and the autograd node of `to_local()`."""
    return getattr(tensor, "_local_tensor", tensor)


def completed(tensor: Tensor) -> Tensor:
    """Returns the result of an asynchronous collective, after the wait that its next use makes."""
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
    """Returns the placement of a DTensor, or of the plain parameter that replaces one under DDP."""
    spec = tensor if isinstance(tensor, dtensor_class()) else getattr(tensor, "_st_info", None)
    return placement_of_spec(spec)


def placement_of_spec(spec: Any) -> MeshPlacement | None:
    """Returns the placement of a DTensor, or of the record that a wrapper keeps of one."""
    if not hasattr(spec, "placements"):
        return None
    return MeshPlacement(spec.device_mesh, tuple(spec.placements), tuple(spec.shape))


def sharding_of(placement: Any) -> tuple[int, int] | None:
    """Returns the axis that a `Shard` or `_StridedShard` cuts, and its number of stripes."""
    if not {"Shard", "_StridedShard"} & {base.__name__ for base in type(placement).__mro__}:
        return None
    return int(placement.dim), int(getattr(placement, "split_factor", 1))
