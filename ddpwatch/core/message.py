"""A report as the few lines that are logged and raised."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

from ddpwatch.core.ranks import Ranks, ranks_of, spell
from ddpwatch.core.report import (
    FOUND_LOCAL,
    RESOLUTION,
    WEIGHTS,
    Cause,
    Finding,
    Report,
    Status,
    saw_no_gather,
)
from ddpwatch.core.text import counted, listed, printable, spell_bytes, spell_share
from ddpwatch.core.warnings import WarningCode

_WIDTH = 100
_LABEL = 10
_WORST = 3
_COHORTS = 4
_VERBATIM = ("worst", "report")
_FROM_ATTACH = ". Steps count from attach, so add the starting step if the job was resumed"

Row = tuple[str, str]


def message(report: Report) -> str:
    return "\n".join([f"ddpwatch: {headline(report)}", *_lines(_rows(report))])


def headline(report: Report) -> str:
    compared = f"{counted(report.compared_tensors, 'tensor')}, {spell_bytes(report.compared_bytes)}"
    if report.checkpoint is not None:
        # Reports of earlier releases lack the share.
        share = "" if report.coverage is None else f"{spell_share(report.coverage)} "
        return f"{share}compared ({compared}): {_verified(report, report.checkpoint)}"
    at = f"at step {shown_step(report)}"
    if report.coverage is not None:
        compared += f", {spell_share(report.coverage)} of the model"
    if report.status is Status.IN_SYNC:
        return f"{counted(len(report.ranks), 'rank')} in sync {at} ({compared})"
    if report.status is Status.NOTHING_TO_COMPARE and saw_no_gather(report):
        return f"only the shards were checked {at}, since no gather was seen"
    if report.status is Status.NOTHING_TO_COMPARE:
        return f"nothing to compare {at}: each parameter lacks a replica or is left out"
    if report.status is Status.INCONCLUSIVE:
        return f"the check {at} is inconclusive"
    good, first = _shown_good_step(report), shown_first_bad_step(report)
    notes = [f"in sync at step {good}"] * (good is not None)
    obvious = report.first_bad_step == report.step == (report.last_good_step or 0) + 1
    if first is not None and not obvious:
        notes.insert(0, f"first seen at step {first}")
    return f"replicas DIVERGED {at}" + f" ({'; '.join(notes)})" * bool(notes)


def _verified(report: Report, checkpoint: str) -> str:
    checkpoint = printable(checkpoint, 1000)
    if report.status is Status.IN_SYNC:
        who = "the model" if len(report.ranks) == 1 else "every rank"
        return f"{who} holds {checkpoint}{', BUT' * bool(report.warnings)}"
    if report.status is Status.DIVERGED:
        in_optimizer = report.cause in (Cause.OPTIMIZER_STATE, Cause.HYPERPARAMETERS)
        subject = "optimizer" if in_optimizer else "model"
        return f"the {subject} DIFFERS from {checkpoint}"
    return f"cannot tell whether the model holds {checkpoint}"


def shown_step(report: Report) -> int:
    """By the trainer's count, if that is known."""
    return report.step if report.global_step is None else report.global_step


def shown_first_bad_step(report: Report) -> int | None:
    return report.first_bad_global_step or report.first_bad_step


def shown_safe_step(report: Report) -> int | None:
    return report.safe_step if report.safe_global_step is None else report.safe_global_step


def restart_advice(report: Report) -> str:
    """Only a whole check proves a step good, so the samples' first bad step has no part in it."""
    if (safe := shown_safe_step(report)) is None:
        advice = "no check has proved a step good, so trust no checkpoint that this run has saved"
    else:
        advice = f"restart from a checkpoint of step {safe} or earlier"
        advice += ", but not one saved during an earlier fault" * bool(report.earlier_faults)
    return advice + _FROM_ATTACH * (report.global_step is None)


def _shown_good_step(report: Report) -> int | None:
    known = report.last_good_global_step
    return report.last_good_step if known is None else known


def _shown_incident_step(report: Report) -> int:
    steps = (report.incident_global_step, report.incident_step, shown_step(report))
    return next(step for step in steps if step is not None)


def spell_drift(drift: float) -> str:
    return "< 1e-6" if drift < RESOLUTION else f"{drift:.0e}"


def describe(finding: Finding, *, in_full: bool = False) -> str:
    """How a tensor differs, in a few words."""
    words = [" or ".join(dict.fromkeys(map(printable, finding.values)))] if finding.values else []
    if finding.drift is not None:
        words = [f"drift {spell_drift(finding.drift)}", *words * in_full]
    if finding.index:
        words.append(f"element {list(finding.index)}")
    return ", ".join(words + ["inferred replica"] * finding.inferred) or "differs"


def spell_trend(report: Report) -> str:
    first, last = report.drift_history[0], report.drift_history[-1]
    return (
        f"{report.trend}: {spell_drift(first.drift)} at step {_shown_incident_step(report)}, "
        f"{spell_drift(last.drift)} at step {shown_step(report)}"
    )


def with_hosts(ranks: Ranks, report: Report) -> str:
    members = set(ranks)
    hosts = [host.name for host in report.hosts if members.intersection(host.ranks)]
    return f"{spell(ranks)} ({listed(hosts, 2)})" if hosts else spell(ranks)


def spell_non_finite(report: Report) -> str:
    ranks, text = report.non_finite_ranks, f"NaN or Inf in {listed(report.non_finite)}"
    everywhere = not ranks or len(ranks) == len(report.ranks)
    return text if everywhere else f"{text}, first seen on {with_hosts(ranks, report)}"


def _rows(report: Report) -> Iterator[Row]:
    verified = report.checkpoint is not None  # Then optimizer state counts as much as a weight.
    weights = [finding for finding in report.findings if finding.kind in WEIGHTS or verified]
    if report.status is Status.DIVERGED:
        yield from _causes(report)
        if weights and (report.checkpoint is None or len(report.ranks) > 1):
            yield "ranks", _ranks(report, weights)
        elif report.findings and report.checkpoint is None:
            yield "ranks", _ranks(report, list(report.findings))
        yield from _worst(report, weights)
        yield from _onset(report)
        if report.from_history:
            yield (
                "note",
                "Found as the job ended, in the samples that each step takes of a few tensors. "
                "More tensors may differ.",
            )
        if shown_step(report) != report.step:
            yield "note", f"Counted from attach, this is optimizer step {report.step}."
        if any(finding.inferred for finding in weights):
            yield (
                "note",
                "No wrapper declares the replicas that are marked inferred. If such a tensor is "
                "rank-local on purpose, name it in ignore=.",
            )
    else:
        if weights and report.status is Status.INCONCLUSIVE:
            yield from _worst(report, weights)
        elif weights:
            noise = WarningCode.ROUNDING_NOISE in report.warning_codes
            why = "no more than rounding or the tolerance" if noise else "within the tolerance"
            yield "drift", f"{spell_drift(report.max_drift)}, which is {why}"
        if others := [f.name for f in report.findings if f.kind not in WEIGHTS]:
            yield "note", f"Optimizer state or settings differ between ranks: {listed(others)}."
        for group in report.uncompared:
            if group.reason == FOUND_LOCAL:
                names = listed(group.examples) + ", ..." * (group.tensors > len(group.examples))
                yield "note", f"These differ, but were taken to be rank-local: {names}"
        if report.incident_step is not None:
            yield "note", f"The incident of step {_shown_incident_step(report)} is still open."
        elif report.damaged_shards:
            yield "note", "An earlier fault has changed the shards' updates, which are not undone."
    if report.missing_ranks:
        yield "missing", with_hosts(report.missing_ranks, report)
    if report.non_finite:
        yield "note", f"{spell_non_finite(report)}."
    if report.status is not Status.DIVERGED or report.checkpoint is not None:
        yield from (("note", printable(warning, 1000)) for warning in report.warnings)
    if report.optimizer_compared is False:
        yield "note", "The optimizer was not compared. Pass optimizer=, and a file with its state."
    # Without a monitor there are no earlier checks, and older releases' reports have no safe step.
    known = report.safe_step is not None or report.last_good_step is None
    if report.every and known and (report.status is Status.DIVERGED or report.non_finite):
        yield "next", restart_advice(report)
    if report.path:
        yield "report", printable(report.path, 1000)


def _causes(report: Report) -> Iterator[Row]:
    for position, suspect in enumerate(report.suspects):
        label = "or" if position else "cause"
        yield label, f"{printable(suspect.evidence, 2000)} [{suspect.cause}]"
        yield "fix", printable(suspect.fix, 2000)


def _ranks(report: Report, weights: list[Finding]) -> str:
    if report.checkpoint is not None:
        ranks = spell(outlier.rank for outlier in report.outliers)
        if (more := report.diverged_ranks - len(report.outliers)) > 0:
            ranks += f" and {more} more"
        everyone = report.diverged_ranks == len(report.ranks)
        return f"all {len(report.ranks)}" if everyone else f"{ranks}, of {len(report.ranks)}"
    splits = Counter(finding.cohorts for finding in weights)
    cohorts = sorted(splits.most_common(1)[0][0], key=len, reverse=True)
    members = [rank for cohort in cohorts for rank in cohort]
    if len(cohorts) == 1:  # They have found it by themselves.
        alone = (rank for split in splits if len(split) == 1 for rank in split[0])
        text = with_hosts(ranks_of(alone), report)
    elif len(cohorts) == 2:
        text = f"{with_hosts(cohorts[1], report)} against {with_hosts(cohorts[0], report)}"
    elif len(cohorts) == len(members):
        whole = len(members) == len(report.ranks)
        text = f"{f'all {len(members)}' if whole else spell(members)} differ from each other"
    else:
        text = " | ".join(spell(cohort) for cohort in cohorts[:_COHORTS])
        text = f"{len(cohorts)} groups: {text}{' | ...' * (len(cohorts) > _COHORTS)}"
    if len(splits) > 1 and len(cohorts) > 1:
        text += "; other tensors split the ranks in other ways"
    if report.unexamined_ranks:
        text += f"; {len(report.unexamined_ranks)} more differ too, and were not examined"
    return text


def _worst(report: Report, weights: list[Finding]) -> Iterator[Row]:
    by_name = {finding.name: finding for finding in reversed(weights)}
    names = list(dict.fromkeys(finding.name for finding in weights))[:_WORST]
    width = max(map(len, map(printable, names)), default=0)
    full = report.checkpoint is not None
    lines = [f"{printable(n):{width}}   {describe(by_name[n], in_full=full)}" for n in names]
    if lines and (more := report.diverged_tensors - len(names)) > 0:
        total = max(report.compared_tensors, report.diverged_tensors)
        lines[-1] += f"      and {more} more of {total} tensors"
    if lines:
        yield "worst", "\n".join(lines)


def _onset(report: Report) -> Iterator[Row]:
    """The fault may have begun before its first bad step, in elements that are not sampled."""
    good, step = report.last_good_step, report.first_bad_step or report.incident_step or report.step
    if good is not None and step - good > 1:
        last = shown_first_bad_step(report) or _shown_incident_step(report)
        yield "onset", f"after step {_shown_good_step(report)} and by step {last}"
    if report.trend and report.drift_history:
        yield "drift", spell_trend(report)


def _lines(rows: Iterable[Row]) -> Iterator[str]:
    for label, text in rows:
        lines = text.split("\n")
        if label not in _VERBATIM:
            width = _WIDTH - _LABEL
            lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        for number, line in enumerate(lines):
            yield f"  {'' if number else label}".ljust(_LABEL) + line
