"""The job's record: its format, its bounds, what it survives, and what is read from it."""

import dataclasses
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import ddpwatch
from ddpwatch.cli import main
from ddpwatch.core.context import Stage
from ddpwatch.core.report import FaultKind, Status
from ddpwatch.outputs.record import writer
from ddpwatch.outputs.record.entries import Checks, line_of, merged, parse_line
from ddpwatch.outputs.state import Health
from ddpwatch.outputs.summary.answers import overview
from ddpwatch.outputs.summary.runs import read_job
from tests import training
from tests.network import until
from tests.outputs.stories import Story
from tests.ranks import run_ranks

STORED = Path(__file__).with_name("record-1.jsonl")
"""Format 1. Every later release must open it whole, so never change it."""
DAY = 86_400


def summary(folder):
    return overview(read_job(folder), time.time())


def answers(folder):
    return {answer.question: answer.lead for answer in summary(folder).answers}


def record_in(folder):
    (path,) = folder.glob("record-*.jsonl")
    return path


def test_a_stored_record_opens_whole():
    lines = STORED.read_bytes().splitlines()
    for stored in map(json.loads, lines):
        again = json.loads(line_of(parse_line(json.dumps(stored).encode())))
        assert {key: again[key] for key in stored} == stored
    assert {json.loads(line)["type"] for line in lines} == {
        *["start", "checks", "fault", "event", "state"]
    }
    assert summary(STORED).headline == "Not healthy: the replicas diverged"


def test_a_record_that_is_cut_anywhere_loses_only_its_last_line(tmp_path):
    data, cut = STORED.read_bytes(), tmp_path / STORED.name
    ends = [at + 1 for at, byte in enumerate(data) if byte == ord("\n")]
    for end, following in itertools.pairwise(ends):
        cut.write_bytes(data[:end])
        whole = vars(read_job(tmp_path).runs[0])
        cut.write_bytes(data[: (end + following) // 2])
        job = read_job(tmp_path)
        assert (vars(job.runs[0]), job.problems) == (whole, [])


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n\n"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b'"time"', b'"new": 1, "time"') + b'{"type": "new"}\n',
    ],
    ids=["bom", "crlf", "blank lines", "no last newline", "a later release's additions"],
)
def test_a_record_as_people_save_it_reads_the_same(tmp_path, change):
    (tmp_path / STORED.name).write_bytes(change(STORED.read_bytes()))
    job = read_job(tmp_path)
    assert (vars(job.runs[0]), job.problems) == (vars(read_job(STORED).runs[0]), [])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "it holds no record and no report"),
        (b"", "it is empty"),
        (b"\xff\x00\x01", "not JSON"),
        (b"[1]\n", "not a ddpwatch record"),
        (b'{"type": "checks", "time": 1, "step": 1, "health": "healthy"}\n', "does not begin"),
        (b'{"type": "start", "format": 2, "time": 1}\n', "upgrade ddpwatch"),
    ],
)
def test_the_command_names_what_is_wrong_with_a_folder(tmp_path, capsys, content, reason):
    if content is not None:
        (tmp_path / "record-1.jsonl").write_bytes(content)
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 2
    assert reason in capsys.readouterr().err and not (tmp_path / "page.html").exists()


def test_the_page_replaces_only_a_page(tmp_path, capsys):
    record = Path(shutil.copy(STORED, tmp_path))
    assert main(["report", str(tmp_path), "--html", str(record)]) == 2
    assert main(["report", str(tmp_path), "--html", str(tmp_path)]) == 2
    assert record.read_bytes() == STORED.read_bytes()
    assert "does not end in .html" in (errors := capsys.readouterr().err) and "directory" in errors
    for _ in range(2):
        assert main(["report", str(record), "--html", str(tmp_path / "new" / "page.html")]) == 0


def test_what_cannot_be_read_is_never_taken_for_health(tmp_path):
    Story(tmp_path).check(3).end()
    assert summary(tmp_path).health is Health.HEALTHY
    (other := tmp_path / "record-other.jsonl").write_text("?")
    assert summary(tmp_path).health is Health.UNKNOWN
    assert "Cannot read record-other.jsonl" in summary(tmp_path).notices[0]
    os.utime(other, (1, 1))
    assert summary(tmp_path).health is Health.HEALTHY
    other.unlink()
    record = record_in(tmp_path)
    record.write_text(record.read_text().replace('"step": 200', '"step": "200"'))
    assert summary(tmp_path).health is Health.UNKNOWN


@pytest.mark.parametrize("seed", range(12))
def test_merging_keeps_the_count_the_worst_and_the_last(seed):
    draw, checks, kept = random.Random(seed), [], []
    health, flapping = Health.HEALTHY, seed % 2
    for step in range(4000):
        health = (
            draw.choice(list(Health)) if draw.random() < (0.5 if flapping else 0.003) else health
        )
        checks.append(Checks(step, step, health, drift=draw.choice([None, draw.random()])))
        kept = merged([*kept, checks[-1]]) if step % 333 == 3 else [*kept, checks[-1]]
    kept = merged(kept)
    assert len(kept) <= 321 and kept[-1] == checks[-1]
    for span in kept:
        members, checks = checks[: span.count], checks[span.count :]
        assert span.step == members[-1].step
        assert span.health == max((each.health for each in members), key=Health.severity)
        assert (span.drift or 0) == max(each.drift or 0 for each in members)
        assert flapping or {each.health for each in members} == {span.health}
    assert not checks


def test_a_long_run_has_a_small_record_that_keeps_its_first_and_last_incidents(tmp_path):
    story, sizes = Story(folder := tmp_path / "reports"), []
    for number in range(150):
        story.check(10).save(tmp_path / f"step-{number}").diverge([1]).recover()
        sizes += (path.stat().st_size for path in folder.glob("record-*"))
    story.end()
    (run,) = read_job(folder).runs
    assert max(sizes) < 160_000 and run.check_count == 1 + 150 * 12 and run.start.omitted > 0
    steps = [fault.step for fault in run.faults]
    assert steps[:8] + steps[-24:] == [1200 * n + 1100 for n in (*range(8), *range(126, 150))]
    assert answers(folder)["Restart from"].endswith("step-149")


def test_a_folder_keeps_its_newest_records_and_all_else(tmp_path):
    for number in range(120):
        os.utime(shutil.copy(STORED, tmp_path / f"record-{number}.jsonl"), (number, number))
    os.utime(shutil.copy(STORED, tmp_path / "mine.jsonl"), (0, 0))
    Story(tmp_path).end()
    names = {path.stem for path in tmp_path.iterdir()}
    assert len(names) == 101 and {"mine", "record-21"} <= names and "record-20" not in names


def test_a_hung_disk_holds_up_no_verdict_and_loses_nothing(tmp_path, monkeypatch):
    released, drafted = threading.Event(), writer.drafted
    monkeypatch.setattr(writer, "drafted", lambda *a: released.wait() and drafted(*a))
    story = Story(tmp_path).check(2000)
    assert len(story.reporter._writer._entries) < 500 and not list(tmp_path.iterdir())
    released.set()
    story.end()
    assert read_job(tmp_path).runs[0].check_count == 2001


def test_a_folder_that_cannot_be_written_is_one_error_and_gets_the_record_later(tmp_path, caplog):
    (blocked := tmp_path / "reports").touch()
    story = Story(blocked).check(5)
    story.reporter._writer._thread.catch_up(10)
    blocked.unlink()
    story.check()
    until(lambda: list(blocked.glob("record-*")), "the record")
    shutil.rmtree(blocked)
    story.check().end()
    assert read_job(blocked).runs[0].check_count == 8
    assert story.diagnostics.errors[Stage.OUTPUT] == 1
    assert caplog.text.count("cannot write the job's record") == 1


def _killed(rank):
    model = training.network()
    monitor = ddpwatch.attach(model, optimizer := training.sgd(model), every=1)
    training.train(model, optimizer, 500)
    monitor.flush()
    until(lambda: read_job(Path("ddpwatch-reports")).runs[0].steps[1] == 500, "the last line")
    os.kill(os.getpid(), signal.SIGKILL)


def _kill_a_job(rank):
    if (child := os.fork()) == 0:
        try:
            _killed(rank)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_killed_job_leaves_its_record(tmp_path):
    assert run_ranks(_kill_a_job, 1, store=None, folder=tmp_path)[0].value == -signal.SIGKILL
    (run,) = (job := read_job(tmp_path / "ddpwatch-reports")).runs
    assert (run.steps, run.events, job.problems) == ((0, 500), [], [])


def test_a_job_that_has_stopped_reporting_is_not_called_healthy(tmp_path):
    Story(tmp_path / "live", ago=600).check(3).kill()
    Story(tmp_path / "slow", ago=DAY, pace=DAY / 400).check(3).kill()
    Story(tmp_path / "ended", ago=DAY).check(3).end()
    Story(tmp_path / "killed", ago=DAY).check(3).kill()
    headlines = {folder.name: summary(folder).headline for folder in tmp_path.iterdir()}
    assert headlines.pop("killed") == "Not known: the job has stopped reporting"
    assert set(headlines.values()) == {"Healthy"}


def test_a_report_counts_though_the_job_died_before_its_record_had_it(tmp_path):
    Story(tmp_path).check(3).kill().diverge([1])
    assert summary(tmp_path).headline == "Not healthy: the replicas diverged"
    assert answers(tmp_path)["Restart from"] == "A checkpoint of step 300 or earlier"


def test_of_two_jobs_side_by_side_the_worse_leads_with_its_own_checkpoint(tmp_path):
    first, second = Story(folder := tmp_path / "reports", ago=100), Story(folder, ago=99)
    first.check(3).save(tmp_path / "first").diverge([1]).end()
    second.check(30).save(tmp_path / "second").end()
    assert answers(folder)["Restart from"].endswith("/first")
    assert "run 2 (healthy)" in summary(folder).notices[0]


def test_a_new_run_is_not_given_an_earlier_jobs_checkpoint(tmp_path):
    Story(folder := tmp_path / "reports", ago=100).check(3).save(tmp_path / "other").end()
    Story(folder, ago=50).check().diverge([1]).end()
    assert answers(folder)["Restart from"] == "A checkpoint of step 100 or earlier"


def test_an_overwritten_checkpoint_is_not_advised(tmp_path):
    story = Story(folder := tmp_path / "reports").check().save(tmp_path / "early")
    story.check().save(tmp_path / "last")
    story.reporter.keeper.note(tmp_path / "last", None)
    story.end()
    assert answers(folder)["Restart from"].endswith("/early")


def test_nor_is_one_that_was_being_overwritten_when_the_job_was_killed(tmp_path):
    story = Story(folder := tmp_path / "reports").check().save(tmp_path / "last").check()
    story.reporter.keeper.before_save(tmp_path / "last")
    story.kill()
    assert answers(folder)["Restart from"] == "A checkpoint of step 200 or earlier"


def test_nor_one_that_is_gone_unless_its_whole_folder_is_elsewhere(tmp_path):
    (out := tmp_path / "out").mkdir()
    Story(folder := tmp_path / "reports").check().save(out / "a").check().save(out / "b").end()
    (out / "b").unlink()
    assert answers(folder)["Restart from"] == str(out / "a")
    (out / "a").unlink()
    assert answers(folder)["Restart from"] == "A checkpoint of step 200 or earlier"
    out.rmdir()
    assert answers(folder)["Restart from"] == str(out / "b")
    assert "was not found from here" in summary(folder).answers[-1].detail


@pytest.fixture
def faulty(tmp_path):
    """A folder whose run saved a good checkpoint at step 100, and a faulty one at step 200."""
    story = Story(folder := tmp_path / "reports", ago=900).check().save(tmp_path / "100")
    story.diverge([1]).save(tmp_path / "200").end()
    return folder


def test_a_restart_from_a_faulty_step_is_doubted_through_later_restarts(faulty, tmp_path):
    def advice():
        assert summary(faulty).headline == "Not known: it may have resumed from a faulty step"
        return Path(answers(faulty)["Restart from"]).name

    Story(faulty, start=200, ago=800).kill()
    Story(faulty, ago=700, every=1).check().end()
    Story(faulty, start=200, ago=600).check().save(tmp_path / "300").end()
    assert advice() == "100"
    Story(faulty, start=300, ago=500).verified(tmp_path / "300").check().end()
    assert advice() == "100"

    Story(faulty, start=100, ago=400).check(2).save(tmp_path / "300").end()
    assert summary(faulty).headline == "Healthy"
    Story(faulty, start=300, ago=300).check().end()
    assert (summary(faulty).headline, summary(faulty).notices) == ("Healthy", [])


def test_after_a_fault_no_run_is_healthy_until_one_tells_where_it_started(faulty, tmp_path):
    for ago in (800, 700):
        Story(faulty, start=None, ago=ago).check().save(tmp_path / f"own-{ago}").end()
        found = summary(faulty)
        assert found.headline == "Not known: it may have resumed from a faulty step"
        assert "Without `start_step`" in found.answers[1].detail
        assert Path(answers(faulty)["Restart from"]).name == f"own-{ago}"
        assert found.answers[-1].detail.startswith("Only if this run began from good weights.")
        assert {e.question: Path(e.lead).name for e in found.earlier}["To undo it"] == "100"
    for start, ago in ((0, 600), (None, 500)):
        Story(faulty, start=start, ago=ago).check().end()
        assert summary(faulty).headline == "Healthy"


def test_a_script_on_one_rank_does_not_replace_the_jobs_verdict(faulty):
    Story(faulty, ranks=1).check(status=Status.NOTHING_TO_COMPARE).end()
    assert summary(faulty).headline == "Not healthy: the replicas diverged"


@pytest.mark.parametrize(("ending", "error"), [("1 / 0", "ZeroDivisionError"), ("exit()", None)])
def test_the_exception_that_ends_a_script_is_recorded(tmp_path, ending, error):
    script = (
        f"import ddpwatch, torch; m = ddpwatch.attach(torch.nn.Linear(1, 1), port=None); {ending}"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=False)
    assert [run.error for run in read_job(tmp_path / "ddpwatch-reports").runs] == [error]


def test_a_fault_stays_in_force_through_an_inconclusive_check_and_beside_another(tmp_path):
    story = Story(tmp_path).check().diverge([1]).check(status=Status.INCONCLUSIVE, fault=None)
    story.check(non_finite_tensors=1, non_finite=("head.bias",)).end()
    found = summary(tmp_path)
    assert [f.kind for f in found.run.state.faults] == [FaultKind.DIVERGENCE, FaultKind.NON_FINITE]
    assert found.notices == ["Also in force: NaN or Inf in head.bias at step 400."]


def test_an_unmeasured_drift_is_not_recorded_as_zero(tmp_path):
    story = Story(tmp_path).check(status=Status.INCONCLUSIVE).check(max_drift=1e-4)
    story.check(status=Status.DIVERGED, max_drift=float("inf")).end()
    assert [each.drift for each in read_job(tmp_path).runs[0].checks] == [0, None, 1e-4, None]


def test_the_docs_list_every_field():
    manual = (STORED.parents[2] / "docs/summary.md").read_text()
    for entry in map(parse_line, STORED.read_bytes().splitlines()):
        assert [f.name for f in dataclasses.fields(entry) if f"`{f.name}`" not in manual] == []
