"""The jobs of gpu_check.py. Each fails if the monitor misbehaves, or compares nothing."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import functools
import gc
import logging.handlers
import os
import random
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common.gpu_ranks import connect
from common.harness import print_table
from parts import gpu_scenarios
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW

import ddpwatch
from ddpwatch import fingerprints
from tests.compute.harm import assert_unharmed, without_and_with
from tests.fsdp import jobs as harness
from tests.jobs import test_jobs as catalogue
from tests.network import until

WIDTH = 256
TENSORS = 4
STALL_CYCLES = 4_000_000_000  # about two seconds
FAILED = "FAILED"


def network(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 8)).to(device)


def cpu_copy(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def flip_on_rank_1(model: nn.Module) -> None:
    """Like a hardware fault, it leaves the tensor's version counter as it is."""
    weight = model.get_parameter("0.weight")
    if dist.get_rank() == 1:
        getattr(weight, "_local_tensor", weight).data.view(torch.int32)[3, 5] ^= 1 << 12


def assert_in_sync(report: ddpwatch.Report) -> None:
    assert (report.status, report.compared_tensors) == ("in_sync", TENSORS), report


def assert_flip_found(report: ddpwatch.Report | None, row: int = 3) -> None:
    assert report is not None and report.status == "diverged", report
    found = [(f.name, f.index) for f in report.findings if f.kind == "parameter"]
    assert found == [("0.weight", (row, 5))], report


class Training:
    def __init__(
        self, bare: nn.Module, model: nn.Module, seed: int, kind: Any = AdamW, **options: Any
    ) -> None:
        self.bare, self.model = bare, model
        device = next(bare.parameters()).device
        self.on_gpu = device.type == "cuda"
        torch.manual_seed(seed)
        self.batch = torch.randn(32, WIDTH, device=device)
        self.optimizer = kind(model.parameters())
        options = {"every": 1, "port": None, "report_dir": None, "timeout": 15.0} | options
        self.monitor = ddpwatch.attach(model, self.optimizer, **options)

    def step(self, count: int = 1) -> None:
        for _ in range(count):
            self.optimizer.zero_grad()
            self.model(self.batch).square().mean().backward()
            self.optimizer.step()

    def reports(self) -> list[ddpwatch.Report]:
        self.monitor.flush()
        return self.monitor.reports

    def assert_in_sync(self, steps: int) -> None:
        assert [report.step for report in self.reports()] == list(range(steps + 1))
        for report in self.reports():
            assert_in_sync(report)


@contextlib.contextmanager
def watched(bare: nn.Module, model: nn.Module | None = None, **options: Any) -> Iterator[Training]:
    """Without a wrapped `model`, the ranks stay equal by training on the same batch."""
    training = Training(bare, model or bare, dist.get_rank() if model else 0, **options)
    try:
        yield training
        errors = {name: n for name, n in training.monitor.metrics().items() if "errors" in name}
        assert not any(errors.values()), errors
    finally:
        dist.barrier()  # Rank 0 judges, so it stays until all have their verdicts.
        training.monitor.detach()


def under_ddp(device: torch.device, **options: Any) -> contextlib.AbstractContextManager[Training]:
    return watched(bare := network(device), DistributedDataParallel(bare), **options)


def healthy(device: torch.device) -> None:
    with under_ddp(device) as training:
        training.step(5)
        training.assert_in_sync(5)
        assert_in_sync(training.monitor.assert_synced())
        assert_in_sync(ddpwatch.check(training.model))


def planted_flip(device: torch.device) -> None:
    with under_ddp(device) as training:
        training.step(3)
        training.assert_in_sync(3)
        flip_on_rank_1(training.bare)
        training.step()
        assert training.reports()[-1].step == 4
        assert_flip_found(training.monitor.first_divergence)


def dated_fault(device: torch.device) -> None:
    """Only the step history's samples can show a write between two checks."""
    with under_ddp(device, every=10) as training:
        training.step(4)
        for parameter in training.bare.parameters() if dist.get_rank() == 1 else ():
            parameter.data.mul_(0.5)
        training.step(6)
        report = training.reports()[-1]
        assert (report.cause, report.first_bad_step) == ("written_outside_step", 5), report


def same_batch(device: torch.device) -> None:
    for wrap in (DistributedDataParallel, fully_shard):
        with watched(bare := network(device), wrap(bare), every=10) as training:
            dist.broadcast(training.batch, 0)
            training.step(10)
            assert training.reports()[-1].warning_codes == ("same_batch",), training.reports()


def raise_and_resync(device: torch.device) -> None:
    with under_ddp(device, on_divergence="raise") as training:
        training.step(3)
        flip_on_rank_1(training.bare)
        try:
            training.step()
            raise AssertionError("the step did not raise")
        except ddpwatch.DivergenceError as error:
            assert_flip_found(error.report)
        assert_in_sync(training.monitor.resync(source=0))
        training.step(2)
        assert_in_sync(training.reports()[-1])


def verify(device: torch.device) -> None:
    model = DistributedDataParallel(bare := network(device))
    saved = cpu_copy(bare)
    assert_in_sync(ddpwatch.verify(model, saved))
    flip_on_rank_1(bare)
    assert_flip_found(ddpwatch.verify(model, saved))


def sharded(device: torch.device) -> None:
    """Shards have no replicas, so each is compared with the checkpoint."""
    saved = cpu_copy(model := network(device))
    fully_shard(model, mesh=init_device_mesh(device.type, (2,)))
    assert_in_sync(ddpwatch.verify(model, saved))
    flip_on_rank_1(model)
    assert_flip_found(ddpwatch.verify(model, saved), row=WIDTH // 2 + 3)


def manifests(device: torch.device) -> None:
    """Shards of rows and of columns give the manifest of the whole, as it is and in bfloat16."""
    whole, mesh = cpu_copy(network(device)), init_device_mesh(device.type, (2,))
    for axis in (0, -1):
        held = {n: distribute_tensor(t.to(device), mesh, [Shard(axis)]) for n, t in whole.items()}
        for dtype in (torch.bfloat16, None):
            made = ddpwatch.manifest(whole, dtype=dtype)
            assert ddpwatch.manifest(held, dtype=dtype) == made
    assert fingerprints.backends.rows_kernel_for(device), "the shards were copied to the host"
    model = fully_shard(network(device), mesh=mesh)
    assert_in_sync(ddpwatch.verify(model, made))
    flip_on_rank_1(model)
    assert_flip_found(ddpwatch.verify(model, made), row=WIDTH // 2 + 3)


def under_fsdp(device: torch.device, fsdp2: bool) -> nn.Module:
    """In bfloat16, with one unit inside the root."""
    model = network(device)
    if not fsdp2:
        policy, precision = CustomPolicy(lambda m: m is model[2]), MixedPrecision(torch.bfloat16)
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, mixed_precision=precision, device_id=device
        )
    options = {"mesh": init_device_mesh(device.type, (2,))}
    for module in (model[2], model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16), **options)
    return model


def gathers(device: torch.device) -> None:
    """Both FSDPs are in sync, until an evaluation before the step leaves an old copy behind."""
    for fsdp2 in (True, False):
        with watched(model := under_fsdp(device, fsdp2), model) as training:
            training.step(3)
            for report in training.reports()[1:]:
                assert_in_sync(report)
            training.model(training.batch).square().mean().backward()
            with torch.no_grad():
                training.model(training.batch)
            training.optimizer.step()
            training.step()
            report = training.reports()[-1]
            assert (report.cause, report.first_bad_step) == ("stale_gathered_weights", 5), report


def gathers_do_not_wait(device: torch.device) -> None:
    """With the GPU stalled, a checked step under `fully_shard` must return."""
    with watched(model := under_fsdp(device, fsdp2=True), model) as training:
        training.step(3)
        training.reports()
        step_while_stalled(training)
        assert_in_sync(training.reports()[-1])


def step_while_stalled(training: Training) -> None:
    if training.on_gpu:
        torch.cuda._sleep(STALL_CYCLES)
        torch.cuda.set_sync_debug_mode("error")
    try:
        training.step()
    finally:
        if training.on_gpu:
            torch.cuda.set_sync_debug_mode("default")
    assert not (training.on_gpu and torch.cuda.current_stream().query()), "the step waited"


def hybrid_sharded(device: torch.device) -> None:
    """Two replicas of one shard each."""
    mesh = init_device_mesh(device.type, (2, 1), mesh_dim_names=("replicate", "shard"))
    with watched(model := fully_shard(network(device), mesh=mesh), model) as training:
        training.step(3)
        training.assert_in_sync(3)
        flip_on_rank_1(model)
        assert_flip_found(training.monitor.check())


def no_sync(device: torch.device, **options: Any) -> None:
    """Without DDP, since gloo's all-reduce waits for the GPU by itself."""
    with watched(network(device), **options) as training:
        training.step(3)
        training.assert_in_sync(3)
        step_while_stalled(training)
        training.assert_in_sync(4)


def capture(device: torch.device, **options: Any) -> None:
    """Captures a whole step while the checks of earlier ones are still being exchanged."""
    adamw = functools.partial(AdamW, capturable=device.type == "cuda")
    with watched(network(device), kind=adamw, **options) as training:
        if training.on_gpu:
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # torch requires the warm-up to be on a side stream
                training.step(3)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph):
                training.step()
            before = fingerprints.fingerprint(training.bare.parameters())
            graph.replay()
            assert fingerprints.fingerprint(training.bare.parameters()) != before
        checks = len(training.reports())
        training.step(2)
        training.assert_in_sync(checks + 1)


def guarded_save(device: torch.device) -> None:
    """A saved checkpoint is good, its resume verifies, and a flipped bit fails the resume."""
    path = Path(f"saves-{os.environ['MASTER_PORT']}", "step-2").absolute()
    with watched(model := under_fsdp(device, fsdp2=True), model) as training:
        training.step(2)
        weights, moments = get_state_dict(model, training.optimizer)
        with training.monitor.checkpoint(path):
            dcp.save(state := {"model": weights, "optimizer": moments}, checkpoint_id=path)
        dist.barrier()
        assert ddpwatch.last_good_checkpoint(path.parent) == path
        training.step(2)
        dcp.load(state, checkpoint_id=path)
        loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(model, training.optimizer, **loaded)
        assert (report := training.monitor.verify_resume(path)).healthy, report
        flip_on_rank_1(model)
        assert training.monitor.verify_resume(path).fault == "failed_resume"


def merged_manifest(device: torch.device) -> None:
    gpu_scenarios.require("peft")
    import peft

    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(network(device), config)
    assert ddpwatch.manifest(model, merged=True) == ddpwatch.manifest(model.merge_and_unload())


def fault_after_the_last_check(device: torch.device) -> None:
    with under_ddp(device, every=10) as training:
        training.step(2)
        flip_on_rank_1(training.bare)
        training.step()
    if dist.get_rank() == 0:  # No other rank waits for that verdict.
        assert_flip_found(training.monitor.first_divergence)


def frozen_shard(device: torch.device) -> None:
    (model := network(device))[0].requires_grad_(False)
    with watched(fully_shard(model, mesh=init_device_mesh(device.type, (2,))), model) as training:
        training.step(3)
        flip_on_rank_1(model)
        training.step()
        assert training.reports()[-1].cause == "single_element", training.reports()[-1]


def unseen_steps(device: torch.device) -> None:
    with under_ddp(device) as training:
        for _ in range(320):
            training.model.zero_grad()
            (loss := training.model(training.batch).square().mean()).backward()
            loss.item()  # A host far ahead of its GPU would not see that the weights change.
            for parameter in training.model.parameters():
                parameter.data.sub_(parameter.grad, alpha=1e-3)
        until(lambda: "no_steps_seen" in training.reports()[-1].warning_codes, "the warning")


def repair(device: torch.device) -> None:
    """Two ranks outvote the third, whose GPU the report names."""
    with under_ddp(device, on_divergence="repair") as training:
        training.step(3)
        flip_on_rank_1(training.bare)
        training.step(3)
        assert_in_sync(training.reports()[-1])
        assert_flip_found(first := training.monitor.first_divergence)
        (suspect,) = first.suspect_devices
        assert (suspect["rank"], bool(suspect["uuid"])) == (1, training.on_gpu), suspect


def uneven_epochs(device: torch.device) -> None:
    """In the second epoch, rank 2's host gets to its check while the others wait for theirs."""
    with under_ddp(device, kind=SGD, every=20, on_divergence="raise") as training:
        for _ in range(2):
            with Join([training.model]):
                training.step(22 if dist.get_rank() == 2 else 24)
            for sender in (1, 2):
                if dist.get_rank() in (0, sender):
                    call, peer = (dist.send, 0) if dist.get_rank() else (dist.recv, sender)
                    call(torch.zeros(1, device=device), peer)
        assert not any(each.unresponsive_ranks or each.fault for each in training.reports())


def repeats_change_nothing(device: torch.device) -> None:
    """With every operator repeated, under autocast and with each implementation of AdamW."""
    for implementation in ("foreach", "fused"):

        def train(attach: Any, implementation: str = implementation) -> list[nn.Parameter]:
            model = DistributedDataParallel(network(device))
            attach(model, optimizer := AdamW(model.parameters(), **{implementation: True}))
            for _ in range(4):
                optimizer.zero_grad()
                with torch.autocast(device.type, torch.bfloat16):
                    batch = torch.randn(32, WIDTH, device=device) + dist.get_rank()
                    loss = nn.functional.dropout(model(batch)).square().mean()
                loss.backward()
                optimizer.step()
            return list(model.parameters())

        assert_unharmed(harness.watched(without_and_with(train), port=None), "aten::mm")


def own_operators_repeat(device: torch.device) -> None:
    """Attention by each kernel, norms and convolutions, with every call repeated."""
    model = nn.Sequential(
        nn.Conv1d(32, 32, 3, padding=1), nn.TransformerEncoderLayer(WIDTH, 4, 64, 0)
    )
    kernels = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION")
    share = mock.patch("ddpwatch.sampling.probes.compute._SHARE", 1.0)
    with share, watched(model.to(device), compute_checks="full", ignore="*") as training:
        training.batch = torch.randn(128, 32, WIDTH, device=device)
        for name in kernels if training.on_gpu else kernels[:1]:
            half = torch.autocast(device.type, enabled=training.on_gpu, cache_enabled=False)
            with sdpa_kernel(getattr(SDPBackend, name)), half:
                training.step(3)
        step_while_stalled(training)
        last = training.reports()[-1]
        assert last.computations_checked > 250 and not last.computations_failed, last


def wrong_products(device: torch.device, *, one_in: int) -> None:
    """Rank 1's own kernel for `mm` flips a bit in one call of so many. If in all, it repeats."""
    key, chance = device.type.upper(), random.Random(0)
    original = torch.library.get_kernel("aten::mm", key)

    def faulty(keys: Any, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        result = original.call_boxed(keys, left, right)
        if dist.get_rank() == 1 and not chance.randrange(one_in):
            result.view(torch.int16)[0, 0] ^= 1
        return result

    with under_ddp(device) as training, torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", faulty, key, with_keyset=True)
        for _ in range(8):
            training.step()
            last = training.reports()[-1]
        (wrong,) = last.wrong_computations
        assert (wrong.rank, wrong.operator, bool(wrong.uuid)) == (1, "mm", training.on_gpu), wrong
        assert wrong.majority == (2 if one_in == 1 else 0), wrong


def gpu_fault(device: torch.device) -> None:
    """An index out of range ends rank 1's CUDA context. A CPU has no such fault to rehearse."""
    training = Training(model := network(device), model, seed=0)
    training.step()
    training.assert_in_sync(1)
    saved = cpu_copy(model)
    if failed := training.on_gpu and dist.get_rank() == 1:
        with contextlib.suppress(RuntimeError):
            training.batch[torch.tensor([10**6], device=device)]
    monitor = training.monitor
    for call in (
        monitor.check,
        lambda: ddpwatch.check(model),
        lambda: ddpwatch.verify(model, saved),
    ):
        try:
            outcome = str(call().status)
        except fingerprints.DeviceError as error:
            outcome = str(error)
        expected = "inconclusive" if training.on_gpu else "in_sync"
        assert ("CUDA error" if failed else expected) in outcome, outcome


@functools.cache
def side_group() -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=90))


def from_all_ranks(value: object) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, side_group())
    return values


def run_scenario(scenario: gpu_scenarios.Scenario, faulty: bool, device: torch.device) -> None:
    def train(rank: int, watch: Any) -> None:
        scenario.train(gpu_scenarios.Run(device, faulty, watch))

    torch.compiler.reset()
    log, warnings = logging.getLogger("ddpwatch"), logging.handlers.BufferingHandler(1000)
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)
    outcome = harness.watched(train, **gpu_scenarios.OPTIONS)
    log.removeHandler(warnings)
    outcomes, counts = zip(*from_all_ranks((outcome, len(warnings.buffer))), strict=True)
    gpu_scenarios.judge(scenario, faulty, list(outcomes), sum(counts))


def run_from_catalogue(name: str, device: torch.device) -> None:
    """Runs one of tests/jobs without a monitor and with one, and judges it as the tests do."""
    job, runs = catalogue.JOBS[name], []

    def function(rank: int, watch: Any) -> None:
        job.function(rank, watch)
        runs.append(rank)

    torch.set_default_device(device)
    try:
        # On a GPU, optimizers by default update plain tensors and DTensors in one call.
        with implicit_replication():
            result = catalogue.without_and_with(dist.get_rank(), function, every=1)
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        if device.type == "cuda" and not runs:
            pytest.skip(f"it fails on a GPU without ddpwatch too: {error}")
        raise
    finally:
        torch.set_default_device(None)
    catalogue.assert_judged_correctly(job, 1, from_all_ranks(result))


Jobs = dict[str, Callable[[torch.device], None]]


def named(*jobs: Callable[[torch.device], None]) -> Jobs:
    return {job.__name__: job for job in jobs}


def tables(ranks: int) -> dict[str, Jobs]:
    found = {
        "collectives": named(
            *(healthy, planted_flip, dated_fault, same_batch, raise_and_resync, verify),
            *(sharded, manifests, hybrid_sharded, gathers, gathers_do_not_wait),
        ),
        "streams": named(no_sync, capture)
        | {
            f"{job.__name__}, full": functools.partial(job, compute_checks="full")
            for job in (no_sync, capture)
        },
        "recovery": named(
            guarded_save, fault_after_the_last_check, frozen_shard, unseen_steps, merged_manifest
        ),
        "three-ranks": named(uneven_epochs, repair),
        "compute": named(repeats_change_nothing, own_operators_repeat)
        | {
            "a product that does not repeat": functools.partial(wrong_products, one_in=2),
            "a product that is always wrong": functools.partial(wrong_products, one_in=1),
        },
        "fault": named(gpu_fault),
        "catalogue": {
            name: functools.partial(run_from_catalogue, name)
            for name, job in catalogue.JOBS.items()
            if job.world == ranks
        },
    }
    for table, scenarios in gpu_scenarios.SCENARIOS.items():
        found[table] = {
            f"{name}, {state}": functools.partial(run_scenario, each, state == "faulty")
            for name, each in scenarios.items()
            for state in ("healthy", "faulty")
        }
    return found


def outcome_of(job: Callable[[torch.device], None], device: torch.device) -> str:
    gc.collect()
    gc.freeze()  # Or each later collection goes through the libraries and the earlier jobs.
    try:
        job(device)
    except pytest.skip.Exception as skip:
        return f"skipped: {str(skip).splitlines()[0][:120].replace('|', '/')}"
    except Exception:
        traceback.print_exc()
        return FAILED
    return "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    by_name = tables(ranks := int(os.environ.get("WORLD_SIZE", 1)))
    parser.add_argument("jobs", choices=by_name)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("backend", choices=["nccl", "gloo"])
    parser.add_argument("--device-id", action="store_true", help="bind the group to the GPU")
    arguments = parser.parse_args()

    if arguments.jobs == "fault":  # Or NCCL's watchdog may end the rank before ddpwatch is asked.
        os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"
    device = connect(arguments.device, arguments.backend, bind=arguments.device_id)
    side_group()  # Before any job can have left the ranks at different collectives.
    first, failed = dist.get_rank() == 0, False
    if first:
        how = f"{arguments.backend}{' with device_id=' * arguments.device_id} on {device.type}"
        print_table(f"{arguments.jobs}, {ranks} ranks, {how}", ["Job", "Outcome"], [])
    for name, job in by_name[arguments.jobs].items():
        print(f"rank {dist.get_rank()} begins {name}")
        outcomes = from_all_ranks(outcome_of(job, device))
        failed |= FAILED in outcomes
        if first:  # At once, since a later job may hang.
            print(f"\n| {name} | {FAILED if FAILED in outcomes else outcomes[0]} |\n", end="")
    if failed or arguments.jobs != "collectives":
        # A clean exit may need the other rank or the GPU, and some libraries abort in it.
        os._exit(failed)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
