"""Writes the summary as text, in the words of the page."""

import textwrap
from collections.abc import Iterable, Iterator

from ddpwatch.core.text import printable
from ddpwatch.outputs.listing import aligned, listing, section
from ddpwatch.outputs.summary.answers import Answer, overview
from ddpwatch.outputs.summary.runs import Job
from ddpwatch.outputs.summary.tables import not_covered, tables

_ROWS = 12
_LABEL, _WIDTH = 15, 98


def text(job: Job, now: float) -> str:
    """The newest incident's report follows the summary, if its file is there."""
    first = overview(job, now)
    about = [line for each in (first.as_of, *first.notices) for line in _wrapped(each, _WIDTH)]
    blocks = [
        section(first.headline, [*about, *_lines(first.answers)]),
        section(first.earlier_title, _lines(first.earlier)),
    ]
    for table in tables(job, _ROWS):
        rows = [[printable(cell, 2000) for cell in row] for row in (table.header, *table.rows)]
        omitted = f" ({table.omitted:,} earlier ones are left out)" * bool(table.omitted)
        blocks.append(section(table.title + omitted, aligned(rows)))
    blocks.append(section("Not covered", (printable(e, 2000) for e in not_covered(first.run))))
    newest = max((f for run in job.runs for f in run.faults), key=lambda f: f.time, default=None)
    if report := newest and job.report_of(newest):
        blocks.append(f"The newest incident\n{listing(report)}")
    return "\n\n".join(filter(None, blocks))


def _lines(answers: Iterable[Answer]) -> Iterator[str]:
    for answer in answers:
        width = _WIDTH - _LABEL
        lead = [printable(answer.lead, 2000)] if answer.is_path else _wrapped(answer.lead, width)
        for number, line in enumerate([*lead, *_wrapped(answer.detail, width)]):
            yield (answer.question * (not number)).ljust(_LABEL) + line


def _wrapped(words: str, width: int) -> list[str]:
    words = printable(words, 2000)
    return textwrap.wrap(words, width, break_long_words=False, break_on_hyphens=False)
