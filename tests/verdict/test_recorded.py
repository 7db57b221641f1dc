"""The verdict on the recorded inputs of real jobs, in one process. See recording.py."""

import functools
import re

import pytest

from ddpwatch.core.report import Cause
from tests.history.jobs import AT_THE_END, DATED, HEALTHY, ONSET
from tests.jobs.catalogue import STEPS
from tests.jobs.test_jobs import JOBS
from tests.verdict.recording import VERDICTS, describe, inputs, replay

_BLOCKS = (block.split("\n  ") for block in re.split(r"\n(?! )", VERDICTS.read_text().strip()))
PINNED = {name: lines for name, *lines in _BLOCKS}


@functools.cache
def verdicts(name):
    return replay(inputs()[name])


@pytest.mark.parametrize("name", PINNED)
def test_each_verdict_keeps_its_fields(name):
    assert describe(verdicts(name)) == PINNED[name]


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("name", JOBS)
def test_each_job_of_the_catalogue_gets_exactly_its_cause(name, every):
    job, reports = JOBS[name], [each.report for each in verdicts(f"jobs.test_jobs: {name} {every}")]
    diverged = [report for report in reports if report.status == "diverged"]
    if job.status == "diverged":
        job.check_divergence(min(diverged, key=lambda report: report.step), every)
    else:
        assert not diverged
        assert any(report.status == job.status and report.step >= STEPS / 2 for report in reports)


def divergences(name):
    reports = (each.report for each in verdicts(f"history.jobs: {name}"))
    return sorted((each for each in reports if each.status == "diverged"), key=lambda r: r.step)


@pytest.mark.parametrize("name", DATED)
def test_a_fault_between_two_checks_gets_its_step_and_its_cause(name):
    first = divergences(f"dated {name}")[0]
    assert (first.cause, first.first_bad_step) == (DATED[name][0], ONSET)


@pytest.mark.parametrize("name", AT_THE_END)
def test_so_does_one_after_the_last_check(name):
    (report,) = divergences(f"end {name}")
    assert (report.cause, report.first_bad_step) == (AT_THE_END[name][0], ONSET)
    assert report.from_history and report.last_good_step == 10


@pytest.mark.parametrize("name", HEALTHY)
def test_the_history_of_a_healthy_job_gives_no_alarm_and_no_warning(name):
    reports = [each.report for each in verdicts(f"history.jobs: healthy {name}")]
    assert not any(report.status == "diverged" or report.warnings for report in reports)


@pytest.mark.parametrize("name", [name for name in PINNED if name.startswith("fsdp.test_healthy")])
def test_a_healthy_sharded_job_is_compared_in_full(name):
    checks = [(v.report.status, v.report.coverage, v.report.warnings) for v in verdicts(name)[1:]]
    assert checks == [("in_sync", 1.0, ())] * 2


def test_the_recorded_jobs_show_every_cause():
    assert {each.report.cause for name in PINNED for each in verdicts(name)} == {None, *Cause}
