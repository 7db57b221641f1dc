import random
import zlib

import pytest

from ddpwatch.core import codec
from ddpwatch.core.computations import Computed
from ddpwatch.core.detail import Detail, TensorRows, pack_detail
from ddpwatch.core.ranks import format_ranks, from_runs, ranks_of, replicas_of, to_runs
from ddpwatch.core.records import Channel, CheckSummary, GroupInfo, RankInfo, StepLabel, digest_of
from ddpwatch.exchange.messages import (
    Activity,
    CoordinatorMessage,
    DetailMessage,
    DigestMessage,
    PositionMessage,
    RankInfoMessage,
    frame,
    unframe,
)
from tests.exchange.fakes import detail_of

REPLICAS = {Channel.WEIGHTS: -1, Channel.TENSORS: -1, Channel.GRADIENTS: 3, Channel.OPTIMIZER: 4}
REPLICAS[Channel.SETTINGS] = 5
COMPUTED = Computed(2**40, 16, 1184, bytes(range(18)))
POST = DigestMessage(
    16_383,
    9,
    CheckSummary(2**40, StepLabel(2**41, 3), (digest_of(REPLICAS),), 5, computed=COMPUTED),
    True,
    True,
)
PROFILE = RankInfo("høst\n\udc80", 100, groups=(GroupInfo(replicas_of(range(16_384)), True, 1000),))
MESSAGES = [
    POST,
    DetailMessage(1, 2, 2**63, 1),
    RankInfoMessage(3, 1, PROFILE),
    PositionMessage(2, Activity.EXITED),
    POST,
]


def test_notices_survive_the_round_trip():
    assert list(unframe(b"".join(map(frame, MESSAGES)))) == MESSAGES


def test_any_channels_survive_in_any_number_of_groups():
    chance = random.Random(0)
    for _ in range(100):
        subsets = (
            chance.sample(list(Channel), chance.randrange(len(Channel) + 1)) for _ in range(3)
        )
        digests = tuple(digest_of({c: chance.getrandbits(64) for c in each}) for each in subsets)
        message = DigestMessage(0, 0, CheckSummary(1, None, digests))
        assert list(unframe(frame(message))) == [message]


def test_sizes_do_not_grow_with_the_job():
    assert len(frame(POST)) < 102
    assert len(frame(MESSAGES[2])) < 320


def test_damage_costs_only_the_frame_that_it_touches():
    chance, frames = random.Random(0), list(map(frame, MESSAGES))
    for _ in range(500):
        victim = chance.randrange(len(frames))
        damaged = bytearray(frames[victim])
        place = chance.randrange(len(damaged))
        damaged[place : place + chance.randrange(1, 9)] = chance.randbytes(chance.randrange(9))
        data = b"".join([*frames[:victim], damaged, *frames[victim + 1 :]])
        found = [message for message in unframe(data) if not isinstance(message, ValueError)]
        assert found in (MESSAGES, MESSAGES[:victim] + MESSAGES[victim + 1 :])


@pytest.mark.parametrize(
    "text",
    [
        b"[]",
        b'{"number": "1"}',
        b'{"position_requests": [[0, 99999999, 1]]}',
        b'{"verdict": {}}',
        b"[" * 10**5,
    ],
)
def test_well_formed_nonsense_is_refused(text):
    with pytest.raises(ValueError):
        codec.decode(CoordinatorMessage, zlib.compress(text))


def test_any_set_of_ranks_survives_as_runs():
    chance = random.Random(1)
    for _ in range(300):
        ranks = ranks_of(chance.sample(range(40), chance.randrange(40)))
        assert from_runs(to_runs(ranks)) == ranks
    assert format_ranks([0, 1, 2, 3, 8]) == "ranks 0-3, 8"
    assert format_ranks(range(0, 64, 8)) == "ranks 0, 8, ..., 56"


def test_a_damaged_detail_is_refused():
    chance, data = random.Random(0), detail_of(7)
    assert [weight.hash for weight in Detail(data)] == [7]
    rows = bytes(Detail(data).rows)
    table = Detail(data).table
    damaged = [data[:end] for end in range(len(data))]
    damaged += [
        pack_detail(TensorRows(table, [each], len(each)))
        for each in (rows[:-1], rows * 2, b"\1" + rows[1:])
    ]
    for place in chance.sample(range(len(rows)), 50):
        damaged.append(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
    for each in damaged:
        with pytest.raises(ValueError):
            Detail(each)
