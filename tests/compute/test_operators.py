"""The kernels that repeat the job's own operators."""

import contextlib
import functools
import itertools
import os
import threading
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpwatch
from ddpwatch.compute import operators
from ddpwatch.compute.operators import Window
from ddpwatch.fingerprints import backends
from ddpwatch.sampling.sampler import Sampler
from tests.ranks import run_ranks
from tests.training import adam, network, train


def registered():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")


@contextlib.contextmanager
def repeating(share=1.0):
    """Yields a list, which afterwards holds the names of the operators that were repeated."""
    window, names = Window(), []
    window.share = share
    operators.KERNELS.open(window)
    try:
        yield names
    finally:
        operators.KERNELS.close(window)
    assert not window.repeats.errors and not window.repeats.outcome(0).mismatches
    names += (run.computation.operator for run, *_ in window.repeats._checksums())


A, BATCH, IMAGE = torch.rand(8, 8), torch.rand(2, 8, 8), torch.rand(1, 8, 5, 5)
FP8, ONE = A.repeat(2, 2).to(torch.float8_e4m3fn), torch.ones(())


def accumulate():
    total = A.clone()
    return torch.addmm(total, A, A, out=total)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: A @ A.t(), ["aten::mm"]),
        (lambda: torch.mm(A, A, out=torch.empty(0)), ["aten::mm"]),
        (lambda: torch.baddbmm(BATCH, BATCH, BATCH, beta=2, alpha=0.5), ["aten::baddbmm"]),
        (lambda: torch._scaled_mm(FP8, FP8.t(), ONE, ONE, out_dtype=A.dtype), ["aten::_scaled_mm"]),
        (lambda: functional.conv2d(IMAGE, A.view(8, 8, 1, 1)), ["aten::convolution"]),
        (lambda: A.log_softmax(0), ["aten::_log_softmax"]),
        (lambda: A[:0] @ A, ["aten::mm"]),
        (lambda: A.cfloat().conj() @ A.cfloat(), ["aten::mm"]),
        (lambda: torch.vmap(torch.mm)(BATCH, BATCH), ["aten::bmm"]),
        (lambda: torch.func.grad(lambda x: (x @ A).sum())(A), ["aten::mm"] * 2),
        (lambda: functional.conv_transpose2d(IMAGE, A.view(8, 8, 1, 1)), []),
        (accumulate, []),
        (lambda: A.clone().addmm_(A, A), []),
        (lambda: torch.ones((A.to("meta") @ A.to("meta")).shape), []),
    ],
)
def test_an_operator_is_repeated_only_where_that_is_safe(call, expected):
    plain = call()
    with repeating() as names:
        assert torch.equal(call(), plain)
    assert names == expected and not registered()


def test_attention_with_dropout_is_left_alone():
    attention = torch._scaled_dot_product_flash_attention_for_cpu
    refused = pytest.raises(RuntimeError, match="dropout")  # Only a GPU's kernel has it.
    with repeating() as names, mock.patch.object(operators, "_twice") as twice, refused:
        attention(IMAGE, IMAGE, IMAGE, dropout_p=0.5)
    assert not (names or twice.called)


def test_the_jobs_own_error_reaches_it_unchanged():
    with repeating() as names, pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        A @ A[:3]
    assert not names


def test_an_error_in_ddpwatch_does_not_reach_the_job():
    window, plain = Window(), A @ A
    window.share = 1.0
    operators.KERNELS.open(window)
    with mock.patch.object(operators, "start_checksums", side_effect=KeyError):
        result = A @ A
    operators.KERNELS.close(window)
    assert torch.equal(result, plain) and len(window.repeats.errors) == 1


def test_nothing_is_repeated_during_a_capture_or_a_compilation():
    compiling = torch._guards.compile_context(torch._guards.CompileContext(None))
    for context in (mock.patch("ddpwatch.fingerprints.capturing", lambda: True), compiling):
        with repeating() as names, context:
            A @ A
        assert not names


def test_a_share_is_repeated_up_to_a_limit():
    for share, fewest, most in ((0.1, 100, 200), (1.0, 1024, 1024)):
        with repeating(share) as names:
            for _ in range(1500):
                A @ A
        assert fewest <= len(names) <= most


def _with_a_thread(rank):
    """The thread begins to multiply at any moment of a round, also as the kernels are removed."""
    stop, stayed = threading.Event(), 0

    def multiply(pause):
        while not stop.wait(pause):
            assert torch.equal(torch.eye(8) @ A, A)

    with mock.patch.object(threading, "excepthook") as failed:
        for pause in itertools.islice(itertools.cycle([0, 1e-4, 1e-3, 3e-3]), 12):
            stop.clear()
            (thread := threading.Thread(target=multiply, args=[pause])).start()
            for _ in range(3):
                with repeating() as names:
                    A @ A
                assert names == ["aten::mm"]
            stop.set()
            thread.join()
            stayed += registered()
            operators.KERNELS._must_stay = False
            operators.KERNELS.close(Window())
    with repeating():
        if not (child := os.fork()):
            os._exit(len(operators.KERNELS.windows))
    return stayed, failed.called, os.waitpid(child, 0)[1]


def test_another_thread_is_not_repeated_and_keeps_the_kernels_registered():
    (rank,) = run_ranks(_with_a_thread, 1, store=None)
    assert rank.value[0] and rank.value[1:] == (False, 0)


def _steps_with_kernels(rank):
    model, seen = DDP(network()), []
    model.register_forward_hook(lambda *_: seen.append(registered()))
    attach = functools.partial(ddpwatch.attach, model, optimizer := adam(model))
    monitor = attach(every=10, compute_checks="full")
    assert backends.reads_strides.cache_info().currsize, "attention's output would wait for it"
    short = mock.patch.object(
        Sampler, "end_ordinary_step", autospec=True, side_effect=Sampler.end_ordinary_step
    )
    with short as ordinary:
        for _ in range(29):
            train(model, optimizer, 1)
            if len(seen) % 10 < 2:  # A verdict's arrival would take a step off the short path.
                monitor.flush()
    second = attach(every=1, compute_checks="full")
    train(model, optimizer, 2)
    monitor.flush(), second.flush(), torch.distributed.barrier()
    monitor.detach()
    still = registered()
    second.detach()
    steps = [step for step, each in enumerate(seen, 1) if each]
    return steps, ordinary.call_count, still, registered()


def test_only_checked_steps_pass_through_the_kernels_and_others_keep_the_short_path():
    steps, ordinary, *left = run_ranks(_steps_with_kernels, 2)[1].value
    assert (steps, left) == ([10, 20, 30, 31], [True, False]) and ordinary >= 6
