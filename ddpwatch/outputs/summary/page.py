"""Draws the page, which has no script and loads nothing."""

import jinja2
from markupsafe import Markup

from ddpwatch.core import release
from ddpwatch.core.text import format_time, printable
from ddpwatch.outputs.summary.answers import overview
from ddpwatch.outputs.summary.charts import Charts
from ddpwatch.outputs.summary.rank_map import rank_map
from ddpwatch.outputs.summary.runs import Job
from ddpwatch.outputs.summary.tables import not_covered, tables

_ROWS = 200


def page(job: Job, now: float) -> str:
    first = overview(job, now)
    report = job.report_of(first.fault) if first.fault else None
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        overview=first,
        charts=Charts(job),
        report=report,
        map=report and rank_map(report),
        tables=tables(job, _ROWS),
        not_covered=not_covered(first.run),
        source=str(job.path.absolute()),
        made=format_time(now),
        version=release.version(),
    )


def _printable(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return printable(str(value), 2000) if is_text else value
