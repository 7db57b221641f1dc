"""Print a stored report in full, by layer and by rank."""

import argparse
import json
import sys
from pathlib import Path

from ddpwatch.core.options import Options
from ddpwatch.core.report import Report
from ddpwatch.core.text import printable
from ddpwatch.outputs.listing import listing

_MAX_BYTES = 256 << 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        default=Options.report_dir,
        help="a report, or a folder for the newest one in it (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    path: Path = arguments.path
    try:
        path = _newest(path) if path.is_dir() else path
        text = listing(_load(path))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        print(printable(f"ddpwatch: cannot read {path}: {reason}", 2000), file=sys.stderr)
        return 2
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _newest(folder: Path) -> Path:
    if not (paths := list(folder.glob("step-*.json"))):
        raise ValueError("it holds no report")
    return max(paths, key=lambda path: path.stat().st_mtime_ns)


def _load(path: Path) -> Report:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES)
    if not data.strip():
        raise ValueError("it is empty")
    try:
        return Report.from_dict(json.loads(data))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise ValueError("it is not JSON, or it is cut short") from None
