"""Sum up a job from its report folder, as text or as a page, or print one report in full."""

import argparse
import sys
import time
from pathlib import Path

from ddpwatch.cli import fail
from ddpwatch.core.options import Options
from ddpwatch.core.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        default=Options.report_dir,
        help="a job's report folder, or one record or report in it (default: %(default)s)",
    )
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="write the summary as one page that works offline"
    )


def run(arguments: argparse.Namespace) -> int:
    return report(arguments.path.expanduser(), arguments.html and arguments.html.expanduser())


def report(path: Path, html: Path | None) -> int:
    # Every command imports this module as it starts.
    from ddpwatch.outputs.listing import listing
    from ddpwatch.outputs.summary.page import page
    from ddpwatch.outputs.summary.runs import is_record, read_job, read_report, reason_of
    from ddpwatch.outputs.summary.text import text

    try:
        if not (html or path.is_dir() or is_record(path)):
            return _print(listing(read_report(path)))
        job = read_job(path)
    except (OSError, ValueError) as error:
        print(printable(f"ddpwatch: cannot read {path}: {reason_of(error)}", 2000), file=sys.stderr)
        return 2
    if html is None:
        return _print(text(job, time.time()))
    if html.is_file() and html.suffix.lower() not in (".html", ".htm"):
        return fail("report", f"{html} exists, and its name does not end in .html")
    try:
        html.parent.mkdir(parents=True, exist_ok=True)
        html.write_text(page(job, time.time()), encoding="utf-8")
    except OSError as error:
        return fail("report", f"cannot write {html}: {reason_of(error)}")
    print(f"Wrote {printable(str(html), 1000)}", file=sys.stderr)
    return 0


def _print(words: str) -> int:
    encoding = sys.stdout.encoding or "utf-8"
    print(words.encode(encoding, "backslashreplace").decode(encoding))
    return 0
