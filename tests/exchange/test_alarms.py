"""The coordinator and shard groups: alarms between checks, and gathers that cannot be compared."""

from dataclasses import replace

import pytest

from ddpwatch.core.options import Options
from ddpwatch.core.ranks import replicas_of, shard_group_of
from ddpwatch.core.records import (
    Channel,
    CheckSummary,
    FaultyTensor,
    GroupInfo,
    LeftBy,
    Reuse,
    ShardFault,
    UnitInfo,
    digest_of,
)
from ddpwatch.core.report import Cause
from ddpwatch.exchange.coordinator.coordinator import Coordinator
from ddpwatch.exchange.messages import Activity, DigestMessage, RankInfoMessage, frame, unframe
from ddpwatch.exchange.timing import Timing
from ddpwatch.verdict.analyzer import Analyzer
from tests.exchange.fakes import info_of, summary_of
from tests.exchange.test_coordinator import EVERYONE, TIMEOUT, position, words

SHARDS = shard_group_of(replicas_of(EVERYONE))
UNIT = UnitInfo('odd\n"name"', "Net", "reshard()", "a setting")
STALE = ShardFault(
    Cause.STALE_GATHERED_WEIGHTS,
    SHARDS.key,
    (FaultyTensor("w", 0.1),),
    1,
    UNIT,
    7,
    Reuse(LeftBy.EVALUATION),
)


def message(rank, summary, faults=(), waiting=False):
    info = info_of(rank, EVERYONE, 100)
    groups = (GroupInfo(SHARDS, True, 1),)
    info = RankInfoMessage(rank, 1, replace(info, groups=groups, faults=faults))
    frames = frame(info) + frame(DigestMessage(rank, 1, summary, waiting=waiting))
    return list(unframe(frames))


def alarms(*ranks, step=7, waiting=False):
    summary = CheckSummary(step, None, (), regular=False, alarm=True)
    return [each for rank in ranks for each in message(rank, summary, (STALE,), waiting)]


def checks(step, *, gathered=True, waiting=False):
    hashes = {Channel.TENSORS: int(gathered), Channel.WEIGHTS: step, Channel.GATHERS: step}
    summary = replace(summary_of(step, step), digests=(digest_of(hashes),))
    return [each for rank in EVERYONE for each in message(rank, summary, waiting=waiting)]


def play(script, **options):
    coordinator = Coordinator(Timing(TIMEOUT, 3), Analyzer(Options(**options)), now=0)
    coordinator.process(checks(1), 0)
    verdicts = []
    for now, messages, expected in script:
        commands = coordinator.process(messages, now)
        assert [word for command in commands for word in words(command)] == expected, f"at {now}"
        verdicts += [command.verdict for command in commands if hasattr(command, "commit_steps")]
    return verdicts


SCRIPTS = {
    "the alarms of all ranks make one report": [
        (1, alarms(0, 1), []),
        (1.05, alarms(2), ["diverged at 7"]),
    ],
    "a rank that is past the step is not waited for, nor missed": [
        (1, alarms(0, 1), []),
        (1.2, [], ["position of [2]"]),
        (1.21, position(2, count=7), ["diverged at 7"]),
    ],
    "a silent rank is waited for briefly, and not accused": [
        (1, alarms(0, 1), []),
        (3, [], ["position of [2]", "diverged at 7"]),
    ],
    "a check at the step of an alarm is still taken": [
        (1, alarms(0, 1, 2), ["diverged at 7"]),
        (2, checks(7), ["in_sync at 7"]),
    ],
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_alarms(name):
    report = play(SCRIPTS[name])[0].report
    assert (report.cause, report.first_bad_step, report.last_good_step) == (STALE.cause, 7, 1)


def test_a_later_alarm_belongs_to_the_incident_which_only_a_gather_ends():
    script = [
        (1, alarms(0, 1) + position(2, count=7), ["diverged at 7"]),
        (2, alarms(2, step=8) + position(0, count=8) + position(1, count=8), ["diverged at 8"]),
        (3, checks(9, gathered=False), ["inconclusive at 9"]),
        (4, checks(100), ["in_sync at 100"]),
    ]
    flags = [(verdict.new_incident, verdict.incident_open) for verdict in play(script)]
    assert flags == [(True, True), (False, True), (False, True), (False, False)]


def test_under_raise_a_fault_is_repeated_until_all_ranks_wait_for_it():
    script = [
        (
            1,
            alarms(0, waiting=True) + position(1, count=7) + position(2, count=7),
            ["diverged at 7"],
        ),
        (2, checks(8, gathered=False), ["diverged at 8"]),
        (3, checks(9, gathered=False, waiting=True), ["diverged at 9, commit"]),
        (4, checks(100, waiting=True), ["in_sync at 100"]),
    ]
    assert play(script, on_divergence="raise")[2].report.first_bad_step == 7


def test_an_alarm_is_not_committed_without_a_rank_that_has_flushed():
    script = [
        (1, alarms(0, 1, waiting=True) + position(2, Activity.FLUSHED, count=6), []),
        (3, [], ["diverged at 7"]),
    ]
    assert not play(script, on_divergence="raise")[0].committed


def test_a_units_name_stays_text():
    text = str(play(SCRIPTS["the alarms of all ranks make one report"])[0].report)
    assert r'reshard() on odd\n"name"' in text and "odd\n" not in text
