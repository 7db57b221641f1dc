"""The size of a month's record, what it costs to keep, and the time to draw its page.

A real reporter writes each record from made-up verdicts.
"""

import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.outputs.stories import Story, month

JOBS = [(260_000, 1, 8, 300), (26_000, 30, 16_384, 60_000), (260_000, 100, 1024, 1000)]
"""Checks, runs, ranks and differing tensors. A check every 10 s makes 260,000 in a month."""
TIMED_CHECKS = 20_000


def cpu_seconds(folder):
    story, started = Story(folder), time.process_time()
    for _ in range(TIMED_CHECKS):
        story.check()
        if writer := story.reporter._writer:
            writer._thread.catch_up(10)  # Real checks are too far apart to share a write.
    story.end()
    return time.process_time() - started


def main():
    logging.getLogger("ddpwatch").setLevel(logging.CRITICAL)
    print("| Checks | Runs | Ranks | Largest record, KiB | Page, KiB | Command, s |")
    print("|--:|--:|--:|--:|--:|--:|")
    for checks, runs, ranks, tensors in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            month(folder := Path(scratch, "reports"), checks, runs, ranks, tensors)
            page, started = Path(scratch, "page.html"), time.perf_counter()
            command = [sys.executable, "-m", "ddpwatch", "report", folder, "--html", page]
            subprocess.run(command, check=True, capture_output=True)
            seconds = time.perf_counter() - started
            record = max(path.stat().st_size for path in folder.glob("record-*")) >> 10
            sizes = f"{record} | {page.stat().st_size >> 10}"
            print(f"| {checks:,} | {runs} | {ranks:,} | {sizes} | {seconds:.1f} |", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        added = (cpu_seconds(scratch) - cpu_seconds(None)) / TIMED_CHECKS
    print(f"\nThe record adds {added * 1e3:.2f} ms of rank 0's background CPU time to a check.")


if __name__ == "__main__":
    main()
