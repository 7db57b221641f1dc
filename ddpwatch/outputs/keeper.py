"""Keeps the last good checkpoint from the trainer's rotation once a fault has begun."""

import math
import os
import shutil
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ddpwatch.checkpoints.last_good import OF_AN_EARLIER_RUN, candidates_in
from ddpwatch.checkpoints.manifest import delete_manifest, record_at, write_record
from ddpwatch.checkpoints.saves import (
    KEPT_FOLDER,
    SaveRecord,
    kept_folders,
    list_files,
    local_path,
    manifest_paths,
)
from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.core.report import Report, SaveVerdict, shown_first_bad_step, summary
from ddpwatch.core.text import printable

_REMEMBERED = 16
_FAILED = "cannot keep the last good checkpoint"

_Place = Callable[[Path, Path], object]
"""Links or copies a file."""


class _Good(NamedTuple):
    """A checkpoint whose verdict is healthy."""

    path: Path
    record: SaveRecord
    saved_here: bool = False
    """This run saved it. The steps of another run may be counted from another point."""


class Keeper:
    """Knows this run's healthy checkpoints. Only rank 0 uses it, from any thread.

    It links the last into a folder of its own, and deletes nothing but what it has put there.
    """

    def __init__(
        self, diagnostics: Diagnostics, on_change: Callable[[Path, SaveRecord | None], None]
    ) -> None:
        """`on_change` hears of each change, with any verdict that this run has given a save."""
        self.last_good: str | None = None
        """The checkpoint to restart from, as of the last fault."""
        self.saved_step: int | None = None
        """The step of `last_good`, if this run saved it."""
        self.under_trainer = False
        self._diagnostics, self._lock = diagnostics, threading.Lock()
        self._on_change = on_change
        self._good: list[_Good] = []
        """Oldest first."""
        self._keeping: list[_Good] = []
        """Those of the last incident. They may yet be copied, or get more files from a save."""
        self._from_scratch = True
        """The job has neither resumed nor saved."""
        self._saving: Path | None = None
        """A save to this path has begun and not finished."""

    @property
    def newest_good(self) -> str | None:
        """The checkpoint that would be kept if a fault began now. This takes no lock."""
        whole = [each for each in self._good if each.path != self._saving]
        return next((str(each.path) for each in _best(whole)), None)

    def note(self, path: Path, record: SaveRecord | None, *, saved_here: bool = False) -> None:
        """Call after each save to `path`, and after a resume from it has been verified."""
        with self._lock:
            self._from_scratch, self._saving = False, None
            self._good = [each for each in self._good if each.path != path and each.path.exists()]
            del self._good[:-_REMEMBERED]
            if record and record.verdict is SaveVerdict.HEALTHY:
                self._good.append(_Good(path, record, saved_here))
        self._on_change(path, record if saved_here else None)

    def keep(self, report: Report | None) -> str | None:
        """Call as an incident begins. It only links, which is quick. Returns a line to log."""
        with self._lock, self._diagnostics.guard(Stage.OUTPUT, _FAILED):
            resumed: list[_Good] = []
            if report:
                self._revoke(report)
            if report and report.checkpoint is not None:
                self._from_scratch = False
                self._good, resumed = _around_failed_resume(local_path(report.checkpoint))
            best = _best([each for each in self._good if each.path.exists()])
            self.last_good, self._keeping = None, best + resumed
            self.saved_step = next((each.record.step for each in best if each.saved_here), None)
            lines = [self._link(each) for each in self._keeping]
            return lines[0] if lines else None
        return None

    def before_save(self, path: Path) -> None:
        """Makes the copies that are needed, since rotation comes with a save."""
        self._saving = path
        self._on_change(path, None)
        with self._lock, self._diagnostics.guard(Stage.OUTPUT, _FAILED):
            if self._from_scratch:
                _retire_earlier_run(path.parent)
            try:
                for good in (each for each in self._keeping if each.path.exists()):
                    self._keep_files(good, _link_or_copy)
            finally:
                self._keeping = []
            # A save writes into existing files, and so would write into their links too.
            for kept in (folder / path.name for folder in kept_folders(path.parent)):
                for name in list_files(path) if kept.exists() else ():
                    if (kept / name).exists() and (kept / name).samefile(path / name):
                        _copy(path / name, kept / name)

    def _kept_path(self, path: Path) -> Path:
        """A script's own rotation may take every entry of its folder for a checkpoint.

        So the kept one goes beside that folder, unless it is a mount or holds the job's own files.
        """
        if (folder := path.parent).name.endswith(KEPT_FOLDER):
            return path
        within, beside = kept_folders(folder)
        shared = Path.cwd().is_relative_to(real := folder.resolve()) or self.under_trainer
        usable = not (shared or os.path.ismount(real)) and os.access(beside.parent, os.W_OK)
        return (beside if usable else within) / path.name

    def _link(self, good: _Good) -> str:
        kept = self._kept_path(good.path)
        self.last_good, place = self.last_good or str(good.path), printable(str(kept), 1000)
        subject = f"the last good checkpoint, {printable(str(good.path), 1000)},"
        if good.path == kept:
            return f"{subject} is safe from rotation"
        try:
            self._keep_files(good, os.link)
        except FileExistsError:
            raise
        except OSError as error:
            _delete(kept)
            why = error.strerror or error
            return (
                f"{subject} cannot be linked ({why}), so the next save first copies it to {place}"
            )
        return f"{subject} is kept from rotation as {place}. Delete that when you no longer need it"

    def _keep_files(self, good: _Good, place: _Place) -> None:
        """Adds what the kept checkpoint lacks, and then deletes the older ones that were kept."""
        if (kept := self._kept_path(good.path)) == good.path:
            return
        record = replace(good.record, kept=True)
        if (earlier := record_at(kept)) != record:
            if kept.exists() and not (earlier and earlier.kept):
                raise FileExistsError(f"{kept} exists, and ddpwatch did not put it there")
            _delete(kept)
            write_record(good.path, record, to=kept)  # First, since it marks what is ddpwatch's.
        for name in list_files(good.path):
            if not (kept / name).exists():
                (kept / name).parent.mkdir(parents=True, exist_ok=True)
                place(good.path / name, kept / name)
        oldest = min(each.record.time for each in self._keeping)
        for old in candidates_in(kept.parent, depth=1):
            if old.record and old.record.kept and old.time < oldest:
                _delete(old.path)
        if self.last_good == str(good.path):
            self.last_good = str(kept)
        self._good = [_Good(kept, record) if each == good else each for each in self._good]

    def _revoke(self, report: Report) -> None:
        """A check of shards alone can pass, though the history later shows the fault before it."""
        first = shown_first_bad_step(report)
        for each in [e for e in self._good if e.saved_here and first and first <= e.record.step]:
            self._good.remove(each)
            if record_at(each.path) == each.record:
                faulty = replace(each.record, verdict=SaveVerdict.FAULTY, reason=summary(report))
                write_record(each.path, faulty)
                self._on_change(each.path, faulty)


def _best(good: list[_Good]) -> list[_Good]:
    """Returns the newest, if there is any, and prefers those with the optimizer's state."""
    return sorted(good, key=lambda each: each.record.with_optimizer)[-1:]


def _retire_earlier_run(folder: Path) -> None:
    """What was kept beside a folder outlives it, and must not pass for a new run's checkpoint."""
    beside = kept_folders(folder)[1]
    found = candidates_in(folder, depth=1) if beside.exists() else []
    if any(each.path.parent != beside for each in found):
        return  # The folder still has checkpoints, so this is not known to be a new run.
    for each in found:
        if each.record and each.record.kept:
            retired = replace(each.record, verdict=SaveVerdict.UNPROVEN, reason=OF_AN_EARLIER_RUN)
            write_record(each.path, retired)


def _around_failed_resume(failed: Path) -> tuple[list[_Good], list[_Good]]:
    """Lists the checkpoints to fall back on, oldest first, and then this one if it may be sound.

    Reading them would take too long, so it is not known whether the load or the files were wrong.
    """
    home = Path(str(failed.parent).removesuffix(KEPT_FOLDER).removesuffix("."))
    found = [*candidates_in(home, depth=1), *candidates_in(kept_folders(home)[0], depth=1)]
    sound = [
        _Good(each.path, each.record)
        for each in sorted(found, key=lambda each: each.time)
        if each.record and not each.objection
        if not any(file.damage(each.path) for file in each.record.files)
    ]
    time = next((each.time for each in found if each.path == failed), math.inf)
    others = [each for each in sound if each.record.time != time]
    older = [each for each in others if each.record.time < time]
    return older or others, [each for each in sound if each.path == failed]


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        _copy(source, target)


def _copy(source: Path, target: Path) -> None:
    draft = target.with_name(f".{target.name}.tmp")
    try:
        shutil.copy2(source, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _delete(kept: Path) -> None:
    if kept.is_dir():
        shutil.rmtree(kept)
    kept.unlink(missing_ok=True)
    for manifest in manifest_paths(kept):
        delete_manifest(manifest)
