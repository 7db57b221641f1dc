"""The processes and simulated ranks of scale.py."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import multiprocessing
import os
import socket
import struct
import time
import typing
import urllib.request
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from common.harness import mebibytes, print_table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from ddpwatch.core import codec
from ddpwatch.core.context import Diagnostics, MonitorContext, World
from ddpwatch.core.detail import Detail
from ddpwatch.core.options import Options
from ddpwatch.core.records import Channel, StepLabel
from ddpwatch.core.report import Report
from ddpwatch.exchange.coordinator_driver import CoordinatorDriver
from ddpwatch.exchange.endpoints import CoordinatorEndpoint, WorkerEndpoint
from ddpwatch.exchange.queues import NewCheck
from ddpwatch.exchange.timing import Timing
from ddpwatch.exchange.worker import Worker
from ddpwatch.layout import LayoutOverrides, LayoutTracker
from ddpwatch.outputs.reporter import Reporter
from ddpwatch.sampling.probe import Update
from ddpwatch.sampling.records import CheckRecords, RecordBuilder, Snapshot
from ddpwatch.sampling.sampler import Sampler
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.transport.store import StoreClient
from ddpwatch.verdict.analyzer import Analyzer
from ddpwatch.verdict.results import Verdict

PORT = 29_500
TIMEOUT = 600.0
"""One process plays all ranks in turn, which takes far longer than they would."""
CASES: dict[str, Callable[[int], int]] = {
    "healthy": lambda rank: 0,
    "one odd rank": lambda rank: int(rank == 5),
    "all different": lambda rank: rank,
}
"""By how much each rank's weights are off."""
_BYTES_ACKED = struct.Struct("120xQ")  # Its place in Linux's tcp_info.


def serve(pipe: Connection, size: int) -> None:
    store = dist.TCPStore("127.0.0.1", PORT, is_master=True)
    while True:
        pipe.send((time.process_time(), store.num_keys()))
        pipe.recv()


def context_of(rank: int, size: int, **options: Any) -> MonitorContext:
    return MonitorContext(
        World(rank, size, f"node{rank // 8}"), Options(**options), Diagnostics(rank)
    )


def coordinate(pipe: Connection, size: int) -> None:
    logging.getLogger("ddpwatch").setLevel(logging.CRITICAL)
    context = context_of(0, size, timeout=TIMEOUT, port=0, report_dir=None)
    reporter = Reporter(context, StepCounter(100), "cuda")
    context.diagnostics.verdict_thread.start("verdict")
    no_worker: Any = None  # Only a commit needs it, and no rank here waits to raise.
    endpoint = CoordinatorEndpoint(context, connect(), 0)
    driver = CoordinatorDriver(context, endpoint, Analyzer(Options()), reporter, no_worker)
    timing, active = Timing.of(context), time.monotonic()
    assert reporter.exporter and reporter.exporter.url
    pipe.send(reporter.exporter.url)
    while True:
        if driver.poll(time.monotonic()):
            active = time.monotonic()
        if pipe.poll(timing.coordinator_pause(time.monotonic() - active)):
            pipe.recv()
            pipe.send((time.process_time(), sum(context.diagnostics.errors.values())))


def connect() -> StoreClient:
    return StoreClient(lambda: dist.TCPStore("127.0.0.1", PORT))


def checked_step(sampler: Sampler) -> Snapshot:
    update = Update("", closure=False, ends_step=True, late=False, settings_only=False)
    sampler.before_update(update, checked=sampler.begin())
    snapshot = sampler.after_update(update)
    assert snapshot
    return snapshot


class Model:
    """Real records of a model under Adam, in mid-step, with its weights shifted as asked."""

    def __init__(self, size: int, tensors: int) -> None:
        layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(tensors // 2))
        self._parameters = list(layers.parameters())
        self._values = [parameter.detach().clone() for parameter in self._parameters]
        optimizer = torch.optim.Adam(self._parameters)
        for parameter in self._parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        tracker = LayoutTracker(layers, World(0, size, "", initialized=False), LayoutOverrides())
        options = Options(every=1, history=False)
        self._sampler = Sampler(tracker, lambda: {"": optimizer}, options, Diagnostics())
        self._builder = RecordBuilder(World(0, size, ""), 100)
        self.snapshot, self.records = self.read(0)

    def read(self, shift: int) -> tuple[Snapshot, CheckRecords]:
        for parameter, values in zip(self._parameters, self._values, strict=True):
            parameter.data = values + shift * 1e-4
        snapshot = checked_step(self._sampler)
        return snapshot, self._builder.read(snapshot, frozenset())


class ShardedModel:
    """Real records of one rank under `fully_shard`. Its group is faked, and moves no data."""

    def __init__(self, size: int) -> None:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        mesh = init_device_mesh("cpu", (size,))
        self._layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(4)))
        self._layers.register_buffer("shared", torch.ones(2))  # As a rotary embedding has.
        for module in (*self._layers, self._layers):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.Adam(self._layers.parameters())
        tracker = LayoutTracker(self._layers, World(0, size, ""), LayoutOverrides())
        sampler = Sampler(
            tracker, lambda: {"": optimizer}, Options(every=1, history=False), Diagnostics()
        )
        sampler.at_attach()
        self._layers(torch.ones(1, 2)).sum().backward()
        snapshot = checked_step(sampler)
        dist.destroy_process_group()
        self.snapshot = snapshot
        self.records = RecordBuilder(World(0, size, ""), 100).read(snapshot, frozenset())


class Rank:
    """Stands in for the record builder and the outputs. It reads tensors only for details."""

    def __init__(self, rank: int, size: int, model: Any) -> None:
        self.report: Report | None = None
        self._model, self._shift = model, 0
        info = model.records.info
        groups = tuple(dataclasses.replace(g, by_collectives=True) for g in info.groups)
        self.info = dataclasses.replace(info, host=f"node{rank // 8}", groups=groups)
        context, me = context_of(rank, size), typing.cast(Any, self)
        self.worker = Worker(context, WorkerEndpoint(context, connect(), 0), StepCounter(100), me)
        self.worker.builder = me

    def check(self, step: int, shift: int) -> None:
        summary = self._model.records.summary
        weights = hash((step, shift)) % 2**64
        digests = tuple((weights, *digest[Channel.WEIGHTS + 1 :]) for digest in summary.digests)
        label, self._shift = StepLabel(step, 0), shift
        assert summary.computed
        changes = {
            "label": label,
            "digests": digests,
            "computed": summary.computed._replace(step=step),
        }
        self.summary = dataclasses.replace(summary, step=step, **changes)
        snapshot = dataclasses.replace(self._model.snapshot, step=step)
        self.worker.queues.checks.append(
            NewCheck(snapshot, math.inf, after_gap=False, waiting=False)
        )

    def read(self, snapshot: Snapshot, auto_ignored: frozenset[str]) -> Rank:
        return self

    def detail(self, key: int, steps: int) -> Detail:
        return self._model.read(self._shift)[1].detail(key, steps)

    def on_verdict(self, verdict: Verdict) -> None:
        self.report = verdict.report if self.info.host == "node0" else None


def run_check(ranks: list[Rank], step: int, case: str) -> int:
    """Returns how often the ranks polled, at the pace that they would keep."""
    for number, rank in enumerate(ranks):
        rank.check(step, CASES[case](number))
    unsent = ranks
    while unsent := [rank for rank in unsent if not rank.worker.send(time.monotonic())]:
        time.sleep(ranks[0].worker.pause(0))
    polls, sent, waiting = 0, time.monotonic(), ranks
    while waiting:
        time.sleep(waiting[0].worker.pause(time.monotonic() - sent))
        for rank in waiting:
            rank.worker.receive(time.monotonic())
        polls, waiting = polls + 1, [rank for rank in waiting if rank.worker.pending.awaited()]
    return polls


def bytes_sent() -> int:
    """By this process, on all its TCP connections."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            connection = socket.socket(fileno=int(name))
            try:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                total += _BYTES_ACKED.unpack_from(info)[0]
            finally:
                connection.detach()
    return total


@contextlib.contextmanager
def process(target: Callable[[Connection, int], None], size: int) -> Iterator[tuple[Any, ...]]:
    """Gives the process id, its first message, and a call that asks it for its counts."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=target, args=(theirs, size), daemon=True)
    child.start()

    def ask() -> Any:
        ours.send(None)
        return ours.recv()

    try:
        yield child.pid, ours.recv(), ask
    finally:
        child.kill()
        child.join()


def measure(size: int, tensors: int, sharded: bool) -> Iterator[list[object]]:
    with (
        process(serve, size) as (pid, _, of_store),
        process(coordinate, size) as (_, url, of_rank_0),
    ):
        model = ShardedModel(size) if sharded else Model(size, tensors)
        ranks = [Rank(rank, size, model) for rank in range(size)]
        for rank in ranks:
            rank.worker.send(time.monotonic())
        connected = mebibytes("VmRSS", pid)
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
        run_check(ranks, 0, "healthy")
        for number, case in enumerate(["healthy"] if sharded else CASES, 1):
            before = bytes_sent(), of_store()[0], of_rank_0()[0]
            polls = run_check(ranks, 100 * number, case)
            (store_cpu, keys), (coordinator_cpu, errors) = of_store(), of_rank_0()
            sent, report = (bytes_sent() - before[0]) / size, ranks[0].report
            assert report and not errors and len(report.ranks) == size
            assert case != "healthy" or (report.status, report.coverage) == ("in_sync", 1)
            odd = sum(CASES[case](rank) > 0 for rank in range(size))
            assert report.diverged_ranks == (odd if 2 * odd < size else size)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
                series = sum(not line.startswith(b"#") for line in reply)
            yield [
                f"{size:,}, {case}",
                f"{sent:,.0f}",
                polls,
                f"{store_cpu - before[1]:.2f}",
                f"{mebibytes('VmHWM', pid) - connected:.1f}",
                keys,
                f"{coordinator_cpu - before[2]:.2f}",
                series,
            ]


def main(sizes: list[int], tensors: int, sharded: bool) -> None:
    # Real ranks decode a message all at once. In turn, they would let the store's caches go cold.
    codec.decode = functools.lru_cache(maxsize=4)(codec.decode)  # type: ignore[assignment]
    header = ["Ranks", "Bytes sent per rank", "Polls", "Store CPU, s", "Store memory, MiB", "Keys"]
    rows = [row for size in sizes for row in measure(size, tensors, sharded)]
    title = "One check under fully_shard" if sharded else f"One check of {tensors:,} tensors"
    print_table(title, [*header, "Coordinator CPU, s", "Series"], rows)
