"""The two-rank jobs of gpu_check.py. Each fails if the monitor misbehaves, or compares nothing."""

from __future__ import annotations

import argparse
import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from common.gpu_ranks import connect
from common.harness import print_table
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import ddpwatch
from ddpwatch import fingerprints

WIDTH = 256
TENSORS = 4
STALL_CYCLES = 4_000_000_000  # about two seconds


def network(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 8)).to(device)


def cpu_copy(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def flip_on_rank_1(model: nn.Module) -> None:
    weight = model.get_parameter("0.weight").data
    if dist.get_rank() == 1:
        getattr(weight, "_local_tensor", weight).view(torch.int32)[3, 5] ^= 1 << 12


def assert_in_sync(report: ddpwatch.Report) -> None:
    assert (report.status, report.compared_tensors) == ("in_sync", TENSORS), report


def assert_flip_found(report: ddpwatch.Report | None, row: int = 3) -> None:
    assert report is not None and report.status == "diverged", report
    found = [(f.name, f.index) for f in report.findings if f.kind == "parameter"]
    assert found == [("0.weight", (row, 5))], report


class Training:
    def __init__(
        self, bare: nn.Module, model: nn.Module, seed: int, capturable: bool = False, **options: Any
    ) -> None:
        self.bare, self.model = bare, model
        device = next(bare.parameters()).device
        self.on_gpu = device.type == "cuda"
        torch.manual_seed(seed)
        self.batch = torch.randn(32, WIDTH, device=device)
        self.optimizer = torch.optim.AdamW(model.parameters(), capturable=capturable)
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


def no_sync(device: torch.device) -> None:
    """Without DDP, since gloo's all-reduce waits for the GPU by itself."""
    with watched(network(device)) as training:
        training.step(3)
        training.assert_in_sync(3)
        step_while_stalled(training)
        training.assert_in_sync(4)


def capture(device: torch.device) -> None:
    """Captures a whole step while the checks of earlier ones are still being exchanged."""
    with watched(network(device), capturable=device.type == "cuda") as training:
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


JOBS: dict[str, list[Callable[[torch.device], None]]] = {
    "collectives": [
        healthy,
        planted_flip,
        dated_fault,
        same_batch,
        raise_and_resync,
        verify,
        sharded,
        manifests,
        hybrid_sharded,
        gathers,
        gathers_do_not_wait,
    ],
    "streams": [no_sync, capture],
    "fault": [gpu_fault],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", choices=JOBS)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("backend", choices=["nccl", "gloo"])
    parser.add_argument("--device-id", action="store_true", help="bind the group to the GPU")
    arguments = parser.parse_args()

    if arguments.jobs == "fault":  # Or NCCL's watchdog may end the rank before ddpwatch is asked.
        os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"
    device = connect(arguments.device, arguments.backend, bind=arguments.device_id)
    outcomes = {}
    for job in JOBS[arguments.jobs]:
        print(f"rank {dist.get_rank()} begins {job.__name__}")
        try:
            job(device)
            outcomes[job.__name__] = "passed"
        except Exception:  # Ranks get the same reports, so they mostly fail, and go on, together.
            traceback.print_exc()
            outcomes[job.__name__] = "FAILED"
    failed = "FAILED" in outcomes.values()
    if dist.get_rank() == 0 or failed:
        title = f"{arguments.backend}{' with device_id=' * arguments.device_id} on {device.type}"
        print_table(f"Rank {dist.get_rank()} of 2, {title}", ["Job", "Outcome"], outcomes.items())
    if failed or arguments.jobs == "fault":
        os._exit(failed)  # A clean exit may need the other rank, or the GPU.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
