"""The verdict on one round, as a pure function of its records and of what came before."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ddpwatch.core.ranks import Ranks, ranks_of
from ddpwatch.core.records import Detail
from ddpwatch.core.report import Finding, Kind, Status
from ddpwatch.core.text import listed
from ddpwatch.verdict import causes, evidence, weights
from ddpwatch.verdict.cohorts import Panel, weights_of
from ddpwatch.verdict.results import Memory, Outcome, Round
from ddpwatch.verdict.weights import Comparison, Difference

_MAX_HOSTS = 4


@dataclass(frozen=True)
class Terms:
    tolerance: float
    excused: frozenset[str]
    hosts: Mapping[int, str]


def weights_differ(round: Round) -> bool:
    return len(set(map(weights_of, round.digests.values()))) > 1


def known_strangers(round: Round, memory: Memory) -> str | None:
    """The warning, if these ranks were already found to hold different models."""
    if memory.strangers and memory.strangers[0] == {d.layout for d in round.digests.values()}:
        return memory.strangers[1]
    return None


def judge(
    round: Round, details: Mapping[int, Detail], memory: Memory, terms: Terms
) -> tuple[Outcome, Memory]:
    undecided = Outcome(round, Status.INCONCLUSIVE, memory.last_good)
    if len(round.digests) < 2:
        return undecided, memory
    if not weights_differ(round):
        return _in_sync(undecided, details, memory)
    if warning := known_strangers(round, memory):
        return replace(undecided, warnings=(warning,)), memory
    if not round.aligned:
        return undecided, memory
    panel = Panel(round, details, weights_of)
    undecided = replace(undecided, unexamined=panel.unexamined)
    if len(panel.groups) < 2:
        return undecided, memory

    comparison = weights.compare(panel, terms.excused)
    differences, undecided = _excuse(comparison, undecided, memory)
    memory = replace(memory, compared=True)
    if comparison.mismatches:
        warning = f"ranks hold different parameters: {comparison.mismatches[0]}"
        if more := len(comparison.mismatches) - 1:
            warning += f", and {more} more"
        warning += ". Build the same model on each, or use group=, replicas= or ignore="
        undecided = replace(undecided, warnings=(*undecided.warnings, warning))
        if not memory.twins:
            return undecided, _meet(round, comparison, differences, warning, memory)
        differences += [d for d in comparison.misshapen if d.weight.key not in memory.odd]

    if alarming := [d for d in differences if _alarms(d.finding, terms.tolerance)]:
        if round.initial:
            lasting = frozenset(d.weight.name for d in alarming if not d.weight.persistent)
            memory = replace(memory, alarmed=memory.alarmed | lasting)
        return _diverged(undecided, alarming, panel, details, memory, terms), memory
    if comparison.mismatches:
        return undecided, memory
    tolerated = tuple(difference.finding for difference in differences)
    return _in_sync(replace(undecided, findings=tolerated), details, memory)


def _alarms(finding: Finding, tolerance: float) -> bool:
    return finding.drift is None or finding.drift >= tolerance


def _meet(
    round: Round,
    comparison: Comparison,
    differences: list[Difference],
    warning: str,
    memory: Memory,
) -> Memory:
    """Ranks with unlike parameters are replicas only if what they have in common is equal."""
    if comparison.equal and not differences:
        return replace(
            memory, twins=True, odd=frozenset(d.weight.key for d in comparison.misshapen)
        )
    layouts = frozenset(digest.layout for digest in round.digests.values())
    return replace(memory, strangers=(layouts, warning))


def _excuse(
    comparison: Comparison, outcome: Outcome, memory: Memory
) -> tuple[list[Difference], Outcome]:
    """Sets aside what is likelier to be rank-local on purpose than to be a fault."""
    kept, experts, caches = [], [], list(comparison.stray_buffers)
    for difference in comparison.differences:
        weight = difference.weight
        if weight.kind is Kind.PARAMETER and weight.inferred and not memory.compared:
            experts.append(weight.name)
        elif not (weight.persistent or outcome.round.initial or weight.name in memory.alarmed):
            caches.append(weight.name)
        else:
            kept.append(difference)
    warnings = []
    if experts:
        warnings.append(
            f"not comparing {listed(experts)}: no wrapper declares replicas of these parameters, "
            "and they differ from the start. If they should be equal, seed the ranks alike; if "
            "not, name them in ignore="
        )
    if caches:
        warnings.append(
            f"no longer comparing {listed(caches)}: these buffers differ between ranks, but are "
            "non-persistent or on some ranks only, as caches are. Name them in ignore= to say so"
        )
    return kept, replace(outcome, warnings=tuple(warnings), excused=frozenset(experts + caches))


def _in_sync(
    outcome: Outcome, details: Mapping[int, Detail], memory: Memory
) -> tuple[Outcome, Memory]:
    round, exact = outcome.round, not outcome.findings
    digest = round.digests[min(round.digests)].weights
    differing: list[Finding] = []
    if len(details) > 1:
        differing += evidence.gather(Panel(round, details, tuple), frozenset()).findings()
    if round.explicit:
        outcome = replace(outcome, findings=(*outcome.findings, *differing))
    elif exact and round.aligned and round.step > 0 and digest != memory.weights:
        # Weights that stood still, as at a learning rate of 0, say nothing about their inputs.
        harmless = {(finding.kind, finding.name) for finding in differing}
        memory = replace(memory, by_design=memory.by_design | harmless)
    if round.complete:
        step = round.step
        lags = {rank: step - steps for rank, steps in round.steps.items() if steps != step}
        memory = replace(memory, last_good=step, exact=exact, lags=lags, compared=True)
    memory = replace(memory, weights=digest, twins=True, strangers=None)
    return replace(outcome, status=Status.IN_SYNC, last_good=memory.last_good), memory


def _diverged(
    outcome: Outcome,
    differences: list[Difference],
    panel: Panel,
    details: Mapping[int, Detail],
    memory: Memory,
    terms: Terms,
) -> Outcome:
    round = outcome.round
    found = evidence.gather(Panel(round, details, tuple), memory.by_design)
    patients = tuple(
        causes.Patient(d.weight, d.finding, found.trails[d.weight.key]) for d in differences
    )
    dissent = Counter(group for difference in differences for group in difference.dissenters)
    outliers = {rank: count for group, count in dissent.items() for rank in panel.groups[group]}
    # Without a majority, any of the ranks may be the one at fault.
    doubted = outliers if 2 * len(outliers) < len(round.digests) else round.digests
    unseen = memory.last_good is None and round.step == 1
    case = causes.Case(
        patients,
        initial=round.initial or (unseen and any(p.trail.entering for p in patients)),
        just_equal=memory.exact and memory.last_good == round.step - (not round.explicit),
        explicit=round.explicit,
        counts=_uneven_counts(round, memory),
        parted=round.parted,
        joined=round.joined,
        hyperparameters=found.hyperparameters,
        closure=found.closure,
        optimized=found.optimized,
        suspect_hosts={rank: terms.hosts[rank] for rank in sorted(doubted)[:_MAX_HOSTS]},
    )
    clues = (finding for patient in patients for finding in patient.trail.findings)
    return replace(
        outcome,
        status=Status.DIVERGED,
        findings=(*(p.finding for p in patients), *found.hyperparameters, *clues),
        suspects=causes.diagnose(case),
        outliers=outliers,
    )


def _uneven_counts(round: Round, memory: Memory) -> tuple[tuple[int, Ranks], ...]:
    if len({steps + memory.lags.get(rank, 0) for rank, steps in round.steps.items()}) == 1:
        return ()
    ranks: dict[int, list[int]] = {}
    for rank, steps in round.steps.items():
        ranks.setdefault(steps, []).append(rank)
    return tuple((steps, ranks_of(ranks[steps])) for steps in sorted(ranks, reverse=True))
