"""The coordinator alone: messages and the time in, commands out."""

import pytest

from ddpwatch.core.context import Stage
from ddpwatch.core.detail import Detail
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import replicas_of
from ddpwatch.exchange.coordinator.coordinator import Coordinator
from ddpwatch.exchange.coordinator.details import ReceivedDetail
from ddpwatch.exchange.messages import (
    Activity,
    CoordinatorMessage,
    DetailRequest,
    DigestMessage,
    ErrorCount,
    Fault,
    PositionMessage,
    Publish,
    RankInfoMessage,
)
from ddpwatch.exchange.timing import Timing
from ddpwatch.verdict.analyzer import Analyzer
from tests.exchange.fakes import detail_of, info_of, summary_of

TIMEOUT = 60
"""The coordinator waits 55 s for digests, 30 s for details and 10 s for other groups."""
EVERYONE = (0, 1, 2)
CLOSING = "closing"


def sends(*ranks, step=10, weights=7, waiting=False, version=1, **more):
    summary = summary_of(step, weights, **more)
    return [DigestMessage(rank, version, summary, waiting=waiting) for rank in ranks]


def detail(rank, weights, step=10):
    request = DetailRequest(rank, step, replicas_of(EVERYONE).key)
    return [ReceivedDetail(request, Detail(detail_of(weights)))]


def position(rank, activity=Activity.ACTIVE, count=None):
    return [PositionMessage(rank, activity, count, count)]


def skipping(rank, collectives):
    return [PositionMessage(rank, Activity.ACTIVE, 4, collectives)]


def extra(step, *ranks):
    """An extra check of these ranks and of rank 2, which is one step behind and has diverged."""
    both = {"collectives": step, "gradients": 5, "regular": False}
    return sends(*ranks, step=step, **both) + sends(2, step=step - 1, weights=8, **both)


def words(command):
    match command:
        case Publish(verdict, _, commit):
            report = verdict.report
            idle = sorted({*report.missing_ranks} - {*report.unresponsive_ranks})
            text = f"{report.status} at {report.step}"
            text += f", silent {list(report.unresponsive_ranks)}" * bool(report.unresponsive_ranks)
            text += f", idle {idle}" * bool(idle) + ", commit" * bool(commit)
            yield text + "".join(f" [{code}]" for code in report.warning_codes)
        case CoordinatorMessage():
            lists = {
                "details of": sorted(request.rank for request in command.detail_requests),
                "position of": list(command.position_requests),
                "info of": list(command.info_requests),
                "finished": [rank for check in command.finished for rank in check.ranks],
            }
            yield from (f"{name} {ranks}" for name, ranks in lists.items() if ranks)
            yield from ["paused"] * command.paused
            for update in command.schedule_updates:
                change = f"offset {update.offset}" if update.stride is None else "extra checks"
                yield f"{change} for {list(update.ranks)}"
        case Fault(stage, error):
            yield f"{stage} fault: {error}"
        case ErrorCount(rank, stage, errors):
            yield f"{errors} {stage} errors on {rank}"


def play(script, groups=(EVERYONE,)):
    """Each line is a time, the messages, and the commands that must come back."""
    size = sum(map(len, groups))
    coordinator = Coordinator(Timing(TIMEOUT, size), Analyzer(Options()), now=0)
    infos = [RankInfoMessage(r, 1, info_of(r, group, 10)) for group in groups for r in group]
    (attach,) = coordinator.process([*infos, *sends(*range(size), step=0, weights=1)], 0)
    assert list(words(attach)) == ["in_sync at 0"]
    for now, messages, expected in script:
        closing = messages is CLOSING
        commands = coordinator.process([] if closing else messages, now, closing=closing)
        assert [word for command in commands for word in words(command)] == expected, f"at {now}"
    return coordinator


DIFFERING = sends(0, 1) + sends(2, weights=8)
WAITING = sends(0, 1, waiting=True) + sends(2, weights=8, waiting=True)
DETAILS = detail(0, 7) + detail(2, 8)
APART = [
    (1, sends(0, 1) + sends(2, collectives=11, weights=8), ["inconclusive at 10, idle [2]"]),
    (
        1.05,
        position(0, count=12) + position(1, count=12),
        ["extra checks for [0, 1, 2]", "inconclusive at 10, idle [0, 1]"],
    ),
]

ONE_GROUP = {
    "equal digests need no details": [
        (1, sends(0, 1), []),
        (1.05, sends(2), ["in_sync at 10"]),
    ],
    "one rank of each cohort is asked for details": [
        (1, DIFFERING, ["details of [0, 2]"]),
        (2, detail(0, 7), []),
        (3, detail(2, 8), ["diverged at 10"]),
    ],
    "details that never come make the check inconclusive": [
        (1, DIFFERING, ["details of [0, 2]"]),
        (30.9, detail(0, 7), []),
        (31, [], ["inconclusive at 10"]),
    ],
    "the details of a rank that has exited are not waited for": [
        (1, DIFFERING, ["details of [0, 2]"]),
        (2, detail(0, 7) + position(2, Activity.EXITED), ["inconclusive at 10"]),
    ],
    "verdicts keep their order while details are fetched": [
        (1, DIFFERING, ["details of [0, 2]"]),
        (2, sends(*EVERYONE, step=20), []),
        (3, DETAILS, ["diverged at 10", "in_sync at 20"]),
    ],
    "a silent rank is asked where it is, and given up before the ranks' own timeout": [
        (1, sends(0, 1), []),
        (2, [], ["position of [2]"]),
        (55.9, [], ["position of [2]"]),
        (56, [], ["inconclusive at 10, silent [2]"]),
        (57, sends(2), ["finished [2]"]),
    ],
    "a pause on rank 0 is waited out": [
        (1, sends(1, 2, waiting=True), []),
        (56, [], ["paused", "position of [0]"]),
        (111, [], ["paused", "position of [0]"]),
        (112, sends(0), ["in_sync at 10"]),
    ],
    "but not for more than ten timeouts": [
        (1, sends(1, 2), []),
        (590, [], ["paused", "position of [0]"]),
        (645, [], ["inconclusive at 10, silent [0]"]),
    ],
    "a rank whose collectives go on without steps is named at its second missed check": [
        (1, sends(0, 1) + skipping(2, collectives=11), ["inconclusive at 10, idle [2]"]),
        (
            1.05,
            sends(0, 1, step=20) + skipping(2, collectives=21),
            ["inconclusive at 20, idle [2] [rank_not_stepping]"],
        ),
        (2, sends(*EVERYONE, step=30), ["in_sync at 30"]),
    ],
    "a rank that steps is not, though it misses as many": [
        (1, sends(0, 1) + position(2, count=11), ["inconclusive at 10, idle [2]"]),
        (1.05, sends(0, 1, step=20) + position(2, count=21), ["inconclusive at 20, idle [2]"]),
    ],
    "ranks that never step get one report": [
        (1, position(1, Activity.STALLED, 0), ["inconclusive at 0 [no_steps_seen]"]),
        (2, position(2, Activity.STALLED, 0), []),
        (3, sends(*EVERYONE), ["in_sync at 10"]),
    ],
    "a rank that is past the check is not waited for": [
        (1, sends(0, 1), []),
        (1.05, position(2, count=11), ["inconclusive at 10, idle [2]"]),
    ],
    "a rank that has exited is not waited for": [
        (1, position(2, Activity.EXITED) + sends(0, 1), ["inconclusive at 10, idle [2]"]),
    ],
    "a rank that has flushed gets two seconds to step again": [
        (1, position(2, Activity.FLUSHED) + sends(0, 1), []),
        (3, [], ["inconclusive at 10, idle [2]"]),
    ],
    "a flushed rank that repeats its position does not prolong the wait": [
        (1, position(2, Activity.FLUSHED, count=8) + sends(0, 1), []),
        (2.5, position(2, Activity.FLUSHED, count=8), ["position of [2]"]),
        (3, [], ["inconclusive at 10, idle [2]"]),
    ],
    "a rank that steps between flushes gets the two seconds again": [
        (1, position(2, Activity.FLUSHED, count=8) + sends(0, 1), []),
        (2.5, position(2, Activity.FLUSHED, count=9), ["position of [2]"]),
        (4, [], ["position of [2]"]),
        (4.4, sends(2), ["in_sync at 10"]),
    ],
    "a rank with nobody to compare with is inconclusive": [
        (1, sends(0), []),
        (56, [], ["inconclusive at 10, silent [1, 2]"]),
    ],
    "at the end of the job no rank is waited for or blamed": [
        (1, sends(0, 1), []),
        (1.05, CLOSING, ["inconclusive at 10, idle [2]"]),
    ],
    "ranks are matched by collectives, and put back on one schedule": [
        (
            1,
            sends(0, 1, gradients=5) + sends(2, step=8, collectives=10, gradients=5),
            ["offset 0 for [0, 1]", "offset 2 for [2]", "in_sync at 10"],
        ),
    ],
    "ranks whose checks do not meet are told to make extra ones": APART,
    "an extra check is judged only once every rank has begun to make them": [
        *APART,
        (1.1, sends(0, step=21, gradients=5, regular=False), []),
        (1.1, sends(2, step=20, collectives=21, gradients=5, weights=8), []),
        (1.15, position(1, count=22), ["finished [0, 2]"]),
        (1.2, extra(23, 0, 1), ["details of [0, 2]", "offset 0 for [0, 1]", "offset 1 for [2]"]),
        (1.25, detail(0, 7, step=23) + detail(2, 8, step=22), ["diverged at 23"]),
    ],
    "or once a rank has let many of them pass": [
        *APART,
        *(
            (1.1, extra(s, 0) + position(1, count=s + 1), ["finished [0, 2]"])
            for s in range(13, 20)
        ),
        (1.1, extra(20, 0) + position(1, count=21), ["details of [0, 2]"]),
        (1.1, detail(0, 7, step=20) + detail(2, 8, step=19), ["diverged at 20, idle [1]"]),
    ],
    "weights that differ prove nothing unless steps or gradients agree": [
        (1, sends(0, 1) + sends(2, step=9, collectives=10, weights=8), ["inconclusive at 10"]),
    ],
    "ranks that all wait are committed to raising": [
        (1, WAITING, ["details of [0, 2]"]),
        (2, DETAILS, ["diverged at 10, commit"]),
    ],
    "one rank that does not wait prevents the commit": [
        (1, sends(0, 1, waiting=True) + sends(2, weights=8), ["details of [0, 2]"]),
        (2, DETAILS, ["diverged at 10"]),
    ],
    "a rank that skipped the step postpones the commit": [
        (1, WAITING[::2] + position(1, count=11), ["details of [0, 2]"]),
        (2, DETAILS, ["diverged at 10, idle [1]"]),
    ],
    "a late rank does not, since it will get there": [
        (1, WAITING[::2], []),
        (56, [], ["details of [0, 2]"]),
        (57, DETAILS, ["diverged at 10, silent [1], commit"]),
    ],
    "a late rank that has been told to go on does": [
        (1, WAITING[::2], []),
        (56, [], ["details of [0, 2]"]),
        (56.5, WAITING[1:2], ["finished [1]"]),
        (57, DETAILS, ["diverged at 10, silent [1]"]),
    ],
    "a healthy check is never committed": [
        (1, sends(*EVERYONE, waiting=True), ["in_sync at 10"]),
    ],
    "digests whose info was lost end without a verdict": [
        (1, sends(2, version=9), ["info of [2]", "finished [2]"]),
    ],
    "a malformed message costs only itself": [
        (
            1,
            sends(0, 0, 7, 1, 2),
            [
                "exchange fault: a rank has sent the same step twice",
                "exchange fault: the job has no rank 7",
                "in_sync at 10",
            ],
        ),
    ],
    "other ranks' faults are counted": [
        (
            1,
            [ErrorCount(1, Stage.LAYOUT, 2), ErrorCount(2, Stage.LAYOUT, -5)],
            ["2 layout errors on 1"],
        ),
    ],
}

TWO_GROUPS = {
    "the groups of one step make one report": [
        (1, sends(0, 1), []),
        (2, sends(2, 3, weights=8), ["in_sync at 10"]),
    ],
    "a group that falls behind is waited for once": [
        (1, sends(0, 1), []),
        (11, [], ["in_sync at 10"]),
        (12, sends(0, 1, step=20), ["in_sync at 20"]),
        (13, sends(2, 3), ["in_sync at 10"]),
    ],
    "a group that stays silent is named": [
        (100, sends(0, 1), []),
        (110, [], ["inconclusive at 10, silent [2, 3]"]),
    ],
}


@pytest.mark.parametrize("name", ONE_GROUP)
def test_one_replica_group(name):
    assert play(ONE_GROUP[name]).idle


@pytest.mark.parametrize("name", TWO_GROUPS)
def test_two_replica_groups(name):
    assert play(TWO_GROUPS[name], groups=((0, 1), (2, 3))).idle


def test_a_fault_in_the_analyzer_still_ends_the_check(monkeypatch):
    coordinator = play([])
    monkeypatch.setattr(Analyzer, "conclude", lambda *_: 1 / 0)
    commands = coordinator.process(sends(*EVERYONE), 1)
    said = [word for command in commands for word in words(command)]
    assert said == ["verdict fault: division by zero", "finished [0, 1, 2]"]
