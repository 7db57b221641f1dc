"""Keeps the last good checkpoint from the trainer's rotation once a fault has begun."""

import os
import shutil
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ddpwatch.checkpoints.last_good import candidates_in
from ddpwatch.checkpoints.manifest import Manifest, read_record, with_record
from ddpwatch.checkpoints.saves import (
    KEPT_FOLDER,
    SaveRecord,
    SaveVerdict,
    find_manifest,
    list_files,
    local_path,
    manifest_paths,
)
from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.core.report import Report, shown_first_bad_step, summary
from ddpwatch.core.text import printable

_REMEMBERED = 16
_FAILED = "cannot keep the last good checkpoint"

_Place = Callable[[Path, Path], object]
"""Links or copies a file."""


class _Good(NamedTuple):
    """A checkpoint whose verdict is healthy."""

    path: Path
    record: SaveRecord


class Keeper:
    """Knows this run's healthy checkpoints. Only rank 0 uses it, from any thread.

    It links one checkpoint into KEPT_FOLDER, and deletes nothing but what it has put there.
    """

    def __init__(self, diagnostics: Diagnostics) -> None:
        self.last_good: str | None = None
        """The checkpoint to restart from, as of the last fault."""
        self._diagnostics, self._lock = diagnostics, threading.Lock()
        self._good: list[_Good] = []
        """Oldest first."""
        self._unfinished: _Good | None = None
        """One that is being kept. It may have to be copied, or get more files from its save."""

    def note(self, path: Path, record: SaveRecord | None) -> None:
        """Call after each save to `path`, and after a resume from it has been verified."""
        with self._lock:
            self._good = [each for each in self._good if each.path != path and each.path.exists()]
            del self._good[:-_REMEMBERED]
            if record and record.verdict is SaveVerdict.HEALTHY:
                self._good.append(_Good(path, record))

    def keep(self, report: Report) -> str | None:
        """Call as an incident begins. It only links, which is quick. Returns a line to log."""
        with self._lock, self._diagnostics.guard(Stage.OUTPUT, _FAILED):
            if report.checkpoint is not None:
                self._good = _before_failed_resume(local_path(report.checkpoint))
            self._revoke(report)
            existing = [each for each in self._good if each.path.exists()]
            existing.sort(key=lambda each: each.record.with_optimizer)
            self.last_good = None
            return self._begin(existing[-1]) if existing else None
        return None

    def before_save(self, path: Path) -> None:
        """Makes the copies that are needed, since rotation comes with a save."""
        with self._lock, self._diagnostics.guard(Stage.OUTPUT, _FAILED):
            good, self._unfinished = self._unfinished, None
            if good and good.path.exists():
                self._keep_files(good, _link_or_copy)
            # A save writes into existing files, and so would write into their links too.
            kept = _kept_path(path)
            for name in list_files(path) if kept != path and kept.exists() else ():
                if (kept / name).exists() and (kept / name).samefile(path / name):
                    _copy(path / name, kept / name)

    def _begin(self, good: _Good) -> str:
        self.last_good, kept = str(good.path), _kept_path(good.path)
        subject = f"the last good checkpoint, {printable(str(good.path), 1000)},"
        if good.record.kept:
            return f"{subject} is safe from rotation"
        self._unfinished, place = good, printable(str(kept), 1000)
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
        """Adds what the kept checkpoint lacks, and then deletes the one that was kept before."""
        kept, record = _kept_path(good.path), replace(good.record, kept=True)
        if (earlier := _record_at(kept)) != record:
            if kept.exists() and not (earlier and earlier.kept):
                raise FileExistsError(f"{kept} exists, and ddpwatch did not put it there")
            _delete(kept)
            _write_record(good.path, record, to=kept)  # First, since it marks what is ddpwatch's.
        for name in list_files(good.path):
            if not (kept / name).exists():
                (kept / name).parent.mkdir(parents=True, exist_ok=True)
                place(good.path / name, kept / name)
        for old in candidates_in(kept.parent):
            if old.record and old.record.kept and old.path != kept:
                _delete(old.path)
        self.last_good = str(kept)
        self._good = [_Good(kept, record) if each == good else each for each in self._good]

    def _revoke(self, report: Report) -> None:
        """A check of shards alone can pass, though the history later shows the fault before it."""
        first = shown_first_bad_step(report)
        for each in [each for each in self._good if first and first <= each.record.step]:
            self._good.remove(each)
            if _record_at(each.path) == each.record:
                faulty = replace(each.record, verdict=SaveVerdict.FAULTY, reason=summary(report))
                _write_record(each.path, faulty, to=each.path)


def _before_failed_resume(failed: Path) -> list[_Good]:
    """Lists the older checkpoints beside it whose files look unchanged, oldest first."""
    record, kept = _record_at(failed), _kept_path(failed).parent
    return [
        _Good(each.path, each.record)
        for each in reversed(candidates_in(kept.parent))
        if each.record and not each.objection and each.path.parent in (kept, kept.parent)
        if not (record and record.time <= each.time)
        if not any(file.damage(each.path) for file in each.record.files)
    ]


def _kept_path(path: Path) -> Path:
    return path if path.parent.name == KEPT_FOLDER else path.parent / KEPT_FOLDER / path.name


def _record_at(checkpoint: Path) -> SaveRecord | None:
    return read_record(manifest) if (manifest := find_manifest(checkpoint)) else None


def _write_record(checkpoint: Path, record: SaveRecord, *, to: Path) -> None:
    """Writes the checkpoint's manifest, with another record, as the manifest of `to`."""
    for source, target in zip(manifest_paths(checkpoint), manifest_paths(to), strict=True):
        if os.path.isfile(source):
            return with_record(Manifest.load(source), record).save(target)
    raise FileNotFoundError(f"the manifest of {checkpoint} is gone")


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
    manifest_paths(kept)[1].unlink(missing_ok=True)
