"""The capped lists of tensors and ranks, which keep the number of series small at any size."""

import heapq
import math
from collections.abc import Iterable

from ddpwatch.core.report import WEIGHTS, Finding, Report
from ddpwatch.core.text import printable

LIMIT = 10
_FEW = 4

_Samples = list[tuple[tuple[str, ...], float]]


def _distinct(samples: Iterable[tuple[tuple[str, ...], float]]) -> _Samples:
    """Pipeline stages reuse names and long names are cut, but a scrape may hold no duplicate."""
    distinct: dict[tuple[str, ...], float] = {}
    for texts, value in samples:
        labels = tuple(map(printable, texts))
        distinct[labels] = max(value, distinct.get(labels, value))
    return list(distinct.items())


def _drift(finding: Finding) -> float:
    return math.inf if finding.drift is None or math.isnan(finding.drift) else finding.drift


def _element(finding: Finding) -> str:
    return "" if finding.index is None else str(list(finding.index))


def tensors(report: Report) -> _Samples:
    weights = (finding for finding in report.findings if finding.kind in WEIGHTS)
    return _distinct(
        ((str(finding.kind), finding.name, _element(finding)), _drift(finding))
        for finding in heapq.nlargest(LIMIT, weights, key=_drift)
    )


def ranks(report: Report) -> _Samples:
    outliers = heapq.nlargest(LIMIT, report.outliers, key=lambda outlier: outlier.tensors)
    return _distinct(((str(each.rank), each.host), each.tensors) for each in outliers)


def missing(report: Report) -> _Samples:
    return _with_hosts(report.unresponsive_ranks[:LIMIT], report)


def non_finite_ranks(report: Report) -> _Samples:
    ranks = report.non_finite_ranks
    return _with_hosts(ranks[:_FEW] if len(ranks) < len(report.ranks) else (), report)


def _with_hosts(ranks: Iterable[int], report: Report) -> _Samples:
    def host_of(rank: int) -> str:
        return next((host.name for host in report.hosts if rank in host.ranks), "")

    return _distinct(((str(rank), host_of(rank)), 1) for rank in ranks)


def non_finite(report: Report) -> _Samples:
    return _distinct(((name,), 1) for name in report.non_finite[:LIMIT])
