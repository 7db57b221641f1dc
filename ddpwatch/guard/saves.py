"""Checks before a save, and writes the manifest with the verdict after it."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ddpwatch.checkpoints import CheckpointError
from ddpwatch.checkpoints.manifest import delete_manifest, record_at, with_record, write_record
from ddpwatch.checkpoints.saves import (
    Listing,
    SaveRecord,
    list_files,
    local_path,
    manifest_paths,
    written_files,
)
from ddpwatch.core.context import Stage
from ddpwatch.core.log import log
from ddpwatch.core.report import (
    Kind,
    Report,
    SaveVerdict,
    Status,
    fault_in_force,
    headline,
    saw_no_gather,
    shown_step,
)
from ddpwatch.core.text import describe_error, listed, printable
from ddpwatch.guard.non_finite import NonFiniteSearch
from ddpwatch.guard.resumes import verify_resume
from ddpwatch.layout.model_tensors import Subject
from ddpwatch.manifests.assembly import WholeTensor
from ddpwatch.manifests.collective import Wholes, as_manifest, fingerprint_wholes, problems
from ddpwatch.runtime.calls import MonitorCalls
from ddpwatch.transport.roll_call import SaveBarrier
from ddpwatch.verdict.results import Verdict

_UNUSED_BY_PEFT = "*.original_module.*"
"""PEFT keeps a new head's random values beside the copy that it trains, and never saves them."""
_UNCHECKED = "cannot check the weights before saving"
_UNWRITTEN = "cannot write a checkpoint's manifest"
_RESUME_VERDICTS = {Status.IN_SYNC: SaveVerdict.HEALTHY, Status.DIVERGED: SaveVerdict.FAULTY}


class SaveGuard:
    """Every rank must make each call. Rank 0 reads and writes, and only the policy raises."""

    def __init__(
        self,
        monitors: Sequence[MonitorCalls],
        model: nn.Module | None = None,
        optimizers: Sequence[Any] | None = None,
    ) -> None:
        """A trainer passes its `model` and `optimizers`. By default, they are the monitor's."""
        self._monitors, self._model, self._optimizers = monitors, model, optimizers
        self._first = first = monitors[0]
        self._diagnostics, self._keeper = first.context.diagnostics, first.reporter.keeper
        for each in monitors:
            each.reporter.keeper = self._keeper
        first.reporter.followers = [each.reporter for each in monitors[1:]]
        self._keeper.under_trainer = model is not None
        self._is_rank_0 = first.context.world.rank == 0
        self._reports: list[Report] = []
        """Each monitor's, of the last check. There are none if it failed."""
        self._last_verdict = SaveVerdict.HEALTHY
        self._barrier: SaveBarrier | None = None
        self._left_out: set[str] = set()
        """The tensors whose replicas disagreed at the last save, though the check passed."""
        self._non_finite = NonFiniteSearch(first)
        self._beside: set[Path] = set()
        """The checkpoints whose manifests lie beside them, and so outlive them."""

    def check(self) -> bool:
        """Checks the weights that are to be saved, and applies the policy. False if that failed."""
        self._reports = self._enforce(self._check())
        return bool(self._reports)

    @contextlib.contextmanager
    def saving(self, checkpoint: str, *, optimizer: bool, beside: bool = False) -> Iterator[None]:
        """Surrounds a save, after `check`. With `beside`, its manifest is NAME.manifest.json."""
        before = self.begin(checkpoint)
        try:
            yield
        except BaseException:
            self.finish(checkpoint, before, optimizer=optimizer, failed=True)
            raise
        self.finish(checkpoint, before, optimizer=optimizer, beside=beside)

    def begin(self, checkpoint: str) -> Listing:
        """Returns, on rank 0, the files that are already there. No rank writes before this ends."""
        before: Listing = {}
        if self._reports and "://" not in checkpoint:
            with self._diagnostics.guard(Stage.OUTPUT, _UNWRITTEN):
                self._barrier = self._barrier or SaveBarrier(self._first.transport())
                try:
                    before = self._prepare(local_path(checkpoint)) if self._is_rank_0 else {}
                finally:  # A copy may take longer than a collective is allowed to.
                    self._barrier.all_arrive(0)
        return before

    def finish(
        self,
        checkpoint: str,
        before: Listing,
        *,
        optimizer: bool,
        beside: bool = False,
        failed: bool = False,
    ) -> None:
        """Writes the manifest, once the save has ended on every rank and `failed` on none."""
        if "://" in checkpoint:
            return self._say("remote", "checkpoints that are not on a local path get no manifest")
        path, verdicts = local_path(checkpoint), list[Verdict]()
        with self._diagnostics.guard(Stage.OUTPUT, _UNWRITTEN):
            # After a failure the other ranks may be inside the save's own collectives.
            barrier = self._barrier if self._reports else None
            if not (barrier and barrier.all_arrive(0, failed=failed)):
                changed = self._is_rank_0 and list_files(path) != before
                return self.forget(checkpoint) if changed else None
            wholes = self._read(optimizer=optimizer)
            barrier.clean_up()
            verdicts = self._check_again(wholes.tensors)
            if self._is_rank_0:
                self._write(path, wholes, before, beside=beside)
        self._enforce(verdicts)

    def verify_resume(self, checkpoint: str, *, has_manifest: bool = True) -> Report:
        """Compares the job with the checkpoint's manifest, and treats a difference as a fault."""
        report, verdicts = Report(Status.INCONCLUSIVE, 0, checkpoint=checkpoint), []
        with self._diagnostics.guard(Stage.EXCHANGE, "cannot verify the resumed weights"):
            self._follow(path := local_path(checkpoint))
            report = verify_resume(
                self._monitors, *self._subject(), checkpoint, has_manifest=has_manifest
            )
            was_failed = (
                report.status is Status.IN_SYNC and self._first.reporter.history.failed_resume
            )
            if report.fault or was_failed:
                verdicts.append(self._first.announce(report))
            verdict = _RESUME_VERDICTS.get(report.status, SaveVerdict.UNPROVEN)
            shown = checkpoint if "://" in checkpoint else str(path)
            self._first.reporter.on_resume(shown, verdict, "; ".join(report.warnings))
        return next(iter(self._enforce(verdicts)), report)

    def forget(self, checkpoint: str) -> None:
        """Deletes the manifest of a checkpoint that has been overwritten without a new one."""
        if self._is_rank_0:
            with self._diagnostics.guard(Stage.OUTPUT, "cannot delete an old manifest"):
                self._keeper.note(path := local_path(checkpoint), None)
                for manifest in manifest_paths(path):
                    delete_manifest(manifest)

    def delete_orphans(self) -> None:
        """Deletes the manifests of checkpoints that the trainer has deleted."""
        for path in [path for path in self._beside if not os.path.lexists(path)]:
            self._beside.remove(path)
            self.forget(str(path))

    def _prepare(self, path: Path) -> Listing:
        """An old manifest stays, since the save may fail before it has touched the old files."""
        self._keeper.before_save(path)
        with contextlib.suppress(CheckpointError):
            if record := record_at(path):
                write_record(path, replace(record, superseded=True))
        return list_files(path)

    def _check(self) -> list[Verdict]:
        guard, call = self._diagnostics.guard, "the check before a save"
        with guard(Stage.EXCHANGE, _UNCHECKED), self._first.roll_call(call):
            with guard(Stage.FINGERPRINT, "cannot search for NaN and Inf"):
                self._non_finite.run(*self._subject())
            return [each.check(each.stops_for) for each in self._monitors]
        return []

    def _enforce(self, verdicts: Sequence[Verdict]) -> list[Report]:
        pairs = list(zip(self._monitors, verdicts, strict=False))
        for each, _ in pairs:
            each.stepper.call_back()
        return [each.enforce(verdict) for each, verdict in pairs]

    def _check_again(self, wholes: Mapping[str, WholeTensor]) -> list[Verdict]:
        """Replicas that now disagree are rank-local, or a fault has begun since the check."""
        broken = {name for name, whole in wholes.items() if whole.problem}
        known, self._left_out = self._left_out, broken
        if broken <= known or any(map(fault_in_force, self._reports)):
            return []
        verdicts = self._check()
        self._reports = [verdict.report for verdict in verdicts]
        return verdicts

    def _subject(self) -> tuple[Subject, list[Any]]:
        model = self._first.sampler().tracker.model if self._model is None else self._model
        watched = self._first.stepper.optimizers.named().values()
        return model, list(self._optimizers or watched)

    def _read(self, *, optimizer: bool) -> Wholes:
        model, optimizers = self._subject()
        ignore = (*self._first.context.options.ignore, _UNUSED_BY_PEFT)
        if optimizer and optimizers:
            try:
                return fingerprint_wholes(model, optimizers, None, ignore, self._first.group())
            except Exception as error:  # Every rank gets one, as when the state is out of reach.
                why = describe_error(error)
                self._say("no state", f"the manifests leave out the optimizer ({why})")
        return fingerprint_wholes(model, None, None, ignore, self._first.group())

    def _write(self, path: Path, wholes: Wholes, before: Listing, *, beside: bool) -> None:
        verdict, reason = self._judge()
        broken = [whole for whole in wholes.tensors.values() if whole.problem]
        if broken and verdict is SaveVerdict.HEALTHY:
            self._say("left out", f"the manifests leave out {problems(broken)}")
        step = shown_step(self._reports[0]) if self._reports else 0
        files = written_files(path, before)
        record = SaveRecord(verdict, step, time.time(), reason, bool(wholes.positions), files)
        places = manifest_paths(path)
        target = places.beside if beside else places.inside if path.is_dir() else places.hidden
        self._keeper.note(path, None)
        with_record(as_manifest(wholes), record).save(target)
        for other in set(places) - {target}:
            delete_manifest(other)
        if verdict is SaveVerdict.UNPROVEN and self._last_verdict is not verdict:
            text = f"{printable(str(path), 1000)} does not count as a good checkpoint: {reason}"
            log.warning("ddpwatch: %s", "; ".join(filter(None, (text, self._keeper.keep(None)))))
        self._last_verdict = verdict
        self._keeper.note(path, record, saved_here=True)
        self._follow(path)
        for each, report in zip(self._monitors, self._reports, strict=False):
            if verdict is SaveVerdict.HEALTHY:
                add = functools.partial(each.analyzer.note_healthy_save, report.step)
                each.context.diagnostics.verdict_thread.call(add)

    def _judge(self) -> tuple[SaveVerdict, str]:
        """Returns the verdict on the save, and the reason unless that is `healthy`."""
        if fault := next(filter(None, map(fault_in_force, self._reports)), None):
            return SaveVerdict.FAULTY, fault
        if not self._reports:
            return SaveVerdict.UNPROVEN, "the check failed"
        for each, report in zip(self._monitors, self._reports, strict=True):
            periodic = each.reporter.history.last_full if saw_no_gather(report) else None
            for check in filter(None, (report, periodic)):
                if check.status is Status.INCONCLUSIVE:
                    return SaveVerdict.UNPROVEN, headline(check)
            local = each.context.diagnostics.verdict_thread.call(each.analyzer.rank_local).settings
            state = (f.name for f in report.findings if f.kind is Kind.OPTIMIZER_STATE)
            if unequal := [name for name in state if name not in local]:
                return SaveVerdict.UNPROVEN, f"the replicas of {listed(unequal)} differed"
        return SaveVerdict.HEALTHY, ""

    def _follow(self, path: Path) -> None:
        self.delete_orphans()
        if self._is_rank_0 and os.path.exists(path):  # An asynchronous save has yet to make it.
            self._beside.add(path)

    def _say(self, topic: str, text: str) -> None:
        if self._is_rank_0:
            self._diagnostics.once(topic, text, logging.INFO)
