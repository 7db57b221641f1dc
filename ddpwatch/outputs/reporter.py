"""Takes each verdict to the report files, the record, the log and the metrics' state."""

import functools
import itertools
import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from ddpwatch.checkpoints.saves import SaveRecord
from ddpwatch.core import environment
from ddpwatch.core.context import MonitorContext, Stage
from ddpwatch.core.drafts import drafted
from ddpwatch.core.log import log
from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.report import (
    Report,
    SaveVerdict,
    Status,
    announces_device,
    describe_devices,
    fault_in_force,
    shown_step,
)
from ddpwatch.core.text import printable
from ddpwatch.outputs.job_log import JobLog, closing_line
from ddpwatch.outputs.keeper import Keeper
from ddpwatch.outputs.metrics import Exporter
from ddpwatch.outputs.metrics.targets import run_name
from ddpwatch.outputs.record.entries import (
    FIRST_KEPT,
    FORMAT,
    LAST_FAULTS_KEPT,
    Event,
    EventKind,
    Start,
)
from ddpwatch.outputs.record.recorder import Recorder
from ddpwatch.outputs.record.writer import RecordWriter
from ddpwatch.outputs.state import MonitorState, ReportHistory
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.verdict.results import Verdict

_MAX_FILES_IN_FOLDER = 1000
"""Another run's files are never deleted, so this is what bounds a job that keeps restarting."""
_CLOSE_SECONDS = 3.0
_REMEMBERED_TIMEOUTS = 1024

_REMEMBERED_OFFSETS = 1024


def timestamped(verdict: Verdict) -> Verdict:
    return replace(verdict, report=replace(verdict.report, time=time.time()))


class Reporter:
    """A monitor's outputs. Any thread may call it, and the verdict thread does the work.

    Every rank keeps a history. Only rank 0 logs verdicts, writes files and exports metrics.
    """

    def __init__(self, context: MonitorContext, counter: StepCounter, kernel: str) -> None:
        world, options, diagnostics = context.world, context.options, context.diagnostics
        self.history = ReportHistory()
        self.numbering = StepNumbering(options.start_step)
        self.keeper = Keeper(diagnostics, self._on_checkpoint)
        """The monitors of one fit share it."""
        self.followers: Sequence[Reporter] = ()
        """The other monitors of its fit. Each records the saves and resumes too."""
        self._run = run_name()
        self.job_log = JobLog(diagnostics, options.timeout)
        self._world, self._options, self._counter = world, options, counter
        self._kernel, self._diagnostics = kernel, diagnostics
        self._thread = diagnostics.verdict_thread
        self._files = ReportFiles(options.report_dir) if options.report_dir else None
        self._incident_path: str | None = None
        self._alert: Future[None] | None = None
        self._timed_out: deque[int] = deque(maxlen=_REMEMBERED_TIMEOUTS)
        self._attach_time = time.time()
        self._running = True
        # Without a process group, every process of a launch takes itself for rank 0.
        first = world.rank == 0 and (world.initialized or environment.is_first_rank())
        self._recorder, self._writer = Recorder(), None
        if first and options.report_dir:
            about = self._run, world.host, world.size, options.every, options.start_step
            start = Start(FORMAT, self._attach_time, *about)
            self._writer = RecordWriter(options.report_dir, start, diagnostics)
        self.exporter = Exporter(options, self._run, self.state, diagnostics) if first else None
        self.logs_the_job = first and world.size > 1

    def state(self) -> MonitorState:
        diagnostics = self._diagnostics
        own_seconds = self._thread.cpu_seconds + (self._writer.cpu_seconds if self._writer else 0)
        return MonitorState(
            **vars(self.history),
            running=self._running,
            kernel=self._kernel,
            record_path=str(self._writer.path) if self._writer else None,
            world_size=self._world.size,
            every=self._options.every,
            steps=self._counter.steps,
            attach_time=self._attach_time,
            errors=dict(diagnostics.errors),
            dropped_checks=diagnostics.dropped_checks,
            training_seconds=diagnostics.training_seconds,
            background_seconds=diagnostics.exchange_seconds + own_seconds,
        )

    def publish(self, verdict: Verdict, *, between_steps: bool = False) -> Verdict:
        """Reports a verdict on rank 0, before other ranks hear it. Adds its time and its file."""
        report = self.numbering.numbered(verdict.report, between_steps=between_steps)
        verdict = replace(verdict, report=replace(report, run=self._run))
        return self._thread.call(lambda: self._publish(timestamped(verdict)))

    def deliver_alert(self, then: Callable[[], None] = lambda: None) -> threading.Event:
        """Returns at once. Sets the event and calls `then` when the incident has been exported."""
        alerted = threading.Event()

        def done(_: object) -> None:
            alerted.set()
            then()

        def start() -> None:
            if self.exporter is None:
                return done(None)
            seconds = self._options.scrape_wait * self._running
            self._alert = self._alert or self.exporter.start_delivery(seconds)
            self._alert.add_done_callback(done)

        self._thread.submit(start)
        return alerted

    def wait_for_alert(self) -> None:
        if self.exporter:
            self.deliver_alert().wait(self._options.scrape_wait + 1)

    def on_verdict(self, verdict: Verdict) -> None:
        """Records a verdict that has arrived on this rank, and waits until that is done."""
        if self._world.rank:
            self._thread.call(lambda: self._record(verdict))
        self._diagnostics.forget("no verdict")

    def on_repair(self, report: Report, source: int) -> None:
        def record() -> None:
            self.history = replace(self.history, repairs=self.history.repairs + 1)
            if self.exporter:
                self.job_log.repaired(report, source)
                self.exporter.changed()
            text = f"Repaired {describe_devices(report.suspect_devices)} from rank {source}"
            self._add_to_record(Event(EventKind.REPAIR, time.time(), shown_step(report), text))

        self._thread.call(record)

    def on_resume(self, path: str, verdict: SaveVerdict, reason: str) -> None:
        about = self._step(), printable(reason, 1000), path, verdict
        self._share(Event(EventKind.RESUME, time.time(), *about))

    def on_error(self, name: str) -> None:
        """The run ends during an exception. Its text is left out, since it may hold anything."""
        event = Event(EventKind.ERROR, time.time(), self._step(), printable(name))
        self._thread.submit(lambda: self._add_to_record(event))

    def on_missed_divergence(self, report: Report) -> None:
        self._thread.call(lambda: setattr(self, "history", self.history.with_divergence(report)))

    def on_store_lost(self, reason: str) -> None:
        self._warn_of_no_verdict(f"rank {self._world.rank} cannot reach the job's store ({reason})")

    def on_timeout(self, step: int, reason: str) -> None:
        """Records an inconclusive check. It does not wait, since a step may be the caller."""
        self._thread.submit(lambda: self._record_timeout(step, reason))

    def close(self) -> None:
        self._thread.submit(self._close)
        self._thread.stop(_CLOSE_SECONDS)

    def _publish(self, verdict: Verdict) -> Verdict:
        report, in_weights = verdict.report, not announces_device(verdict.report)
        kept = self.keeper.keep(report) if verdict.new_incident and in_weights else None
        if fault_in_force(report):
            report = replace(report, last_good_checkpoint=self.keeper.last_good)
            # With several optimizers, a trainer's count at a save is ahead of that in the step.
            if (safe := report.safe_global_step) is not None:
                report = replace(report, safe_global_step=max(safe, self.keeper.saved_step or 0))
        path = self._write(report) if verdict.new_incident else self._incident_path
        if verdict.new_incident and in_weights:
            self._alert, self._incident_path = None, path
        if report.fault:
            report = replace(report, path=path)
        verdict = replace(verdict, report=report)
        with self._diagnostics.guard(Stage.OUTPUT):
            self.job_log.announce(verdict)
            if kept:
                log.warning("ddpwatch: %s", kept)
        self._record(verdict)
        return replace(verdict, warnings=())

    def _record(self, verdict: Verdict) -> None:
        self.history = self.history.with_verdict(verdict)
        if self.exporter:
            self.exporter.changed()
        self._add_to_record(verdict)

    def _on_checkpoint(self, path: Path, save: SaveRecord | None) -> None:
        event = None
        if save:
            about = save.step, save.reason, str(path), save.verdict
            event = Event(EventKind.CHECKPOINT, time.time(), *about)
        self._share(event)

    def _share(self, event: Event | None) -> None:
        for each in (self, *self.followers):
            each._thread.submit(functools.partial(each._add_to_record, event))

    def _add_to_record(self, news: Verdict | Event | None) -> None:
        if self._writer:
            with self._diagnostics.guard(Stage.OUTPUT, "cannot add to the job's record"):
                state, keeper = self.state(), self.keeper
                good = keeper.last_good if state.in_force else keeper.newest_good
                self._writer.add(self._recorder.entries(news, state, good))

    def _step(self) -> int:
        steps = self._counter.steps
        return self.numbering.global_step(steps, between_steps=True) or steps

    def _record_timeout(self, step: int, reason: str) -> None:
        if step in self._timed_out:  # The training and the exchange thread both keep the time.
            return
        self._timed_out.append(step)
        world, history = self._world, self.history
        shown = self.numbering.shown(step)
        warning = f"rank {world.rank} has no verdict on step {shown}: {reason}"
        silent = ranks_of([0] if world.rank else range(1, world.size))
        report = Report(
            Status.INCONCLUSIVE,
            step,
            last_good_step=history.latest.last_good_step if history.latest else None,
            ranks=ranks_of([world.rank]),
            missing_ranks=silent,
            unresponsive_ranks=silent,
            warnings=(warning,),
            coverage=0.0,
            warning_codes=history.latest.warning_codes if history.latest else (),
            run=history.latest.run if history.latest else self._run,
            every=self._options.every,
            safe_step=history.latest.safe_step if history.latest else None,
            failed_resume=history.failed_resume is not None,
            wrong_computations=history.wrong_computations,
        )
        report = self.numbering.numbered(report)
        self._warn_of_no_verdict(warning)
        self._record(timestamped(Verdict(report, incident_open=history.incident is not None)))

    def _warn_of_no_verdict(self, why: str) -> None:
        self._diagnostics.once("no verdict", f"{why}. Checks are inconclusive; training goes on")

    def _close(self) -> None:
        if self._running:
            self._running = False
            if self.exporter:
                line = closing_line(self.state())
                self._add_to_record(Event(EventKind.END, time.time(), self._step(), line))
                if self.logs_the_job or self.history.wrong_computations:
                    self._diagnostics.once("end", line, logging.INFO)
                self.exporter.close()
            if self._writer:
                self._writer.close()

    def _write(self, report: Report) -> str | None:
        if self._files:
            what = f"cannot write the report into {printable(str(self._files.folder))}"
            with self._diagnostics.guard(Stage.OUTPUT, f"{what}; choose another with report_dir="):
                return self._files.write(report).path
        return None


class ReportFiles:
    """Writes one JSON file for each incident of a monitor, and keeps a bounded number of them."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self._written: list[Path] = []

    def write(self, report: Report) -> Report:
        """Returns the report with its path. Raises OSError."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if len(self._written) >= FIRST_KEPT + LAST_FAULTS_KEPT:
            self._written.pop(FIRST_KEPT).unlink(missing_ok=True)
        if len(list(self.folder.glob("step-*.json"))) >= _MAX_FILES_IN_FOLDER:
            raise OSError(f"it holds {_MAX_FILES_IN_FOLDER} reports; move some away")
        for attempt in itertools.count(1):
            path = self.folder / f"step-{shown_step(report)}{f'.{attempt}' * (attempt > 1)}.json"
            report = replace(report, path=str(path))
            if not os.path.lexists(path) and _create_file(
                path, json.dumps(report.to_dict()) + "\n"
            ):
                self._written.append(path)
                break
        return report


def _create_file(path: Path, text: str) -> bool:
    """Writes the file whole or not at all. Returns False if another process took the name."""
    try:
        with drafted(path, text) as draft:
            try:
                os.link(draft, path)
            except FileExistsError:
                raise
            except OSError:  # Mounted object stores have no links.
                path.touch(exist_ok=False)
                draft.replace(path)
    except FileExistsError:
        return False
    return True


class StepNumbering:
    """Turns steps since attach into the trainer's own, which go on from where a job was resumed.

    The training thread writes it, and any other may read it.
    """

    def __init__(self, start_step: int | None) -> None:
        self._offsets: tuple[tuple[int, int], ...] = (
            () if start_step is None else ((-1, start_step),)
        )
        """Pairs of a count of steps since attach, and the trainer's lead from then on."""

    def note(self, steps: int, trainer_step: int) -> None:
        """Records the trainer's count. It includes skipped steps and other optimizers' steps."""
        if not self._offsets or self._offsets[-1][1] != trainer_step - steps:
            self._offsets = (
                *self._offsets[1 - _REMEMBERED_OFFSETS :],
                (steps, trainer_step - steps),
            )

    def global_step(self, step: int | None, *, between_steps: bool = False) -> int | None:
        if step is None or not (offsets := self._offsets):
            return None
        earlier = (offset for steps, offset in reversed(offsets) if steps < step + between_steps)
        return step + next(earlier, offsets[0][1])

    def shown(self, step: int) -> int:
        """Returns the step's number as messages give it."""
        return self.global_step(step) or step

    def numbered(self, report: Report, *, between_steps: bool = False) -> Report:
        step = self.global_step(report.step, between_steps=between_steps)
        steps = report.last_good_step, report.incident_step, report.first_bad_step, report.safe_step
        good, incident, first_bad, safe = (
            step if each == report.step else self.global_step(each) for each in steps
        )
        return replace(
            report,
            global_step=step,
            last_good_global_step=good,
            incident_global_step=incident,
            first_bad_global_step=first_bad,
            safe_global_step=safe,
        )
