"""Repeats Adam's update on copies of a slice of the job's own weights, gradients and state.

The real update is not the reference: a hook may clip or clamp around it, on one rank's shard only,
and a slice need not round as the whole tensor does.
"""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from ddpwatch.compat import internals
from ddpwatch.compat.optimizers import inner_optimizers
from ddpwatch.compute.repeats import Repeats, Run
from ddpwatch.core.computations import Computation
from ddpwatch.core.text import dtype_name

UPDATE = "Adam's update"
_GPU_SLICE, _CPU_SLICE = 1 << 19, 1 << 14
_ALIGNMENT = 256
_CANDIDATES = 4
"""The largest of so many random parameters is taken, since half of a model's are small vectors."""
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_SETTINGS = ("foreach", "fused", "capturable", "maximize", "eps", "weight_decay")
_DEFAULT_RATE_AND_BETAS = (1e-3, 0.9, 0.999)


def _updating(
    rows: Sequence[Tensor], step: Tensor, optimizer: object, group: Mapping[str, Any]
) -> Callable[[], Tensor]:
    """`rows` are the gradient, the weights and the moments. The call updates a copy of them."""
    decoupled = isinstance(optimizer, AdamW) or group.get("decoupled_weight_decay")
    entering, update = torch.stack(list(rows)), adamw if decoupled else adam
    options: dict[str, Any] = {key: group[key] for key in _SETTINGS if key in group}
    options["amsgrad"] = len(rows) > 4
    # Reading a rate from a tensor could wait for the GPU.
    keys, values = ("lr", "beta1", "beta2"), (group["lr"], *group["betas"])
    given = zip(keys, values, _DEFAULT_RATE_AND_BETAS, strict=True)
    options |= {key: usual if isinstance(own, Tensor) else own for key, own, usual in given}

    def compute() -> Tensor:
        gradient, weights, first, second, *largest = (copy := entering.clone()).unbind()
        update([weights], [gradient], [first], [second], largest, [step.clone()], **options)
        return copy

    return compute


def repeat_slices(optimizers: Iterable[Any], seeds: Iterable[int], repeats: Repeats) -> None:
    """Repeats one slice for each seed, if an optimizer is torch's Adam or has that inside."""
    found = (each for o in optimizers for each in (o, *dict(inner_optimizers(o)).values()))
    adams = [each for each in found if isinstance(each, Adam | AdamW) and each.state]
    for chance in map(random.Random, seeds) if adams else ():
        _repeat_slice(chance.choice(adams), chance, repeats)


def _repeat_slice(optimizer: Adam | AdamW, chance: random.Random, repeats: Repeats) -> None:
    group = chance.choice(optimizer.param_groups)
    # ZeRO-3 empties the groups between steps, and frozen parameters have no state.
    held = [each for each in _sample(group["params"], chance) if each in optimizer.state]
    candidates = held or _sample(list(optimizer.state), chance)
    found = (_rows_of(each, optimizer.state[each]) for each in candidates)
    if not (usable := list(filter(None, found))):
        return
    rows, step = max(usable, key=lambda pair: pair[0][0].numel())
    elements, device = rows[0].numel(), rows[0].device
    size = min(elements, _CPU_SLICE if device.type == "cpu" else _GPU_SLICE)
    start = chance.randint(0, (elements - size) // _ALIGNMENT) * _ALIGNMENT
    parts = [row.view(-1)[start : start + size] for row in rows]
    repeats.run_twice(
        Run(Computation(UPDATE, dtype_name(rows[0].dtype), (size,)), str(device)),
        lambda: _updating(parts, step, optimizer, group),
    )


def _sample(tensors: Sequence[Tensor], chance: random.Random) -> list[Tensor]:
    return chance.sample(tensors, min(len(tensors), _CANDIDATES))


def _rows_of(parameter: Any, state: Any) -> tuple[list[Tensor], Tensor] | None:
    """Returns None unless the state is as torch's own Adam keeps it, and can be sliced."""
    if not (isinstance(state, Mapping) and state.keys() >= {"step", *_MOMENTS[:2]}):
        return None
    # A library may have freed the gradient. The first moment has the same range of values.
    gradient = state["exp_avg"] if parameter.grad is None else parameter.grad
    tensors = (gradient, parameter, *(state[name] for name in _MOMENTS if name in state))
    rows, step = list(map(internals.local_tensor, tensors)), state["step"]
    plain = all(type(each) in (Tensor, torch.nn.Parameter) for each in (*rows, step))
    if not plain or len({(row.shape, row.dtype, row.device, row.layout) for row in rows}) > 1:
        return None
    first = rows[0]
    real = first.is_floating_point() and (first.is_cpu or first.is_cuda) and first.numel()
    whole = all(row.is_contiguous() and row.untyped_storage().nbytes() for row in rows if real)
    return (rows, step) if real and whole else None
