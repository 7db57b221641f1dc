"""Report files, and the command that prints them."""

import dataclasses
import json
import logging
import os
from pathlib import Path

import pytest

from ddpwatch import Report, Status
from ddpwatch.cli import main
from ddpwatch.core.context import Diagnostics
from ddpwatch.core.report import FaultKind
from ddpwatch.outputs.job_log import JobLog
from ddpwatch.outputs.reporter import ReportFiles
from ddpwatch.verdict.results import Verdict

STORED = Path(__file__).with_name("format-1.json")
"""Written by the first release. Every later one must open it whole, so never change it."""
REPORT = Report.from_dict(json.loads(STORED.read_text()))


def test_a_stored_report_opens_whole():
    stored, again = json.loads(STORED.read_text()), REPORT.to_dict()
    assert {key: again[key] for key in stored} == stored


def test_the_smallest_documented_report_opens():
    finding = {"kind": "parameter", "name": "0.weight", "cohorts": [[0, 1], [2]], "index": [3, 5]}
    data = {"format": 1, "status": "diverged", "step": 8, "findings": [finding], "novelty": 1}
    assert "0.weight   element [3, 5]" in str(Report.from_dict(data))


def test_another_runs_file_is_never_overwritten(tmp_path):
    paths = [ReportFiles(str(tmp_path)).write(REPORT).path for _ in range(3)]
    assert sorted(paths) == sorted(map(str, tmp_path.iterdir()))
    assert [json.loads(Path(path).read_text())["path"] for path in paths] == paths
    assert len(set(paths)) == 3


def test_the_first_and_the_latest_incidents_are_kept(tmp_path):
    files = ReportFiles(str(tmp_path))
    for step in range(100):
        files.write(dataclasses.replace(REPORT, step=step))
    kept = sorted(int(path.stem.removeprefix("step-")) for path in tmp_path.iterdir())
    assert kept == [*range(8), *range(76, 100)]


def test_a_full_folder_takes_no_more(tmp_path):
    for step in range(1000):
        (tmp_path / f"step-{step}.json").touch()
    with pytest.raises(OSError, match="holds 1000 reports"):
        ReportFiles(str(tmp_path)).write(REPORT)


def _fail(*_):
    raise OSError("no")


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", _fail)
    with pytest.raises(OSError, match="no"):
        ReportFiles(str(tmp_path)).write(REPORT)
    assert not list(tmp_path.iterdir())


def test_a_file_system_without_links_will_do(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", _fail)
    written = ReportFiles(str(tmp_path)).write(REPORT)
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [written.to_dict()]


def test_flapping_replicas_do_not_flood_the_log(caplog):
    job_log, diverged = (
        JobLog(Diagnostics(), 60),
        dataclasses.replace(REPORT, fault=FaultKind.DIVERGENCE),
    )
    with caplog.at_level(logging.INFO, "ddpwatch"):
        for _ in range(500):
            job_log.announce(Verdict(diverged, new_incident=True, incident_open=True))
            job_log.announce(Verdict(Report(Status.IN_SYNC, 9)))
    assert len(caplog.records) == 20


@pytest.mark.parametrize("folder", [False, True])
def test_command_prints_by_layer_and_by_rank(folder, tmp_path, capsys):
    path = ReportFiles(str(tmp_path)).write(REPORT).path
    assert main(["report", str(tmp_path) if folder else path]) == 0
    sections = {block.split("\n")[0]: block for block in capsys.readouterr().out.split("\n\n")}
    assert sections["By layer"].count("rank 0 | ranks 1, 2") == 4
    assert "differs from the largest cohort in 4 tensors" in sections["By rank"].split("\n")[1]
    assert "rank 0: 0.005 | ranks 1, 2: 0.01" in "".join(sections.values())


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "it is empty"),
        (STORED.read_bytes()[:200], "cut short"),
        (b"PK\x03\x04\xff\xfe", "not JSON"),
        (b"[1]", "not a ddpwatch report"),
        (b'{"format": 99, "status": "x"}', "upgrade ddpwatch"),
        (b'{"format": 1, "status": "diverged", "step": "8"}', "expected int"),
    ],
)
def test_command_names_what_is_wrong_with_a_file(content, reason, tmp_path, capsys):
    if content is not None:
        (tmp_path / "r.json").write_bytes(content)
    assert main(["report", str(tmp_path / "r.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
