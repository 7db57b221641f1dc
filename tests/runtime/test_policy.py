"""When a rank waits, checks at every step, and raises."""

import pytest

from ddpwatch import Report, Status
from ddpwatch.core.report import FaultKind
from ddpwatch.runtime.policy import Policy
from ddpwatch.verdict.results import Verdict


def diverged(step=10, **fields):
    return Verdict(
        Report(Status.DIVERGED, step, fault=FaultKind.DIVERGENCE), incident_open=True, **fields
    )


IN_SYNC = Verdict(Report(Status.IN_SYNC, 20))
NAN = Verdict(Report(Status.IN_SYNC, 20, fault=FaultKind.NON_FINITE))
SILENT_RANK = Verdict(Report(Status.IN_SYNC, 20, unresponsive_ranks=(1,)))
WAITED, NOT_WAITED = True, False
"""A timeout of a check."""


@pytest.mark.parametrize(
    ("events", "waits", "forces", "raises"),
    [
        ([], True, False, False),
        ([IN_SYNC], True, False, False),
        ([SILENT_RANK], False, False, False),
        ([SILENT_RANK, IN_SYNC], True, False, False),
        ([WAITED], False, False, False),
        ([diverged(step=0)], True, False, False),
        ([diverged(committed=True)], False, False, True),
        ([diverged()], True, True, False),
        ([NAN], True, True, False),
        ([NAN, IN_SYNC], True, False, False),
        ([diverged(), IN_SYNC], True, False, False),
        ([diverged(), WAITED], True, True, False),
        ([diverged(), NOT_WAITED, NOT_WAITED, WAITED], True, True, False),
        ([diverged(), WAITED, diverged(), WAITED], True, True, False),
        ([diverged(), WAITED, WAITED], False, True, True),
    ],
)
def test_under_raise(events, waits, forces, raises):
    policy = Policy(raises=True)
    for event in events:
        if isinstance(event, Verdict):
            policy.on_verdict(event, steps=10)
        else:
            policy.on_timeout(waited=event)
    assert (policy.waits, policy.force_check) == (waits, forces)
    assert bool(policy.to_raise(11)) == raises
    assert policy.to_raise(11) is None


def test_a_divergence_that_is_never_committed_raises_after_sixteen_steps():
    policy = Policy(raises=True)
    policy.on_verdict(diverged(), steps=10)
    assert [step for step in range(11, 40) if policy.to_raise(step)] == [26]


def test_a_blocking_check_never_makes_a_later_step_raise():
    policy = Policy(raises=True)
    policy.on_blocking_verdict(diverged(new_incident=True))
    assert not policy.force_check and policy.to_raise(100) is None


def test_without_raise_nothing_waits_and_each_incident_is_called_back_once():
    policy = Policy(raises=False)
    for verdict in (diverged(new_incident=True), diverged(20), diverged(30, new_incident=True)):
        policy.on_verdict(verdict, steps=30)
    assert not (policy.waits or policy.force_check or policy.to_raise(100))
    assert [report.step for report in policy.to_call_back()] == [10, 30]
    assert list(policy.to_call_back()) == []
