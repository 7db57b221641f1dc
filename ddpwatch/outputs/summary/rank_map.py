"""Sorts a report's findings into a grid of ranks by layers, which is small for any job."""

from collections.abc import Sequence
from typing import NamedTuple

from ddpwatch.core.ranks import Ranks, format_ranks, group_ranks, ranks_of
from ddpwatch.core.report import WEIGHTS, Finding, Report, format_drift, shown_step
from ddpwatch.core.text import counted, natural_order
from ddpwatch.verdict.cohorts import majority

_ROWS, _COLUMNS = 32, 8


class Cell(NamedTuple):
    """Some ranks in one layer."""

    sort: str
    """It is "differs", "agrees", or "absent" if they were not compared there."""
    text: str


class RankMap(NamedTuple):
    """The grid, and the sentences that say what it leaves out."""

    columns: list[str]
    rows: list[tuple[str, list[Cell]]]
    notes: list[str]


class _Layer:
    """The findings of one row."""

    def __init__(self, findings: Sequence[Finding], report: Report) -> None:
        splits = {each.cohorts: each for each in findings}
        self.apart = {rank for each in splits.values() for rank in ranks_apart(each, report)}
        self.held = {rank for cohorts in splits for cohort in cohorts for rank in cohort}
        drifts = [each.drift for each in findings if each.drift is not None]
        self.drift = format_drift(max(drifts)) if len(drifts) == len(findings) else ""

    def cell(self, ranks: Ranks) -> Cell:
        if apart := len(self.apart.intersection(ranks)):
            return Cell("differs", self.drift if apart == len(ranks) else f"{apart:,} ranks")
        return Cell("absent" if self.held.isdisjoint(ranks) else "agrees", "")


def ranks_apart(finding: Finding, report: Report) -> list[int]:
    """Lists the ranks that may hold a wrong weight. Without a majority, that is all of them."""
    cohorts, verified = finding.cohorts, report.checkpoint is not None
    if not (verified or finding.kind in WEIGHTS):
        return []
    trusted = None if verified or len(cohorts) < 2 else majority(cohorts)
    return [rank for cohort in cohorts if cohort is not trusted for rank in cohort]


def rank_map(report: Report) -> RankMap | None:
    """Returns None if no weight differs between the ranks."""
    if not (findings := [each for each in report.findings if ranks_apart(each, report)]):
        return None
    layers = {name: _Layer(each, report) for name, each in _rows(findings).items()}
    columns = _columns(report, list(layers.values()))
    rows = [(name, [layer.cell(ranks) for ranks in columns]) for name, layer in layers.items()]
    differing = max(report.diverged_tensors, shown := len({each.name for each in findings}))
    notes = [
        f"When the incident was found, at step {shown_step(report):,}, {differing:,} of "
        f"{counted(max(report.compared_tensors, differing), 'compared tensor')} differed."
    ]
    if differing > shown:
        notes.append(f"The map shows the {shown:,} with the largest drift.")
    if report.unexamined_ranks:
        notes.append(f"{counted(len(report.unexamined_ranks), 'more rank')} differed unexamined.")
    return RankMap([format_ranks(ranks, 2) for ranks in columns], rows, notes)


def _rows(findings: Sequence[Finding]) -> dict[str, list[Finding]]:
    """Groups them by the longest start of their names that gives few enough rows."""
    ordered = sorted(findings, key=lambda each: natural_order(each.name))
    rows: dict[str, list[Finding]] = {}
    for depth in range(max(each.name.count(".") for each in ordered) + 1, 0, -1):
        coarser: dict[str, list[Finding]] = {}
        for each in ordered:
            parts = each.name.split(".")
            coarser.setdefault(".".join(parts[:depth]) + ".*" * (len(parts) > depth), []).append(
                each
            )
        if rows and len(coarser) < _ROWS // 4:
            break  # It would put all blocks into one row.
        if len(rows := coarser) <= _ROWS:
            return rows
    names, size = list(rows), -(-len(rows) // _ROWS)
    chunks = (names[at : at + size] for at in range(0, len(names), size))
    return {
        " to ".join(dict.fromkeys((chunk[0], chunk[-1]))): [e for n in chunk for e in rows[n]]
        for chunk in chunks
    }


def _columns(report: Report, layers: Sequence[_Layer]) -> list[Ranks]:
    """Gives a column to each rank, or else to ranks that look alike, or else to equal ranges."""
    ranks = ranks_of({*report.ranks, *report.missing_ranks}.union(*(e.held for e in layers)))
    if len(ranks) > _COLUMNS:
        patterns = ((r, tuple((r in e.apart) + (r in e.held) for e in layers)) for r in ranks)
        if len(alike := group_ranks(patterns)) <= _COLUMNS:
            return [alike[pattern] for pattern in sorted(alike, key=sum, reverse=True)]
    size = -(-len(ranks) // _COLUMNS)
    return [ranks_of(ranks[at : at + size]) for at in range(0, len(ranks), size)]
