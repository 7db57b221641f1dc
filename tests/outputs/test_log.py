"""A divergence reaches stderr, once, unless the `ddpwatch` logger itself was silenced."""

import logging
import logging.config
import subprocess
import sys

import pytest

from ddpwatch.core.context import Diagnostics
from ddpwatch.core.log import log
from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.report import Report, Status
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.outputs.job_log import JobLog
from ddpwatch.outputs.state import ReportHistory
from ddpwatch.verdict.results import Verdict
from tests.ranks import ROOT, run_ranks


def by_dict(**root):
    handlers = {"console": {"class": "logging.StreamHandler"}}
    logging.config.dictConfig({"version": 1, "handlers": handlers, "root": root})


# What the application does, and how often a divergence and a warning are then on stderr.
SET_UPS = {
    "nothing": (lambda: None, 1, 1),
    "basicConfig": (logging.basicConfig, 1, 1),
    "stdout into the same file": (lambda: logging.basicConfig(stream=sys.stdout), 1, 1),
    "dictConfig": (lambda: by_dict(handlers=["console"]), 1, 1),
    "dictConfig without handlers": (by_dict, 1, 1),
    "NullHandler on the root": (lambda: logging.root.addHandler(logging.NullHandler()), 1, 1),
    "a file": (lambda: logging.basicConfig(filename="job.log"), 1, 0),
    "a quiet handler": (
        lambda: (logging.basicConfig(), logging.root.handlers[0].setLevel(50)),
        1,
        0,
    ),
    "logging.disable": (lambda: (logging.basicConfig(), logging.disable()), 1, 0),
    "its level": (lambda: log.setLevel(logging.CRITICAL), 0, 0),
    "disabled": (lambda: setattr(log, "disabled", True), 0, 0),
    "its NullHandler": (lambda: log.addHandler(logging.NullHandler()), 0, 0),
    "no propagation": (lambda: setattr(log, "propagate", False), 0, 0),
    "its filter": (lambda: log.addFilter(lambda record: False), 0, 0),
}


def test_the_applications_logger_class_is_kept():
    code = """
import logging
class Ranked(logging.Logger):
    rank = 3
logging.setLoggerClass(Ranked)
from ddpwatch.core.log import log
assert log.rank == 3
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def _logging(rank, name):
    SET_UPS[name][0]()
    log.error("DIVERGED")
    log.warning("a warning")


@pytest.mark.parametrize("name", SET_UPS)
def test_what_reaches_stderr(name):
    (rank,) = run_ranks(_logging, 1, name, store=None)
    assert (rank.output.count("DIVERGED"), rank.output.count("a warning")) == SET_UPS[name][1:]


def test_checks_that_keep_proving_nothing_are_pointed_out_once(caplog):
    job_log, low = JobLog(Diagnostics(), 60), JobWarning(WarningCode.LOW_COVERAGE, "little")
    for step in range(1, 6):
        report = Report(Status.INCONCLUSIVE, step, ranks=ranks_of([0, 1]))
        job_log.announce(Verdict(report, warnings=(low,)))
    coverage, unconfirmed = caplog.messages
    assert coverage == "ddpwatch: little [low_coverage]"
    assert "3 checks in a row proved nothing, the last at step 3" in unconfirmed


@pytest.mark.parametrize(
    ("between", "ends"),
    [
        (Report(Status.IN_SYNC, 2), True),
        (Report(Status.DIVERGED, 2), True),
        (Report(Status.NOTHING_TO_COMPARE, 2), True),
        (Report(Status.INCONCLUSIVE, 2), False),
        (Report(Status.IN_SYNC, 2, missing_ranks=ranks_of([1])), False),
    ],
)
def test_nan_is_logged_again_exactly_if_the_metrics_showed_it_gone(caplog, between, ends):
    job_log = JobLog(Diagnostics(), 60)
    first, again = (
        Report(Status.IN_SYNC, n, non_finite_tensors=1, non_finite=("w",)) for n in (1, 3)
    )
    for report in (first, between, again):
        job_log.announce(Verdict(report))
    history = ReportHistory().with_verdict(Verdict(first)).with_verdict(Verdict(between))
    assert history.non_finite == (None if ends else first)
    assert sum("NaN" in line for line in caplog.messages) == (2 if ends else 1)
