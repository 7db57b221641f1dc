"""Makes one answer of the answers of all ranks."""

import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence

from ddpwatch.core.ranks import group_ranks, spell
from ddpwatch.core.report import Finding, Report, Status
from ddpwatch.core.state_names import is_state
from ddpwatch.core.text import counted, listed
from ddpwatch.verdict import warnings
from ddpwatch.verdict.participants import Participants
from ddpwatch.verdict.report_builder import build_report, total_coverage, with_warnings
from ddpwatch.verdict.results import Result
from ddpwatch.verification.causes import Mismatches, diagnose
from ddpwatch.verification.records import JobAnswer, Mismatch, RankAnswer, RankResult

_MAX_REASONS = 3
_MAX_SPARE = 512


def answer(rank_answers: Sequence[RankAnswer]) -> JobAnswer:
    if unreadable := group_ranks((t.rank, t.unreadable) for t in rank_answers if t.unreadable):
        if len(rank_answers) == 1:
            return JobAnswer(unreadable=rank_answers[0].unreadable)
        reasons = [f"{text} (on {spell(ranks)})" for text, ranks in unreadable.items()]
        rest = [rank for ranks in list(unreadable.values())[_MAX_REASONS:] for rank in ranks]
        reasons[_MAX_REASONS:] = [f"other trouble on {spell(rest)}"] if rest else []
        return JobAnswer(unreadable="; ".join(reasons))
    if all(t.has_manifest for t in rank_answers):
        return JobAnswer()
    waiting = [t.rank for t in rank_answers if t.has_manifest]
    if waiting and any(t.result for t in rank_answers):
        return JobAnswer(unreadable=f"only {spell(waiting)} got a manifest; give all ranks one")
    return JobAnswer(_report(rank_answers))


def _report(rank_answers: Sequence[RankAnswer]) -> Report:
    results = {t.rank: t.result for t in rank_answers if t.result}
    spare = _spare(results)
    if len(results) == len(rank_answers):
        results = {rank: _with_spare(result, spare) for rank, result in results.items()}
    outliers = {rank: result.differing for rank, result in results.items() if result.differing}
    certain = all(t.result and t.result.conclusive for t in rank_answers) and any(
        result.info.compared_tensors for result in results.values()
    )
    status = Status.DIVERGED if outliers else Status.IN_SYNC if certain else Status.INCONCLUSIVE
    found = Result(
        status,
        findings=tuple(_findings(results)),
        suspects=(diagnose(Mismatches(results)),) if outliers else (),
        outliers=outliers,
    )
    infos = {rank: result.info for rank, result in results.items()}
    hosts = {rank: info.host for rank, info in infos.items()}
    failed = (t.rank for t in rank_answers if t.failure)
    participants = Participants(0, infos, hosts)
    report = build_report(status, [found], participants, failed)
    report = with_warnings(report, list(warnings.combined(warnings.of_ranks(participants))))
    labels = list(dict.fromkeys(result.label for result in results.values())) or ["the checkpoint"]
    return dataclasses.replace(
        report,
        time=time.time(),
        checkpoint=labels[0] if len(labels) == 1 else f"its own of {listed(labels, 2)}",
        diverged_tensors=max([report.diverged_tensors, *outliers.values()]),
        warnings=(*_failures(rank_answers), *report.warnings, *_notes(results, spare)),
        coverage=total_coverage(infos.values()).share if infos else 0.0,
        optimizer_compared=any(result.with_optimizer for result in results.values()),
    )


def _spare(results: Mapping[int, RankResult]) -> dict[str, list[str]]:
    """By checkpoint. The stages of a pipeline share one, so a tensor must be spare on all."""
    spare: dict[str, list[str]] = {}
    for result in results.values():
        if result.info.compared_tensors or result.strict:
            own, key = set(result.spare), _key(result)
            spare[key] = [name for name in spare.get(key, result.spare) if name in own]
    return spare


def _key(result: RankResult) -> str:
    """Each rank may have its copy of a manifest at another path."""
    return "" if result.from_manifest else result.label


def _with_spare(result: RankResult, spare: Mapping[str, list[str]]) -> RankResult:
    """Optimizer state that was saved must be restored, even where a weight may be left out."""
    names = [name for name in spare.get(_key(result), ()) if result.strict or is_state(name)]
    names = [name for name in names if name not in result.other_heads]
    mismatches = (*result.mismatches, *map(Mismatch.not_held, names[:_MAX_SPARE]))
    return dataclasses.replace(
        result,
        mismatches=mismatches,
        differing=result.differing + len(names),
        with_optimizer=result.with_optimizer or any(map(is_state, names)),
    )


def _findings(results: Mapping[int, RankResult]) -> Iterator[Finding]:
    by_name: dict[str, dict[int, Mismatch]] = {}
    for rank, result in sorted(results.items()):
        for mismatch in result.mismatches:
            by_name.setdefault(mismatch.name, {})[rank] = mismatch
    return map(_finding, by_name.values())


def _finding(by_rank: Mapping[int, Mismatch]) -> Finding:
    """Its cohorts are the ranks that do not hold the checkpoint's values."""
    cohorts = group_ranks((rank, (m.held, m.words)) for rank, m in by_rank.items())
    first, *_ = mismatches = list(by_rank.values())
    drifts = [m.drift for m in mismatches if m.drift is not None]
    explained = any(m.words for m in mismatches)
    return Finding(
        first.kind,
        first.name,
        tuple(cohorts.values()),
        drift=max(drifts) if len(drifts) == len(mismatches) else None,
        index=first.index if all(m.index == first.index for m in mismatches) else None,
        values=tuple(words or "other values" for _, words in cohorts) if explained else (),
    )


def _failures(rank_answers: Sequence[RankAnswer]) -> Iterator[str]:
    failures = group_ranks((t.rank, t.failure) for t in rank_answers if t.failure)
    for text, ranks in list(failures.items())[:_MAX_REASONS]:
        yield f"{spell(ranks)} could not compare: {text}"


def _notes(results: Mapping[int, RankResult], spare: Mapping[str, list[str]]) -> Iterator[str]:
    if any(result.differing > len(result.mismatches) for result in results.values()):
        yield "each rank told only of its worst tensors, so a finding may lack some ranks"
    names = list(dict.fromkeys(n for each in spare.values() for n in each if not is_state(n)))
    if any(result.strict for result in results.values()):
        names = [n for n in names if any(n in result.other_heads for result in results.values())]
    if names:
        yield (
            f"the model has no place for {counted(len(names), 'tensor')} of the checkpoint: "
            f"{listed(names)}"
        )
