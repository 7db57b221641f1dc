"""Formats a whole report as text, for `ddpwatch report`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ddpwatch.core.ranks import MAX_RANKS, format_ranks, group_ranks
from ddpwatch.core.report import (
    WEIGHTS,
    Finding,
    Report,
    announces_device,
    describe,
    describe_uncompared,
    format_drift,
    message,
    shown_step,
)
from ddpwatch.core.text import (
    counted,
    format_bytes,
    format_share,
    format_time,
    natural_order,
    printable,
)


def listing(report: Report) -> str:
    since = " since attach" * (shown_step(report) != report.step)
    sections = {
        "By layer": _by_layer(report),
        "By rank": () if announces_device(report) else _by_rank(report),
        "Evidence: inputs of the step that differ too": _evidence(report),
        "Drift": (f"step {d.step}{since}: {format_drift(d.drift)}" for d in report.drift_history),
        "Coverage": _coverage(report),
        "Warnings": (printable(warning, 2000) for warning in report.warnings),
    }
    blocks = (message(report), *(section(title, lines) for title, lines in sections.items()))
    return "\n\n".join(filter(None, blocks))


def section(title: str, lines: Iterable[str]) -> str:
    """Returns nothing if there are no lines."""
    body = [f"  {line}" for line in lines]
    return "\n".join([title, *body]) if body else ""


def _cohorts(finding: Finding) -> str:
    cohorts = [format_ranks(cohort, MAX_RANKS) for cohort in finding.cohorts]
    if len(finding.values) == len(cohorts):
        cohorts = [f"{c}: {printable(v)}" for c, v in zip(cohorts, finding.values, strict=True)]
    return " | ".join(cohorts)


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _by_layer(report: Report) -> Iterator[str]:
    layers: dict[str, list[Sequence[str]]] = {}
    weights = [finding for finding in report.findings if finding.kind in WEIGHTS]
    for finding in sorted(weights, key=lambda finding: natural_order(finding.name)):
        layer, _, leaf = finding.name.rpartition(".")
        row = printable(leaf, 1000), str(finding.kind), describe(finding), _cohorts(finding)
        layers.setdefault(layer, []).append(row)
    lines = aligned([row for rows in layers.values() for row in rows])
    for layer, rows in layers.items():
        yield printable(layer, 1000) or "(top level)"
        yield from (f"  {next(lines)}" for _ in rows)
    if report.omitted_findings:
        yield f"{counted(report.omitted_findings, 'further finding')} did not fit in the report."


def _by_rank(report: Report) -> Iterator[str]:
    hosts = {rank: host.name for host in report.hosts for rank in host.ranks}
    apart: Counter[int] = Counter()
    for finding in report.findings:
        if finding.kind in WEIGHTS and finding.cohorts and report.checkpoint is None:
            largest = max(finding.cohorts, key=len)
            apart.update(r for cohort in finding.cohorts if cohort is not largest for r in cohort)
    counts = {**apart, **{outlier.rank: outlier.tensors for outlier in report.outliers}}
    everyone = report.checkpoint is None and report.diverged_ranks == len(report.ranks)
    other = "the largest cohort" if report.checkpoint is None else "the checkpoint"
    other = "other ranks" if everyone else other
    notes = dict.fromkeys(
        report.ranks, "is in the largest cohort" if report.checkpoint is None else "holds it"
    )
    notes |= {r: f"differs from {other} in {counted(n, 'tensor')}" for r, n in counts.items()}
    notes |= dict.fromkeys(report.unexamined_ranks, "differs, and was not examined")
    notes |= dict.fromkeys(report.missing_ranks, "did not make this check")
    notes |= dict.fromkeys(report.unresponsive_ranks, "did not answer")
    groups = group_ranks((rank, (hosts.get(rank, ""), notes[rank])) for rank in sorted(notes))
    rows = [(format_ranks(ranks), printable(host), note) for (host, note), ranks in groups.items()]
    yield from aligned(rows)


def _evidence(report: Report) -> Iterator[str]:
    others = [finding for finding in report.findings if finding.kind not in WEIGHTS]
    others.sort(key=lambda finding: (finding.kind.value, natural_order(finding.name)))
    return aligned([(str(f.kind), printable(f.name, 1000), _cohorts(f)) for f in others])


def _coverage(report: Report) -> Iterator[str]:
    if report.time:
        yield f"checked at {format_time(report.time)}"
    if report.run is not None:
        yield f"run {printable(report.run)}"
    if report.coverage is not None:
        yield f"{format_share(report.coverage)} of the model's bytes were compared"
    size = format_bytes(report.compared_bytes)
    yield f"compared, per rank: {counted(report.compared_tensors, 'tensor')}, {size}"
    if report.computations_checked:
        yield f"run twice since attach: {counted(report.computations_checked, 'computation')}"
    yield from map(describe_uncompared, report.uncompared)
