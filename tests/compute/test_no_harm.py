"""On real ranks, the compute checks change no bit of training, and raise no alarm."""

import contextlib
import functools
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils import checkpoint

from tests.compute.harm import assert_unharmed, without_and_with
from tests.fsdp import jobs
from tests.training import adam, train

PRODUCTS = ("aten::mm", "aten::addmm")
ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"


class Block(jobs.Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(10)

    def forward(self, x):
        heads = self.norm(x).view(1, -1, 2, 5).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return super().forward(nn.functional.dropout(mixed.transpose(1, 2).reshape(x.shape), 0.1))


def net(**checkpointing):
    model = jobs.Net()
    model.blocks = nn.Sequential(Block(), Block())
    for block in model.blocks if checkpointing else ():
        block.forward = functools.partial(checkpoint.checkpoint, block.forward, **checkpointing)
    return model


def training(build, make=adam, around=contextlib.nullcontext, stream=None):
    @without_and_with
    def job(attach):
        model = build()
        train(model, optimizer := make(model), 1, stream)
        attach(model, optimizer)
        with around():
            train(model, optimizer, 5, stream)
        return list(model.parameters())

    return job


def tensor_parallel():
    model, plan = net(), {"up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model.blocks:
        parallelize_module(block, jobs.mesh(), plan)
    return model


def compiled(backend):
    (model := net()).blocks.compile(backend=backend)
    return DDP(model)


def zero(model):
    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)


def clamping(model):
    """It changes the update's inputs and its result, as no second run of Adam would."""
    optimizer = adam(model, fused=True, amsgrad=True)
    first = next(model.parameters())
    optimizer.register_step_post_hook(lambda *_: first.data.clamp_(-0.1, 0.1))
    return optimizer


@contextlib.contextmanager
def multiplying_threads():
    """Their operands change at any time, so repeating their products would raise an alarm."""
    stop, shared, wrong = threading.Event(), torch.ones(16, 16), []

    def multiply():
        while not stop.wait(1e-4):
            (shared.add_(1) @ shared).sum()
            wrong.extend((torch.eye(3) @ torch.ones(3, 3)).ne(1).nonzero())

    threads = [threading.Thread(target=multiply) for _ in range(2 - dist.get_rank())]
    for thread in threads:
        thread.start()
    yield
    assert all(thread.is_alive() for thread in threads) and not wrong
    stop.set()
    for thread in threads:
        thread.join()


SELECTIVE = functools.partial(
    checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)
AUTOCAST = functools.partial(torch.autocast, "cpu", torch.bfloat16, cache_enabled=False)
JOBS = {
    "DDP": training(lambda: DDP(net())),
    "fully_shard": training(lambda: jobs.fsdp2(net())),
    "FSDP1": training(lambda: jobs.fsdp1(net())),
    "tensor parallelism": training(tensor_parallel, stream=0),
    "ZeRO": training(lambda: DDP(net()), zero),
    "hooks": training(lambda: DDP(net()), clamping),
    "bfloat16": training(lambda: DDP(net().bfloat16())),
    "autocast": training(lambda: DDP(net()), around=AUTOCAST),
    "reentrant": training(lambda: DDP(net(use_reentrant=True))),
    "selective": training(lambda: DDP(net(use_reentrant=False, context_fn=SELECTIVE))),
    "compiled": training(lambda: compiled("aot_eager")),
    "threads": training(lambda: DDP(net()), around=multiplying_threads),
}


def toggling(level):
    """Without MKL-DNN, bfloat16 products and convolutions have other bits."""

    def job(rank, watch):
        stop, model = threading.Event(), DDP(net().bfloat16())

        def toggle():
            while rank and not stop.wait(2e-4):
                with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                    stop.wait(2e-4)

        monitor = watch(model, optimizer := adam(model), every=1, compute_checks=level)
        (thread := threading.Thread(target=toggle)).start()
        for _ in range(100):
            train(model, optimizer, 1)
            monitor.flush()
            if monitor.reports[-1].warnings:
                break
        stop.set()
        thread.join()

    return job


ALL = JOBS | {level: toggling(level) for level in ("basic", "full")}
INDUCTOR = {"inductor": training(lambda: compiled("inductor"))}


@pytest.fixture(scope="module")
def found():
    return jobs.outcomes(__name__, "ALL", 2)


@pytest.mark.parametrize("name", JOBS)
def test_nothing_changes(found, name):
    for outcome in found[name]:
        assert_unharmed(outcome, *PRODUCTS, ATTENTION, "aten::native_layer_norm")


@pytest.mark.parametrize("level", ["basic", "full"])
def test_a_rank_whose_other_thread_changes_flags_stops_testing_its_device(found, level):
    outcome = found[level][0]
    assert "another thread changes flags" in outcome.text and "(on rank 1)" in outcome.text
    assert outcome.reports[-1].healthy and not outcome.reports[-1].warning_codes


@pytest.mark.extended
def test_nothing_changes_under_inductor():
    for outcome in jobs.outcomes(__name__, "INDUCTOR", 2)["inductor"]:
        assert_unharmed(outcome, *PRODUCTS)
