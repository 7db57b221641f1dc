"""Healthy jobs are in sync with full coverage, and end with the same bits as unwatched ones."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from tests.fsdp import jobs
from tests.fsdp.jobs import Net, evaluate, fsdp1, fsdp2, mesh, with_tensor_parallelism, with_tp
from tests.training import adam, backward, inputs, loss_of

STEPS = 5
BF16 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
ORIGINAL = {"use_orig_params": True}


def plain(model, optimizer, step, stream=None):
    backward(model, optimizer, step, stream)
    optimizer.step()


def evaluating(model, optimizer, step):
    plain(model, optimizer, step)
    evaluate(model, batches=3)


def accumulating(model, optimizer, step):
    optimizer.zero_grad()
    for last in (False, False, True):
        held = contextlib.nullcontext()
        if isinstance(model, FullyShardedDataParallel):
            held = held if last else model.no_sync()
        else:
            model.set_requires_gradient_sync(last)
            model.set_reshard_after_backward(last)
        with held:
            loss_of(model, step).backward()
    optimizer.step()


def two_passes(model, optimizer, step):
    optimizer.zero_grad()
    (loss_of(model, step) + loss_of(model, step + 50)).backward()
    optimizer.step()


def with_closure(model, optimizer, step):
    optimizer.step(lambda: backward(model, optimizer, step))


def unsharding_early(model, optimizer, step):
    plain(model, optimizer, step)
    model.unshard(async_op=step % 2 == 0)


def merging_for_generation(model, optimizer, step):
    """As with a LoRA adapter, the gathered copy is changed on purpose, and then dropped."""
    plain(model, optimizer, step)
    model.unshard()
    for parameter in (*model.stem.parameters(), *model.head.parameters()):
        parameter.data += 1
    evaluate(model, batches=2)
    model.reshard()


def summoning(model, optimizer, step):
    evaluating(model, optimizer, step)
    with FullyShardedDataParallel.summon_full_params(model):
        for parameter in model.parameters():
            parameter.data *= 0.5


def loading(model, optimizer, step):
    saved = {name: tensor.clone() * 0.5 for name, tensor in model.state_dict().items()}
    evaluating(model, optimizer, step)
    model.load_state_dict(saved)


def evaluating_in_full_precision(model, optimizer, step):
    plain(model, optimizer, step)
    evaluate(model.eval())
    model.train()


def in_inference_mode(model, optimizer, step):
    plain(model, optimizer, step)
    with torch.inference_mode():
        model(inputs(0))
    model.reshard()


def prefetching():
    model = fsdp2()
    model.set_modules_to_forward_prefetch(list(model.blocks))
    model.blocks[1].set_modules_to_backward_prefetch([model.blocks[0]])
    return model


def checkpointed(wrap, outside=False, **options):
    model = wrap() if outside else Net()
    for number, block in enumerate(model.blocks):
        model.blocks[number] = checkpoint_wrapper(block, **options)
    return model if outside else wrap(model)


NOT_SAVED = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


class Lookup(nn.Embedding):
    """Each rank renormalises the rows of its own batch, in its gathered copy."""

    def __init__(self):
        super().__init__(50, 10, max_norm=1.0)

    def forward(self, x):
        return super().forward((x[:, 0].abs() * 1000).long() % 50)


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def changed(**modules):
    model = Net()
    for name, module in modules.items():
        setattr(model, name, module)
    return model


def partly_frozen():
    model = Net()
    model.blocks[0].requires_grad_(False)
    model.stem.bias.requires_grad_(False)
    return model


def frozen_and_kept():
    model = fsdp2(partly_frozen(), reshard_after_forward=False)
    model.blocks[0].set_reshard_after_backward(False)
    return model


def tied():
    model = Net()
    model.blocks[0].down.bias = model.stem.bias
    return fully_shard(model, mesh=mesh())


def grouped():
    model = Net()
    fully_shard(list(model.blocks), mesh=mesh())
    return fully_shard(model, mesh=mesh())


def by_columns(parameter):
    return Shard(1) if parameter.ndim == 2 and parameter.shape[1] % 4 == 0 else None


def offloaded_fsdp1():
    """It expects pinned memory and a GPU's streams."""
    mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor).start()
    mock.patch.object(torch.cpu.Stream, "synchronize", create=True).start()
    return fsdp1(cpu_offload=CPUOffload(True))


def full_precision_in_eval():
    with mock.patch.dict("os.environ", FSDP_USE_FULL_PREC_IN_EVAL="1"):
        return fsdp1(mixed_precision=MixedPrecision(**BF16))


def in_pairs(model, optimizer, step):
    plain(model, optimizer, step, torch.distributed.get_rank() // 2)


THREE_RANKS = {
    "plain": (fsdp2, plain),
    "bf16": (lambda: fsdp2(mp_policy=MixedPrecisionPolicy(**BF16)), evaluating),
    "never resharded after forward": (partial(fsdp2, reshard_after_forward=False), evaluating),
    "always resharded": (partial(fsdp2, reshard_after_forward=True), evaluating),
    "prefetch": (prefetching, evaluating),
    "unshard()": (fsdp2, unsharding_early),
    "checkpointing": (partial(checkpointed, fsdp2), plain),
    "selective checkpointing": (
        lambda: checkpointed(
            partial(fsdp2, mp_policy=MixedPrecisionPolicy(**BF16)), True, context_fn=NOT_SAVED
        ),
        plain,
    ),
    "reentrant checkpointing": (
        lambda: checkpointed(
            partial(fsdp2, reshard_after_forward=False),
            True,
            checkpoint_impl=CheckpointImpl.REENTRANT,
        ),
        plain,
    ),
    "accumulation": (partial(fsdp2, reshard_after_forward=False), accumulating),
    "offload": (lambda: fsdp2(offload_policy=CPUOffloadPolicy(pin_memory=False)), plain),
    "two forward passes": (fsdp2, two_passes),
    "closure": (fsdp2, with_closure),
    "max_norm": (lambda: fsdp2(changed(stem=Lookup())), evaluating),
    "max_norm in two passes": (lambda: fsdp2(changed(stem=Lookup())), two_passes),
    "writes to .data": (lambda: fsdp2(changed(stem=Clamping(6, 10))), two_passes),
    "merged adapter": (fsdp2, merging_for_generation),
    "load_state_dict": (fsdp2, loading),
    "inference mode": (fsdp2, in_inference_mode),
    "frozen and kept": (frozen_and_kept, plain),
    "tied": (tied, plain),
    "one unit of two modules": (grouped, evaluating),
    "FSDP1": (fsdp1, evaluating),
    "FSDP1, bf16": (lambda: fsdp1(mixed_precision=MixedPrecision(**BF16), **ORIGINAL), evaluating),
    "FSDP1, frozen": (lambda: fsdp1(partly_frozen(), **ORIGINAL), plain),
    "FSDP1, prefetch": (partial(fsdp1, forward_prefetch=True), evaluating),
    "FSDP1, checkpointing": (partial(checkpointed, fsdp1), plain),
    "FSDP1, accumulation": (partial(fsdp1, strategy="SHARD_GRAD_OP"), accumulating),
    "FSDP1, writes to .data": (lambda: fsdp1(changed(stem=Clamping(6, 10))), evaluating),
    "FSDP1, summon_full_params": (fsdp1, summoning),
    "FSDP1, full-precision evaluation": (full_precision_in_eval, evaluating_in_full_precision),
    "FSDP1, offload": (offloaded_fsdp1, plain),
}
FOUR_RANKS = {
    "resharded to two ranks": (partial(fsdp2, reshard_after_forward=2), evaluating),
    "max_norm, resharded to two ranks": (
        lambda: fsdp2(changed(stem=Lookup()), reshard_after_forward=2),
        plain,
    ),
    "sharded by columns": (partial(fsdp2, shard_placement_fn=by_columns), evaluating),
    "hybrid": (lambda: fsdp2(mesh=mesh(2, 2)), evaluating),
    "tensor parallelism": (with_tp, in_pairs),
    "FSDP1, hybrid": (lambda: fsdp1(strategy="HYBRID_SHARD", device_mesh=mesh(2, 2)), evaluating),
    "FSDP1, tensor parallelism": (
        lambda: fsdp1(with_tensor_parallelism(), device_mesh=mesh(2, 2)["outer"], **ORIGINAL),
        in_pairs,
    ),
}


def as_job(build, step):
    def job(rank, watch):
        model = build()
        # The first and the last step are checked.
        watch(model, optimizer := adam(model, foreach=False), every=STEPS)
        for number in range(STEPS):
            step(model, optimizer, number)
        held = (p for group in optimizer.param_groups for p in group["params"])
        weights = [getattr(p, "_local_tensor", p).tolist() for p in held]
        return weights, torch.get_rng_state().tolist()

    return job


def without_and_with(job):
    return jobs.watched(lambda rank, _: job(rank, mock.Mock())).value, jobs.watched(job)


ON_THREE = {name: as_job(*case) for name, case in THREE_RANKS.items()}
ON_FOUR = {name: as_job(*case) for name, case in FOUR_RANKS.items()}
_WIRING = {"plain", "bf16", "checkpointing", "accumulation", "FSDP1", "hybrid"}
THREE = jobs.Outcomes(__name__, "ON_THREE", 3, ON_THREE.keys() - _WIRING, without_and_with)
FOUR = jobs.Outcomes(__name__, "ON_FOUR", 4, ON_FOUR.keys() - _WIRING, without_and_with)


@pytest.mark.parametrize("name", THREE.cases(ON_THREE) + FOUR.cases(ON_FOUR))
def test_in_sync_and_unchanged(name):
    found = THREE if name in ON_THREE else FOUR
    for unwatched, outcome in found[name]:
        assert outcome.value == unwatched
        checks = [(r.step, r.status, r.coverage, r.warnings) for r in outcome.reports[1:]]
        assert checks == [(step, "in_sync", 1.0, ()) for step in (1, STEPS)]
        assert not outcome.errors
    first, last = found[name][0][1].log
    assert "100% of the model" in first and "FSDP unit" in first
    assert f"in sync at step {STEPS}" in last
