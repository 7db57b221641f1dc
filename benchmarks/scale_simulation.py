"""The processes and simulated ranks of scale.py."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import multiprocessing
import os
import socket
import struct
import time
import urllib.request
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from isolation import mebibytes
from markdown_table import print_table

from ddpwatch.compat.world import World
from ddpwatch.core import codec
from ddpwatch.core.diagnostics import Journal
from ddpwatch.core.options import Options
from ddpwatch.core.records import Detail, Moment
from ddpwatch.core.report import Report
from ddpwatch.exchange.coordinator.coordinator import Judge
from ddpwatch.exchange.pending import Backlog
from ddpwatch.exchange.timing import Timing
from ddpwatch.exchange.worker import Courier
from ddpwatch.exchange.worker_endpoint import Member
from ddpwatch.layout import Surveyor, Wishes
from ddpwatch.outputs.reporter import Desk
from ddpwatch.sampling.record_builder import Reader, Reading
from ddpwatch.sampling.sampler import Sampler
from ddpwatch.sampling.schedule import Progress
from ddpwatch.sampling.snapshot import Sample
from ddpwatch.transport.store import Mailbox
from ddpwatch.verdict.analyzer import Bench
from ddpwatch.verdict.results import Ruling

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


def judge(pipe: Connection, size: int) -> None:
    logging.disable()
    options, journal = Options(timeout=TIMEOUT, port=0, report_dir=None), Journal()
    desk = Desk(World(0, size, "node0"), options, Progress(100), "cuda", journal)
    timing, active = Timing(TIMEOUT, size), time.monotonic()

    def proclaim(ruling: Ruling, committed: bool) -> Ruling:
        return desk.proclaim(ruling, raising=False)

    court = Judge(connect(), 0, timing, Bench(0), journal, proclaim, active)
    assert desk.exporter and desk.exporter.url
    pipe.send(desk.exporter.url)
    while True:
        if court.work(time.monotonic()):
            active = time.monotonic()
        if pipe.poll(timing.judges_pause(time.monotonic() - active)):
            pipe.recv()
            pipe.send((time.process_time(), sum(journal.errors.values())))


def connect() -> Mailbox:
    return Mailbox(lambda: dist.TCPStore("127.0.0.1", PORT))


class Model:
    """Real readings of a model under Adam, in mid-step, with its weights shifted as asked."""

    def __init__(self, size: int, tensors: int) -> None:
        layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(tensors // 2))
        self._parameters = list(layers.parameters())
        self._values = [parameter.detach().clone() for parameter in self._parameters]
        optimizer = torch.optim.Adam(self._parameters)
        for parameter in self._parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        surveyor = Surveyor(layers, World(0, size, "", initialized=False), Wishes())
        self._sampler = Sampler(surveyor, lambda: optimizer, Options(every=1))
        self._reader = Reader("", 100)
        self.sample, self.reading = self.read(0)

    def read(self, shift: int) -> tuple[Sample, Reading]:
        for parameter, values in zip(self._parameters, self._values, strict=True):
            parameter.data = values + shift * 1e-4
        self._sampler.begin()
        self._sampler.read_inputs(closure=False)
        sample = self._sampler.end()
        assert sample
        return sample, self._reader.read(sample, frozenset())


class Rank:
    """Stands in for the reader and the outputs. Tensors are read only if the judge asks."""

    def __init__(self, rank: int, size: int, model: Model) -> None:
        self.report: Report | None = None
        self._model, self._shift = model, 0
        profile = model.reading.profile
        sets = (dataclasses.replace(profile.sets[0], clocked=True),)
        self.profile = dataclasses.replace(profile, host=f"node{rank // 8}", sets=sets)
        self.backlog, journal = Backlog(TIMEOUT), Journal(rank)
        member, timing = Member(connect(), 0, rank, journal), Timing(Options.timeout, size)
        me: Any = self
        self.courier = Courier(rank, member, self.backlog, me, Progress(100), timing, me, journal)

    def check(self, step: int, shift: int) -> None:
        summary = self._model.reading.summary
        digest = summary.digests[0]._replace(weights=hash((step, shift)) % 2**64)
        moment, self._shift = Moment(step, 0), shift
        self.summary = dataclasses.replace(summary, step=step, moment=moment, digests=(digest,))
        self.backlog.add(dataclasses.replace(self._model.sample, step=step), waiting=False)

    def read(self, sample: Sample, excused: frozenset[str]) -> Rank:
        return self

    def detail(self, key: int) -> Detail:
        return self._model.read(self._shift)[1].detail(key)

    def hear(self, ruling: Ruling, *, committed: bool) -> None:
        self.report = ruling.report if self.profile.host == "node0" else None


def run_check(ranks: list[Rank], step: int, case: str) -> int:
    """Returns how often the ranks polled, at the pace that they would keep."""
    for number, rank in enumerate(ranks):
        rank.check(step, CASES[case](number))
    unposted = ranks
    while unposted := [rank for rank in unposted if not rank.courier.send()]:
        time.sleep(ranks[0].courier.pause(0))
    polls, posted, waiting = 0, time.monotonic(), ranks
    while waiting:
        time.sleep(waiting[0].courier.pause(time.monotonic() - posted))
        for rank in waiting:
            rank.courier.listen()
        polls, waiting = polls + 1, [rank for rank in waiting if rank.backlog.awaited()]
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


def measure(size: int, tensors: int) -> Iterator[list[object]]:
    with process(serve, size) as (pid, _, of_store), process(judge, size) as (_, url, of_judge):
        model = Model(size, tensors)
        ranks = [Rank(rank, size, model) for rank in range(size)]
        for rank in ranks:
            rank.courier.send()
        connected = mebibytes("VmRSS", pid)
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
        run_check(ranks, 0, "healthy")
        for number, case in enumerate(CASES, 1):
            before = bytes_sent(), of_store()[0], of_judge()[0]
            polls = run_check(ranks, 100 * number, case)
            (store_cpu, keys), (judge_cpu, errors) = of_store(), of_judge()
            sent, report = (bytes_sent() - before[0]) / size, ranks[0].report
            assert report and not errors and len(report.ranks) == size
            assert report.diverged_ranks == sum(CASES[case](rank) > 0 for rank in range(size))
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
                series = sum(not line.startswith(b"#") for line in reply)
            yield [
                f"{size:,}, {case}",
                f"{sent:,.0f}",
                polls,
                f"{store_cpu - before[1]:.2f}",
                f"{mebibytes('VmHWM', pid) - connected:.1f}",
                keys,
                f"{judge_cpu - before[2]:.2f}",
                series,
            ]


def main(sizes: list[int], tensors: int) -> None:
    # Real ranks decode a bulletin all at once. In turn, they would let the store's caches go cold.
    codec.decode = functools.lru_cache(maxsize=4)(codec.decode)  # type: ignore[assignment]
    header = ["Ranks", "Bytes sent per rank", "Polls", "Store CPU, s", "Store memory, MiB", "Keys"]
    rows = [row for size in sizes for row in measure(size, tensors)]
    print_table(f"One check of {tensors:,} tensors", [*header, "Judge CPU, s", "Series"], rows)
