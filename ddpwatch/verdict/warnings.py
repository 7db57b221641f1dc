"""The warnings of one check: those of the ranks, of the groups, and of the job as a whole."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from ddpwatch.core.ranks import Ranks, format_ranks, group_ranks
from ddpwatch.core.records import IN_ENTERING_WEIGHTS, Coverage
from ddpwatch.core.report import Uncompared
from ddpwatch.core.text import counted, format_share, listed, printable
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.verdict import rounding
from ddpwatch.verdict.results import Noise, Participants

_MAX_WARNINGS = 16


def combined(warnings: Iterable[JobWarning]) -> tuple[JobWarning, ...]:
    """Drops repeats, and as many warnings without a code as a report has no room for."""
    distinct: dict[object, JobWarning] = {}
    for warning in warnings:
        distinct.setdefault(warning.subject if warning.coded else warning, warning)
    coded = sum(warning.coded for warning in distinct.values())
    room = itertools.count(_MAX_WARNINGS - coded, -1)
    return tuple(warning for warning in distinct.values() if warning.coded or next(room) > 0)


def about_ranks(participants: Participants) -> Iterator[JobWarning]:
    infos = participants.infos
    intervals = group_ranks(sorted((rank, info.every) for rank, info in infos.items()))
    if len(intervals) > 1:
        given = "; ".join(
            f"{every} on {format_ranks(intervals[every])}" for every in list(intervals)[:4]
        )
        text = "ranks were given different values of every=, so they are compared only at common "
        yield JobWarning("intervals", f"{text}multiples", f"ranks: {given}")
    ranks = group_ranks((rank, each) for rank, info in infos.items() for each in info.warnings)
    for warning, where in ranks.items():
        yield warning if len(where) == len(infos) else replace(warning, where=format_ranks(where))


def about_absent_ranks(participants: Participants) -> Iterator[JobWarning]:
    reasons = group_ranks(participants.stalled.items())
    for warning, ranks in reasons.items():
        if warning:
            everywhere = len(ranks) == len(participants.hosts)
            yield warning if everywhere else replace(warning, where=format_ranks(ranks))
    if None in reasons:
        stalled = format_ranks(reasons[None])
        yield JobWarning(
            WarningCode.NO_STEPS_SEEN,
            f"backward passes go on, but no watched optimizer steps on {stalled}, so "
            "NOTHING IS CHECKED there. Pass attach() the optimizer that trains the model. If "
            "the weights are updated without its step(), as by an optimizer in backward or by ZeRO "
            "with overlap_with_ddp, call monitor.step() where the replicas should be equal",
        )
    if participants.not_stepping:
        yield JobWarning(
            WarningCode.RANK_NOT_STEPPING,
            f"the optimizer has stopped stepping on {format_ranks(participants.not_stepping)}, "
            "while training goes on. The weights there are NOT COMPARED, and have probably "
            "diverged: monitor.assert_synced() tells. Skip a step on all ranks or on none. If "
            "one rank steps and broadcasts, attach with optimizer=None and call monitor.step() "
            "on every rank",
        )
    elif participants.detached:
        yield JobWarning(
            WarningCode.RANK_NOT_STEPPING,
            f"the monitor has stopped on {format_ranks(participants.detached)}, while the other "
            "ranks train on. The weights there are NOT COMPARED. Detach on all ranks at the same "
            "step",
        )


def about_coverage(
    coverage: Coverage, uncompared: Sequence[Uncompared], *, unread: bool = False
) -> Iterator[JobWarning]:
    """With `unread`, another warning says what ddpwatch cannot read."""
    compared = coverage.compared_parameters + coverage.awaiting_gather
    if 2 * compared < coverage.parameters:
        share = format_share(compared / coverage.parameters)
        largest = max(uncompared, key=lambda group: group.nbytes, default=None)
        why = f" Most of the rest: {printable(largest.reason)}." if largest else ""
        fix = (
            "The warning not_fully_checked says what cannot be read"
            if unread
            else "Declare replicas that ddpwatch has missed with group= or replicas=. A shard "
            "that is never gathered has none: call ddpwatch.check(model) before sharding, and "
            "ddpwatch.verify() after loading"
        )
        yield JobWarning(
            WarningCode.LOW_COVERAGE,
            f"{share} of the parameters' bytes are compared, so a fault in the rest goes unseen."
            f"{why} {fix}",
        )


def about_settings(unequal: Iterable[str]) -> Iterator[JobWarning]:
    if first := next(filter(None, unequal), None):
        yield JobWarning(
            WarningCode.HYPERPARAMETERS_DIFFER,
            f"{first}, although "
            "the weights agree. If each rank updates a part of them and the result is gathered, "
            "those parts are trained differently. Step, restore and reset the scheduler and the "
            "optimizer on every rank",
        )


def about_same_batch(groups: Collection[Ranks]) -> Iterator[JobWarning]:
    if groups:
        first = min(groups)
        more = f" (and those of {counted(len(groups) - 1, 'more group')})" * (len(groups) > 1)
        yield JobWarning(
            WarningCode.SAME_BATCH,
            f"{format_ranks(first)}{more} computed the same gradients before averaging them, so "
            "they seem to read the SAME BATCHES, and then train no faster than one rank would. "
            "Give each data-parallel rank its own part of the data: use a DistributedSampler, "
            "split an IterableDataset by rank, and add the rank to the seed that draws the "
            "batches",
        )


def about_non_finite(
    participants: Participants, shown: Callable[[int], int]
) -> Iterator[JobWarning]:
    if not (sources := participants.first_non_finite()):
        return
    step = shown(max(source.step for source in sources.values()))
    if ranks := participants.non_finite_ranks():
        hosts = listed(list(dict.fromkeys(participants.hosts.get(r, "") for r in ranks)), 2)
        written = sources[ranks[0]].backward == IN_ENTERING_WEIGHTS
        where = "its weights at the start" if written else "the local gradient"
        text = (
            f"NaN or Inf was first seen on {format_ranks(ranks)} ({hosts}), in {where} of step "
            f"{step}. Look at the batch that was read there, and at the host if the batch is sound"
        )
    else:
        text = (
            f"NaN or Inf was first seen at step {step}, in samples that do not show where it "
            "entered. It may have come earlier, and from a single rank. Look at the batches and "
            "the hosts up to that step, and for an overflow"
        )
    yield JobWarning(
        WarningCode.NON_FINITE_SOURCE,
        f"{text}. To keep it out of the weights, skip a step on all ranks if the averaged gradient "
        "is not finite",
    )


def about_noise(noises: Sequence[Noise]) -> Iterator[JobWarning]:
    if noises:
        names = list(dict.fromkeys(name for noise in noises for name in noise.names))
        yield JobWarning(
            WarningCode.ROUNDING_NOISE,
            f"the replicas of {listed(names)} differ, by no more than rounding. That counts as a "
            f"divergence once it grows. {rounding.CURE}",
        )
