"""Writes one JSON file for each incident."""

import dataclasses
import itertools
import json
import os
from pathlib import Path

from ddpwatch.core.drafts import drafted
from ddpwatch.core.message import shown_step
from ddpwatch.core.report import Report

_FIRST_KEPT, _LAST_KEPT = 8, 24
_MAX_IN_FOLDER = 1000
"""Another run's files are never deleted, so this is what bounds a job that keeps restarting."""


class ReportFiles:
    """One monitor's files in the report folder, of which it keeps a bounded number."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self._written: list[Path] = []

    def write(self, report: Report) -> Report:
        """Returns the report with its path. Raises OSError."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if len(self._written) >= _FIRST_KEPT + _LAST_KEPT:
            self._written.pop(_FIRST_KEPT).unlink(missing_ok=True)
        if len(list(self.folder.glob("step-*.json"))) >= _MAX_IN_FOLDER:
            raise OSError(f"it holds {_MAX_IN_FOLDER} reports; move some away")
        for attempt in itertools.count(1):
            path = self.folder / f"step-{shown_step(report)}{f'.{attempt}' * (attempt > 1)}.json"
            report = dataclasses.replace(report, path=str(path))
            if not os.path.lexists(path) and _create(path, json.dumps(report.to_dict()) + "\n"):
                self._written.append(path)
                break
        return report


def _create(path: Path, text: str) -> bool:
    """The file appears whole or not at all. False if another process took the name."""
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
