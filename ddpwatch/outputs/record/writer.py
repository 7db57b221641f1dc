"""Writes one monitor's record on a thread of its own, so that a slow disk holds up nothing."""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.core.drafts import drafted
from ddpwatch.core.task_thread import TaskThread
from ddpwatch.core.text import printable
from ddpwatch.outputs.record.entries import PATTERN, Entry, Start, compacted, line_of

MAX_RECORDS = 100
_APPENDED_BYTES = 32 << 10
"""After so many, the file is replaced by a compacted one."""
_CLOSE_SECONDS = 1.0


class RecordWriter:
    """Each monitor has its own file, since appends from several hosts can overwrite each other.

    It keeps the compacted record in memory, and so can write it again after any failure.
    """

    def __init__(self, folder: str, start: Start, diagnostics: Diagnostics) -> None:
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(start.time))
        self.path = Path(folder, PATTERN.replace("*", f"{stamp}-{secrets.token_hex(4)}"))
        self._diagnostics, self._thread, self._lock = diagnostics, TaskThread(), threading.Lock()
        self._entries: list[Entry] = [start]
        self._unwritten: list[str] | None = None
        """The lines to append, or None if the whole file is to be written."""
        self._appended = 0
        self._started = self._due = self._failing = self._closed = False

    @property
    def cpu_seconds(self) -> float:
        return self._thread.cpu_seconds

    def add(self, entries: Sequence[Entry]) -> None:
        """Returns without touching the disk. Only the verdict thread calls it."""
        if self._closed or not entries:
            return
        if not self._started:
            self._thread.start("ddpwatch-record")
            self._started = True
        lines = list(map(line_of, entries))
        with self._lock:
            self._entries += entries
            self._appended += sum(map(len, lines))
            if self._appended > _APPENDED_BYTES:
                self._entries, self._appended, self._unwritten = compacted(self._entries), 0, None
            elif self._unwritten is not None:
                self._unwritten += lines
            was_due, self._due = self._due, True
        if not was_due:
            self._thread.submit(self._write)

    def close(self) -> None:
        self._closed = True
        self._thread.stop(_CLOSE_SECONDS)

    def _write(self) -> None:
        with self._lock:
            lines, entries = self._unwritten, list(self._entries)
            self._unwritten, self._due = [], False
        try:
            if lines is None or not self._append("".join(lines)):
                self._replace("".join(map(line_of, entries)))
            self._failing = False
        except Exception as error:
            with self._lock:
                self._unwritten = None
            if not self._failing:  # A folder that stays read-only is one error.
                what = f"cannot write the job's record into {printable(str(self.path.parent))}"
                self._diagnostics.fault(
                    Stage.OUTPUT, error, f"{what}; choose another with report_dir="
                )
            self._failing = True

    def _append(self, text: str) -> bool:
        """Returns False if the file was deleted, or lies on a mount that takes no appends."""
        try:
            with open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "w", encoding="utf-8") as file:
                file.write(text)
        except OSError:
            return False
        return True

    def _replace(self, text: str) -> None:
        folder, is_new = self.path.parent, not self.path.exists()
        folder.mkdir(parents=True, exist_ok=True)
        with drafted(self.path, text) as draft:
            draft.replace(self.path)
        # Another run may be deleting them too, and another user's cannot be deleted.
        with contextlib.suppress(OSError):
            records = list(folder.glob(PATTERN)) if is_new else []
            for old in sorted(records, key=os.path.getmtime)[:-MAX_RECORDS]:
                old.unlink(missing_ok=True)
