"""Makes one answer of all the ranks' testimonies."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ddpwatch.core.ranks import ranks_of, replicas_of, spell
from ddpwatch.core.report import Finding, Report, Status
from ddpwatch.core.text import counted, listed
from ddpwatch.verdict.report_builder import Attendance, merge
from ddpwatch.verdict.results import Outcome, Round
from ddpwatch.verification.causes import Case, diagnose
from ddpwatch.verification.records import Answer, Audit, Mismatch, Testimony

_MAX_REASONS = 3


def answer(testimonies: Sequence[Testimony]) -> Answer:
    if unreadable := _by_text((t.rank, t.unreadable) for t in testimonies):
        if len(testimonies) == 1:
            return Answer(unreadable=testimonies[0].unreadable)
        reasons = [f"{text} (on {spell(ranks)})" for text, ranks in unreadable.items()]
        rest = [rank for ranks in list(unreadable.values())[_MAX_REASONS:] for rank in ranks]
        reasons[_MAX_REASONS:] = [f"other trouble on {spell(rest)}"] if rest else []
        return Answer(unreadable="; ".join(reasons))
    return Answer(_report(testimonies))


def _report(testimonies: Sequence[Testimony]) -> Report:
    audits = {t.rank: t.audit for t in testimonies if t.audit}
    outliers = {rank: audit.differing for rank, audit in audits.items() if audit.differing}
    certain = all(t.audit and t.audit.conclusive for t in testimonies)
    status = Status.DIVERGED if outliers else Status.IN_SYNC if certain else Status.INCONCLUSIVE
    outcome = Outcome(
        Round(replicas_of(t.rank for t in testimonies), digests={}, steps={}),
        status,
        findings=tuple(_findings(audits)),
        suspects=(diagnose(Case(audits)),) if outliers else (),
        outliers=outliers,
    )
    profiles = {rank: audit.profile for rank, audit in audits.items()}
    hosts = {rank: profile.host for rank, profile in profiles.items()}
    report = merge([outcome], Attendance(0, profiles, hosts))
    labels = list(dict.fromkeys(audit.label for audit in audits.values())) or ["the checkpoint"]
    return dataclasses.replace(
        report,
        status=status,
        checkpoint=labels[0] if len(labels) == 1 else f"its own of {listed(labels, 2)}",
        diverged_tensors=max([report.diverged_tensors, *outliers.values()]),
        warnings=(*_failures(testimonies), *report.warnings, *_remarks(audits)),
    )


def _findings(audits: Mapping[int, Audit]) -> Iterator[Finding]:
    by_name: dict[str, dict[int, Mismatch]] = {}
    for rank, audit in sorted(audits.items()):
        for mismatch in audit.mismatches:
            by_name.setdefault(mismatch.name, {})[rank] = mismatch
    return map(_finding, by_name.values())


def _finding(by_rank: Mapping[int, Mismatch]) -> Finding:
    """Its cohorts are the ranks that do not hold the checkpoint's values."""
    cohorts: dict[tuple[int, str], list[int]] = {}
    for rank, mismatch in by_rank.items():
        cohorts.setdefault((mismatch.held, mismatch.words), []).append(rank)
    first, *_ = mismatches = list(by_rank.values())
    drifts = [m.drift for m in mismatches if m.drift is not None]
    explained = any(m.words for m in mismatches)
    return Finding(
        first.kind,
        first.name,
        tuple(map(ranks_of, cohorts.values())),
        drift=max(drifts) if len(drifts) == len(mismatches) else None,
        index=first.index if all(m.index == first.index for m in mismatches) else None,
        values=tuple(words or "other values" for _, words in cohorts) if explained else (),
    )


def _failures(testimonies: Sequence[Testimony]) -> Iterator[str]:
    failures = _by_text((t.rank, t.failure) for t in testimonies)
    for text, ranks in list(failures.items())[:_MAX_REASONS]:
        yield f"{spell(ranks)} could not compare: {text}"


def _remarks(audits: Mapping[int, Audit]) -> Iterator[str]:
    if any(audit.differing > len(audit.mismatches) for audit in audits.values()):
        yield "each rank told only of its worst tensors, so a finding may lack some ranks"
    # The stages of a pipeline share one checkpoint, so a tensor is spare only if it is on all.
    spare: dict[str, list[str]] = {}
    for audit in audits.values():
        if audit.profile.compared_tensors:
            own = set(audit.spare)
            spare[audit.label] = [n for n in spare.get(audit.label, audit.spare) if n in own]
    if names := list(dict.fromkeys(name for names in spare.values() for name in names)):
        yield (
            f"the model has no place for {counted(len(names), 'tensor')} of the checkpoint: "
            f"{listed(names)}"
        )


def _by_text(pairs: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, text in pairs:
        if text:
            ranks.setdefault(text, []).append(rank)
    return ranks
