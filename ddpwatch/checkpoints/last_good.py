"""Finds the newest checkpoint in a folder that was healthy when it was saved, and is intact."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ddpwatch.checkpoints.errors import CheckpointError, prefix_errors
from ddpwatch.checkpoints.formats import SUFFIXES
from ddpwatch.checkpoints.intact import require_intact
from ddpwatch.checkpoints.manifest import Manifest, read_record
from ddpwatch.checkpoints.progress import ProgressBar
from ddpwatch.checkpoints.saves import (
    MANIFEST_SUFFIX,
    SaveRecord,
    find_manifest,
    kept_folders,
    list_files,
)
from ddpwatch.core.log import log
from ddpwatch.core.report import SaveVerdict
from ddpwatch.core.text import is_state, listed, printable

_DEPTH = 4
"""Lightning's default, `lightning_logs/version_0/checkpoints/NAME.ckpt`, lies this deep."""
OF_AN_EARLIER_RUN = "it was kept from a folder that has since been emptied"
_NO_MANIFEST = "it has no manifest, so its save did not finish or was not watched"


class Candidate(NamedTuple):
    """A checkpoint, and what its manifest says. Its tensors have not been read."""

    path: Path
    time: float
    record: SaveRecord | None = None
    objection: str = ""
    """Why it cannot be good."""


class _Reading(NamedTuple):
    """What an intact checkpoint turned out to hold."""

    resumable: bool
    note: str
    """It names the tensors that could not be verified."""


def last_good_checkpoint(folder: str | os.PathLike[str]) -> Path | None:
    """Returns the newest checkpoint that was healthy and is intact, or None if there is none.

    It logs why it passed over newer ones. It reads the whole checkpoint, and needs no process
    group. Raises CheckpointError if the folder exists and cannot be listed.
    """
    return find_last_good(folder, lambda text: log.warning("ddpwatch: %s", text))


def find_last_good(folder: str | os.PathLike[str], say: Callable[[str], object]) -> Path | None:
    """A job cannot resume from the weights alone, so those count only if there is nothing else."""
    found = candidates_in(folder)
    objections = {each.path: each.objection for each in found}
    good: tuple[Candidate, _Reading] | None = None
    for each in found:
        if each.record is None or each.objection or (good and not _is_larger(each, good[0])):
            continue
        try:
            reading = _read(each.path, each.record)
        except CheckpointError as error:
            objections[each.path] = str(error).removeprefix(f"{each.path}: ")
            continue
        good = (each, reading) if reading.resumable or not good else good
        if reading.resumable:
            break
    for each in found[: found.index(good[0]) if good else None]:
        reason = objections[each.path] or "it does not hold the optimizer's state"
        say(f"passed over {printable(str(each.path), 1000)}: {printable(reason, 1000)}")
    if good and good[1].note:
        say(f"in {printable(str(good[0].path), 1000)}, {good[1].note}")
    return good[0].path if good else None


def _is_larger(one: Candidate, weights: Candidate) -> bool:
    """Whether it has room for optimizer state besides such weights, and so is worth reading."""
    sizes = [sum(size for size, _ in list_files(each.path).values()) for each in (one, weights)]
    return bool(one.record and one.record.with_optimizer) and sizes[0] > 1.2 * sizes[1]


def candidates_in(folder: str | os.PathLike[str], depth: int = _DEPTH) -> list[Candidate]:
    """Lists the checkpoints at or below `folder`, by the time of their save, newest first."""
    if not (label := os.fspath(folder)):
        raise CheckpointError("the folder's path is empty")
    if "://" in label:
        raise CheckpointError(f"{label}: a URL; only local folders can be read")
    with prefix_errors(label):
        root = Path(os.path.expanduser(label))
        found = list(_walk(root, depth, top=True)) if root.exists() else []
        in_use = found or any(root.glob(f".*{MANIFEST_SUFFIX}"))
        for each in _walk(kept_folders(root)[1], 1, top=True):
            found.append(each if in_use else each._replace(objection=OF_AN_EARLIER_RUN))
    return sorted(
        found, key=lambda each: (-each.time, bool(each.record and each.record.kept), each.path)
    )


def _walk(path: Path, depth: int, *, top: bool = False) -> Iterator[Candidate]:
    if manifest := find_manifest(path):
        yield _candidate(path, manifest)
    elif path.is_file():
        if path.suffix in (*SUFFIXES, ".distcp") and path.name != "training_args.bin":
            yield Candidate(path, path.stat().st_mtime, objection=_NO_MANIFEST)
    elif depth and path.is_dir() and (top or os.access(path, os.R_OK)):
        # A link such as `latest` is skipped, unless it is the only way to its checkpoint.
        inner = (p for p in path.iterdir() if not (p.is_symlink() and _is_within(p, path)))
        found = [each for p in inner if p.name[0] != "." for each in _walk(p, depth - 1)]
        if not top and all(e.objection == _NO_MANIFEST for e in found) and _has_files(path, found):
            yield Candidate(path, max(each.time for each in found), objection=_NO_MANIFEST)
        else:
            yield from found


def _is_within(link: Path, folder: Path) -> bool:
    return Path(os.path.realpath(link)).is_relative_to(folder.resolve())


def _has_files(folder: Path, found: list[Candidate]) -> bool:
    return any(each.path.parent == folder and each.path.is_file() for each in found)


def _candidate(path: Path, manifest: Path) -> Candidate:
    try:
        record = read_record(manifest)
    except CheckpointError as error:
        return Candidate(path, manifest.stat().st_mtime, objection=str(error))
    if record is None:
        return Candidate(path, manifest.stat().st_mtime, objection="its manifest has no verdict")
    objection = {
        SaveVerdict.HEALTHY: "",
        SaveVerdict.FAULTY: f"it was saved during a fault: {record.reason}",
        SaveVerdict.UNPROVEN: f"it was not proved healthy at its save: {record.reason}",
    }[record.verdict]
    retired = record.reason == OF_AN_EARLIER_RUN
    return Candidate(path, record.time, record, OF_AN_EARLIER_RUN if retired else objection)


def _read(path: Path, record: SaveRecord) -> _Reading:
    """Raises CheckpointError unless it is intact."""
    manifest = Manifest.load(find_manifest(path) or path)
    with closing(ProgressBar(sys.stderr, f"reading {printable(path.name, 40)}")) as bar:
        absent = require_intact(path, manifest, record, bar)
    notes = [
        f"{how} {listed(names)}"
        for names, how in ((absent, "no file holds"), (manifest.ignored, "the manifest leaves out"))
        if names
    ]
    state = set(filter(is_state, manifest))
    resumable = record.with_optimizer and not (state and state.issubset(absent))
    return _Reading(resumable, "; ".join(notes))
