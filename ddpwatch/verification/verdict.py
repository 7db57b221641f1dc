"""Makes one report of the results of all ranks, and names the cause from a table of rules."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from ddpwatch.checkpoints.differences import Difference, DifferenceKind
from ddpwatch.core.ranks import Ranks, format_ranks, group_ranks, ranks_of
from ddpwatch.core.report import (
    MIN_ELEMENTS,
    WEIGHTS,
    Cause,
    Finding,
    Kind,
    Report,
    Status,
    Suspect,
)
from ddpwatch.core.text import counted, is_state, listed, printable
from ddpwatch.verdict import warnings
from ddpwatch.verdict.problems import about_problems
from ddpwatch.verdict.report_builder import build_report, total_coverage, with_warnings
from ddpwatch.verdict.results import Participants, Result
from ddpwatch.verification.records import (
    NOT_IN_CHECKPOINT,
    NOT_IN_MODEL,
    JobAnswer,
    RankAnswer,
    RankResult,
    not_in_model,
)

_MAX_REASONS = 3
_MAX_SPARE = 512
RESTORE_HYPERPARAMETERS = (
    "Build the scheduler first, and then load both its state and the optimizer's. Name a "
    'hyperparameter that was changed on purpose in ignore=, as in ignore=["*lr"].'
)


def answer(rank_answers: Sequence[RankAnswer]) -> JobAnswer:
    """Combines the ranks' answers into the one that all of them receive."""
    if unreadable := group_ranks(
        (each.rank, each.unreadable) for each in rank_answers if each.unreadable
    ):
        if len(rank_answers) == 1:
            return JobAnswer(unreadable=rank_answers[0].unreadable)
        reasons = [f"{text} (on {format_ranks(ranks)})" for text, ranks in unreadable.items()]
        rest = [rank for ranks in list(unreadable.values())[_MAX_REASONS:] for rank in ranks]
        reasons[_MAX_REASONS:] = [f"other trouble on {format_ranks(rest)}"] if rest else []
        return JobAnswer(unreadable="; ".join(reasons))
    if all(each.has_manifest for each in rank_answers):
        return JobAnswer()
    waiting = [each.rank for each in rank_answers if each.has_manifest]
    if waiting and any(each.result for each in rank_answers):
        return JobAnswer(
            unreadable=f"only {format_ranks(waiting)} got a manifest; give all ranks one"
        )
    return JobAnswer(_report(rank_answers))


def _report(rank_answers: Sequence[RankAnswer]) -> Report:
    results = {each.rank: each.result for each in rank_answers if each.result}
    spare = _spare(results)
    if len(results) == len(rank_answers):
        results = {rank: _with_spare(result, spare) for rank, result in results.items()}
    outliers = {rank: result.differing for rank, result in results.items() if result.differing}
    certain = all(each.result and each.result.conclusive for each in rank_answers) and any(
        result.info.compared_tensors for result in results.values()
    )
    fault = next((each.saved_during for each in results.values() if each.saved_during), None)
    suspects = [_saved_during(fault)] if fault else []
    suspects += [_diagnose(_Results(results))] if outliers else []
    status = Status.DIVERGED if suspects else Status.IN_SYNC if certain else Status.INCONCLUSIVE
    found = Result(
        status,
        findings=tuple(_findings(results)),
        suspects=tuple(suspects),
        outliers=outliers,
    )
    infos = {rank: result.info for rank, result in results.items()}
    hosts = {rank: info.host for rank, info in infos.items()}
    failed = (each.rank for each in rank_answers if each.failure)
    participants = Participants(0, infos, hosts)
    report = build_report(status, [found], participants, failed)
    said = (*about_problems(infos), *warnings.about_ranks(participants))
    report = with_warnings(report, warnings.combined(said))
    labels = list(dict.fromkeys(result.label for result in results.values())) or ["the checkpoint"]
    return dataclasses.replace(
        report,
        time=time.time(),
        checkpoint=labels[0] if len(labels) == 1 else f"its own of {listed(labels, 2)}",
        diverged_tensors=max([report.diverged_tensors, *outliers.values()]),
        warnings=(*_failures(rank_answers), *report.warnings, *_notes(results, spare)),
        coverage=total_coverage(infos.values()).share if infos else 0.0,
        optimizer_compared=any(result.with_optimizer for result in results.values()),
        saved_during=fault,
        # What is wrong on every rank comes from the file or the loader.
        suspect_devices=report.suspect_devices if 0 < len(outliers) < len(results) else (),
    )


def _spare(results: Mapping[int, RankResult]) -> dict[str, list[str]]:
    """Lists each checkpoint's tensors that no rank has. The stages of a pipeline share one file."""
    spare: dict[str, list[str]] = {}
    for result in results.values():
        if result.info.compared_tensors or result.strict:
            own, key = set(result.spare), _checkpoint_key(result)
            spare[key] = [name for name in spare.get(key, result.spare) if name in own]
    return spare


def _checkpoint_key(result: RankResult) -> str:
    """Tells checkpoints apart by path. The ranks' copies of a manifest all count as one."""
    return "" if result.from_manifest else result.label


def _with_spare(result: RankResult, spare: Mapping[str, list[str]]) -> RankResult:
    """Adds the spare tensors that fail: saved optimizer state always, and weights if strict."""
    names = [
        name for name in spare.get(_checkpoint_key(result), ()) if result.strict or is_state(name)
    ]
    names = [name for name in names if name not in result.other_heads]
    differences = (*result.differences, *map(not_in_model, names[:_MAX_SPARE]))
    return dataclasses.replace(
        result,
        differences=differences,
        differing=result.differing + len(names),
        with_optimizer=result.with_optimizer or any(map(is_state, names)),
    )


def _findings(results: Mapping[int, RankResult]) -> Iterator[Finding]:
    by_name: dict[str, dict[int, Difference]] = {}
    for rank, result in sorted(results.items()):
        for difference in result.differences:
            by_name.setdefault(difference.name, {})[rank] = difference
    return map(_finding, by_name.values())


def _finding(by_rank: Mapping[int, Difference]) -> Finding:
    """Makes one finding, whose cohorts are the ranks that do not hold the checkpoint's values."""
    cohorts = group_ranks((rank, (d.held, d.words)) for rank, d in by_rank.items())
    first, *_ = differences = list(by_rank.values())
    drifts = [d.change.relative for d in differences if d.change and d.change.relative is not None]
    explained = any(d.words for d in differences)
    return Finding(
        first.kind,
        first.name,
        tuple(cohorts.values()),
        drift=max(drifts) if len(drifts) == len(differences) else None,
        index=_index(first) if len(set(map(_index, differences))) == 1 else None,
        values=tuple(words or "other values" for _, words in cohorts) if explained else (),
    )


def _index(difference: Difference) -> tuple[int, ...] | None:
    return difference.change.index if difference.change else None


def _failures(rank_answers: Sequence[RankAnswer]) -> Iterator[str]:
    failures = group_ranks((each.rank, each.failure) for each in rank_answers if each.failure)
    for text, ranks in list(failures.items())[:_MAX_REASONS]:
        yield f"{format_ranks(ranks)} could not compare: {text}"


def _notes(results: Mapping[int, RankResult], spare: Mapping[str, list[str]]) -> Iterator[str]:
    if any(result.differing > len(result.differences) for result in results.values()):
        yield "each rank told only of its worst tensors, so a finding may lack some ranks"
    names = list(dict.fromkeys(n for each in spare.values() for n in each if not is_state(n)))
    if any(result.strict for result in results.values()):
        names = [n for n in names if any(n in result.other_heads for result in results.values())]
    if names:
        yield (
            f"the model has no place for {counted(len(names), 'tensor')} of the checkpoint: "
            f"{listed(names)}"
        )


@dataclasses.dataclass(frozen=True)
class _Results:
    """The results of all ranks, from which the rules name a cause."""

    results: Mapping[int, RankResult]
    """Each rank's result. At least one has a difference."""

    @property
    def differences(self) -> list[Difference]:
        return [difference for result in self.results.values() for difference in result.differences]

    @property
    def wrong(self) -> Ranks:
        return ranks_of(rank for rank, result in self.results.items() if result.differing)

    @property
    def right(self) -> Ranks:
        return ranks_of(r for r, a in self.results.items() if a.conclusive and not a.differing)

    @property
    def source(self) -> str:
        manifest = any(result.from_manifest for result in self.results.values())
        return "manifest" if manifest else "checkpoint"

    def first(self, how: DifferenceKind) -> Difference | None:
        return next((difference for difference in self.differences if difference.how is how), None)

    def names(self, how: DifferenceKind) -> list[str]:
        return list(dict.fromkeys(d.name for d in self.differences if d.how is how))


def _diagnose(case: _Results) -> Suspect:
    """Returns the cause from the first rule that matches. The most specific ones come first."""
    return next(filter(None, (rule(case) for rule in _RULES)), None) or _nobody(case)


def _saved_during(fault: str) -> Suspect:
    return Suspect(
        Cause.INITIAL_STATE,
        f"Its manifest records this: {fault}.",
        "Load the checkpoint that `ddpwatch last-good` finds. To accept this one as it is, delete "
        "its manifest.",
    )


def _shapes(case: _Results) -> Suspect | None:
    if not (names := case.names(DifferenceKind.SHAPE)):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The model and the {case.source} have different shapes for {listed(names)}.",
        "Build the model with the configuration that the checkpoint was saved from. Name tensors "
        "that were resized on purpose in ignore=.",
    )


def _no_values(case: _Results) -> Suspect | None:
    if not (names := case.names(DifferenceKind.NO_VALUES)):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The model has no memory for {listed(names)}, so nothing was loaded there.",
        "Load into a lazy module before verifying it. On the meta device, call "
        "model.to_empty(device=...) before loading, or load_state_dict(..., assign=True).",
    )


def _pieces(case: _Results) -> Suspect | None:
    if not (first := case.first(DifferenceKind.PIECES)):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The ranks do not hold all of {printable(first.name)} once: {first.words}.",
        "Pass every piece, each as a LocalShard with its offset in the whole tensor, and call "
        "verify on all ranks that hold one.",
    )


def _swapped(case: _Results) -> Suspect | None:
    if not (first := case.first(DifferenceKind.SWAPPED)):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"Tensors were swapped: {printable(first.name)} holds {first.words}.",
        "Check how the loader maps names, and the order of the parts of a fused tensor.",
    )


def _reordered(case: _Results) -> Suspect | None:
    if not (names := case.names(DifferenceKind.REORDERED)):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The right values are probably there, but in another order, in {listed(names)}.",
        "Look for shards that went to the wrong ranks, swapped halves, interleaved heads or a "
        "transpose.",
    )


def _stale(case: _Results) -> Suspect | None:
    if not (names := case.names(DifferenceKind.STALE)):
        return None
    return Suspect(
        Cause.STALE_GATHERED_WEIGHTS,
        f"The shards of {listed(names)} hold the {case.source}'s values, but FSDP has kept a "
        "gathered copy with other values, which the next forward pass will use.",
        "Call model.reshard() before you write to the weights in place. With FSDP1, call "
        "model._handle.reshard(True).",
    )


def _hyperparameters(case: _Results) -> Suspect | None:
    if any(difference.kind is not Kind.HYPERPARAMETER for difference in case.differences):
        return None
    evidence = f"The tensors match, but {case.differences[0].words}."
    return Suspect(Cause.HYPERPARAMETERS, evidence, RESTORE_HYPERPARAMETERS)


def _optimizer_state(case: _Results) -> Suspect | None:
    if any(difference.kind in WEIGHTS for difference in case.differences):
        return None
    if all(difference.how is NOT_IN_CHECKPOINT for difference in case.differences):
        return Suspect(
            Cause.OPTIMIZER_STATE,
            f"The weights match, but optimizer state is missing from the {case.source}.",
            f"Make the {case.source} with the optimizer's state, or verify without optimizer=.",
        )
    return Suspect(
        Cause.OPTIMIZER_STATE,
        "The weights match, but the optimizer's state was not restored, or has changed since.",
        "Load the optimizer's state on every rank, after wrapping the model. A distributed "
        "checkpoint fills only the keys that it is given, so use get_state_dict and "
        "set_state_dict.",
    )


def _missing(case: _Results) -> Suspect | None:
    sides = {case.source: NOT_IN_CHECKPOINT, "model": NOT_IN_MODEL}
    lacks = {side: [n for n in case.names(how) if not is_state(n)] for side, how in sides.items()}
    if not (words := [f"from the {side}: {listed(n)}" for side, n in lacks.items() if n]):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"Tensors are missing {'; and '.join(words)}.",
        "Look for a tensor that the save or the load skipped or renamed. Name tensors that are "
        "left out on purpose in ignore=.",
    )


def _single_element(case: _Results) -> Suspect | None:
    first, *others = case.differences
    change = first.change
    if not change or change.index is None or change.elements < MIN_ELEMENTS:
        return None
    if any((each.name, _index(each)) != (first.name, change.index) for each in others):
        return None
    hosts = listed(list(dict.fromkeys(case.results[rank].info.host for rank in case.wrong)), 2)
    return Suspect(
        Cause.SINGLE_ELEMENT,
        f"Only element {list(change.index)} of {printable(first.name)} differs, on "
        f"{format_ranks(case.wrong)} ({hosts}).",
        "Suspect the storage first: `ddpwatch diff` of the checkpoint and its manifest shows "
        "whether the file is damaged. If it is intact, and no code writes that element, load again "
        "and test the memory of the hosts that are named.",
    )


def _rounded(case: _Results) -> Suspect | None:
    # Tiny tensors can be rounded too, with too few changed elements to show it.
    telling = [d for d in case.differences if d.how is DifferenceKind.ROUNDED or _index(d) is None]
    if not telling or any(d.how is not DifferenceKind.ROUNDED for d in telling):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The difference is one of precision: {telling[0].words}.",
        "Look for a cast between the model and the file, such as half(), to(dtype) or a "
        "loader's dtype argument.",
    )


def _buffers(case: _Results) -> Suspect | None:
    if any(difference.kind is not Kind.BUFFER for difference in case.differences):
        return None
    return Suspect(
        Cause.BUFFER_DRIFT,
        "The parameters match, and only buffers differ.",
        "Load the buffers too, and verify before a forward pass in training mode updates them. "
        "Name buffers that are rank-local on purpose in ignore=.",
    )


def _some_ranks(case: _Results) -> Suspect | None:
    if not case.right:
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The {case.source}'s values are on {format_ranks(case.right)}, but not on "
        f"{format_ranks(case.wrong)}.",
        "Load on every rank, or before wrapping in DDP, which copies rank 0's weights only when it "
        "is built. FSDP does not copy them by default: there, load or seed all ranks alike. "
        "If you have just saved, the replicas differed and the file has only one.",
    )


def _nobody(case: _Results) -> Suspect:
    differing = max(result.differing for result in case.results.values())
    who = "The model does not hold" if len(case.results) == 1 else "No rank holds"
    return Suspect(
        Cause.INITIAL_STATE,
        f"{who} the {case.source}'s values in {counted(differing, 'tensor')}: they were not "
        "loaded or not saved, or something has changed the model since.",
        "After a load or a transfer, look for keys that were skipped, which load_state_dict "
        "reports only with strict=True, and verify before any initialisation or step. After a "
        "save, the file may be at fault: check that it is the one just written, and complete.",
    )


_RULES: tuple[Callable[[_Results], Suspect | None], ...] = (
    _shapes,
    _no_values,
    _pieces,
    _swapped,
    _reordered,
    _missing,
    _single_element,
    _stale,
    _hyperparameters,
    _optimizer_state,
    _rounded,
    _buffers,
    _some_ranks,
)
