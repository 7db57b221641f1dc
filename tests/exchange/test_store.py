import random
import threading

import pytest
import torch.distributed as dist

from ddpwatch.core.context import Diagnostics, MonitorContext, World
from ddpwatch.core.options import Options
from ddpwatch.core.report import FaultKind, Report, Status
from ddpwatch.exchange.endpoints import (
    KEPT_MESSAGES,
    CoordinatorEndpoint,
    WorkerEndpoint,
    abort,
    commit,
)
from ddpwatch.exchange.messages import CoordinatorMessage
from ddpwatch.transport.store import RendezvousGuest, RendezvousHost, StoreClient
from ddpwatch.verdict.results import Verdict
from tests import network


@pytest.fixture(params=["tcp", "tcp without libuv", "file", "memory"])
def connect(request, tmp_path):
    """Makes one more client of the same store."""
    with network.private():
        if request.param.startswith("tcp"):
            libuv = request.param == "tcp"
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, use_libuv=libuv)
            yield lambda: StoreClient(lambda: dist.TCPStore("127.0.0.1", server.port))
        else:
            file = request.param == "file"
            store = dist.FileStore(str(tmp_path / "store")) if file else dist.HashStore()
            yield lambda: StoreClient(lambda: store)


def context_of(rank):
    return MonitorContext(World(rank, 2, "host"), Options(), Diagnostics(rank))


def test_peek_neither_waits_nor_creates(connect):
    store = connect()
    assert store.peek("key") == store.drain("key") == store.peek("key") == b""


def test_drain_loses_and_repeats_nothing_while_others_append(connect):
    def write(letter):
        store = connect()
        for number in range(100):
            store.append("inbox", b"%c%d," % (letter, number))
        store.peek("inbox")  # A TCPStore does not acknowledge an append.

    writers = [threading.Thread(target=write, args=[letter]) for letter in b"abc"]
    for writer in writers:
        writer.start()
    reader, taken = connect(), b""
    while any(writer.is_alive() for writer in writers):
        taken += reader.drain("inbox")
    items = (taken + reader.drain("inbox")).split(b",")[:-1]
    assert sorted(items) == sorted(b"%c%d" % (c, n) for c in b"abc" for n in range(100))
    assert reader.peek("inbox") == b""


def test_values_beyond_the_stores_limit_go_in_parts(connect):
    value, store = random.Random(0).randbytes(9 << 20), connect()
    parts = store.put_parts("key", value)
    assert store.take_parts("key", parts) == value
    assert store.take_parts("key", parts) == b""


def test_the_first_of_a_commit_and_a_timeout_decides(connect):
    coordinator, rank = connect(), connect()
    assert abort(rank, "key", 10) and abort(rank, "key", 10)
    assert not commit(coordinator, "key", 10, 10)
    assert commit(coordinator, "key", 20, 20)
    assert not abort(rank, "key", 20)
    assert abort(rank, "key", 30)


def test_a_rank_that_missed_messages_reads_the_recap(connect):
    coordinator = CoordinatorEndpoint(context_of(0), connect(), 0)
    worker = WorkerEndpoint(context_of(1), connect(), 0)
    while not worker.register(0):
        coordinator.register_workers()
    coordinator.send(CoordinatorMessage(auto_ignored=("cache",)))
    for fault in (FaultKind.WRONG_COMPUTATION, FaultKind.DIVERGENCE):
        report = Report(Status.DIVERGED, 5, fault=fault)
        coordinator.send(CoordinatorMessage(verdict=Verdict(report)))
    for _ in range(KEPT_MESSAGES + 7):
        coordinator.send(CoordinatorMessage())
    coordinator.write_queued()
    heard = network.until(lambda: list(worker.receive()), "the store to take them")
    assert [m.number for m in heard if m.number] == list(range(11, KEPT_MESSAGES + 11))
    recaps = [(m.auto_ignored, m.first_divergence) for m in heard if not m.number]
    assert recaps == [(("cache",), report)]
    assert list(worker.receive()) == []


def test_a_guest_trusts_only_the_reply_to_its_own_request(connect):
    store = connect()
    earlier, guest = (RendezvousGuest(store, "lobby", 1) for _ in range(2))
    earlier.ask()
    assert RendezvousHost(store).answer("lobby")
    store.append("lobby", b"<1:damaged")
    guest.ask()
    assert guest.take_reply() is None
    host = RendezvousHost(store)
    assert host.answer("lobby") and guest.take_reply() == host.prefix
    guest.ask()
    assert not host.answer("lobby", skipped={1})
