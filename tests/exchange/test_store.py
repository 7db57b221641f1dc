import random
import threading

import pytest
import torch.distributed as dist

from ddpwatch.core.diagnostics import Journal
from ddpwatch.exchange import commit, keys
from ddpwatch.exchange.coordinator.membership import Roster
from ddpwatch.exchange.coordinator_endpoint import Board
from ddpwatch.exchange.messages import Bulletin
from ddpwatch.exchange.timing import Timing
from ddpwatch.exchange.worker_endpoint import Member
from ddpwatch.transport.store import Mailbox
from tests import network


@pytest.fixture(params=["tcp", "tcp without libuv", "file", "memory"])
def connect(request, tmp_path):
    """Makes one more mailbox on the same store."""
    with network.private():
        if request.param.startswith("tcp"):
            libuv = request.param == "tcp"
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, use_libuv=libuv)
            yield lambda: Mailbox(lambda: dist.TCPStore("127.0.0.1", server.port))
        else:
            file = request.param == "file"
            store = dist.FileStore(str(tmp_path / "store")) if file else dist.HashStore()
            yield lambda: Mailbox(lambda: store)


def test_peek_neither_waits_nor_creates(connect):
    mailbox = connect()
    assert mailbox.peek("key") == mailbox.drain("key") == mailbox.peek("key") == b""


def test_drain_loses_and_repeats_nothing_while_others_append(connect):
    def write(letter):
        mailbox = connect()
        for number in range(100):
            mailbox.append("inbox", b"%c%d," % (letter, number))
        mailbox.peek("inbox")  # A TCPStore does not acknowledge an append.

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
    value, mailbox = random.Random(0).randbytes(9 << 20), connect()
    parts = mailbox.put_parts("key", value)
    assert mailbox.take_parts("key", parts) == value
    assert mailbox.take_parts("key", parts) == b""


def test_first_at_the_gate_decides(connect):
    judge, rank = connect(), connect()
    assert commit.abort(rank, "gate", 10) and commit.abort(rank, "gate", 10)
    assert not commit.commit(judge, "gate", 10, 10)
    assert commit.commit(judge, "gate", 20, 20)
    assert not commit.abort(rank, "gate", 20)
    assert commit.abort(rank, "gate", 30)


def test_a_rank_that_missed_bulletins_reads_the_standing_one(connect):
    board = Board(connect(), 0, Roster(Timing(60, 2), 0), Journal())
    member = Member(connect(), 0, 1, Journal())
    while not member.join(0):
        board.admit()
    board.stand(Bulletin(excused=("standing",)))
    for _ in range(keys.KEPT_BULLETINS + 10):
        board.announce(Bulletin())
    board.send()
    heard = network.until(lambda: list(member.bulletins()), "the store to take them")
    assert [b.number for b in heard if b.number] == list(range(11, keys.KEPT_BULLETINS + 11))
    assert [b.excused for b in heard if not b.number] == [("standing",)]
    assert list(member.bulletins()) == []
