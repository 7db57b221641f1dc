"""Decides from the compute checks which devices compute wrongly. docs/compute.md has the rules."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ddpwatch.core.computations import (
    HASH_BYTES,
    Computation,
    Computed,
    DeviceTest,
    Orders,
    WrongComputation,
    disagreements,
)
from ddpwatch.core.ranks import format_ranks
from ddpwatch.core.report import (
    DEVICE_FIX,
    FaultKind,
    Report,
    describe_devices,
    describe_wrong_computation,
    device_of,
)
from ddpwatch.core.text import listed
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.verdict.results import Participants, Shown, Verdict

_HARDER_CHECKS = 16
"""All ranks look harder for so many checks after a failure, so that the others are a control."""
_CHANCE = 1e-3
"""A device is confirmed once it is this unlikely that all like devices fail as often."""
_FAILURES_TO_DROP = 3
"""A rank counts against an operator from this many on, and not for one stray failure."""
_MAX_DEVICES = 64


class _Failure(NamedTuple):
    """Failed computations of one operator on one rank."""

    computation: Computation
    device: str
    count: int  # type: ignore[assignment]
    majority: int = 0


@dataclass
class _Evidence:
    """How the failures of a rank and its like were divided, in the checks that had any."""

    own: int = 0
    of_all: int = 0
    expected: float = 0.0
    """Its part of `of_all`, if all like ranks failed at the same rate."""
    checks: int = 0
    """The checks in which it has failed."""

    def chance(self) -> float:
        """Returns Chernoff's bound on the chance of so large a part, at equal rates."""
        if self.own <= self.expected:
            return 1.0
        parts = (self.own, self.expected), (self.of_all - self.own, self.of_all - self.expected)
        return math.exp(-sum(seen * math.log(seen / due) for seen, due in parts if seen))


@dataclass
class _Rank:
    """All that the compute checks have shown of one rank."""

    host: str
    test: DeviceTest
    last_step: int = -1
    checked: int = 0
    first_failed: int = 0
    failures: dict[str, _Failure] = field(default_factory=dict)
    """By the operator's name."""


class Devices:
    """Takes each check's results, and remembers every rank's failures until the monitor stops."""

    def __init__(self, shown: Shown) -> None:
        self._shown = shown
        self._ranks: dict[int, _Rank] = {}
        self._evidence: dict[int, _Evidence] = defaultdict(_Evidence)
        self._confirmed: dict[int, None] = {}
        self._unannounced: list[int] = []
        self._dropped: list[str] = []
        self._notes: list[JobWarning] = []
        """About the last check."""
        self._checked = self._failed = self._harder_checks = 0

    def observe(self, participants: Participants) -> None:
        like: dict[int, dict[int, Computed]] = defaultdict(dict)
        for rank, computed in participants.computed.items():
            info = participants.infos[rank]
            if not (test := info.device_test):
                continue
            state = self._ranks.get(rank) or self._ranks.setdefault(rank, _Rank(info.host, test))
            # A rank's groups may end up in two reports.
            if computed.step > state.last_step:
                state.test, state.last_step = test, computed.step
                state.checked += computed.checked
                self._checked += computed.checked
                like[test.likeness][rank] = computed
        if like:
            self._notes, self._harder_checks = [], max(self._harder_checks - 1, 0)
        for likeness, results in like.items():
            if failures := self._failures_in(results, participants):
                self._weigh(likeness, results, failures, alone=len(participants.hosts) == 1)

    def warnings(self) -> Iterator[JobWarning]:
        for wrong in self._findings()[:1]:
            more = len(self._confirmed) - 1
            text = describe_wrong_computation(wrong) + f" (and {more} more ranks fail)" * bool(more)
            yield JobWarning(WarningCode.WRONG_COMPUTATION, f"{text}. {DEVICE_FIX[:-1]}")
        if self._dropped:
            yield JobWarning(
                "dropped operators",
                f"no longer testing the devices with {listed(self._dropped, 8)}. Results did not "
                "repeat on most devices, so either that is not deterministic here, or those "
                "devices are all faulty. To tell which, run `ddpwatch selftest` on this kind of "
                "device elsewhere",
            )
        yield from self._notes

    def add_to(self, verdict: Verdict) -> Verdict:
        """Call last: a device changes neither the verdict on the weights nor the safe step."""
        wrong = self._findings()
        report = replace(
            verdict.report,
            wrong_computations=wrong,
            computations_checked=self._checked,
            computations_failed=self._failed,
            suspect_devices=verdict.report.suspect_devices
            or tuple(map(device_of, () if verdict.report.fault else wrong)),
        )
        orders = Orders(self._harder_checks > 0, tuple(self._dropped))
        return replace(verdict, report=report, compute_orders=orders)

    def take_incident(self, verdict: Verdict) -> Verdict | None:
        """Returns a verdict of its own on the devices that this check has confirmed, if any.

        The check's own may begin a fault in the weights, which must not hide it or be hidden.
        """
        new, self._unannounced = self._unannounced, []
        if not (wrong := tuple(map(self._finding, new[:_MAX_DEVICES]))):
            return None
        check = verdict.report
        report = Report(
            check.status,
            check.step,
            ranks=check.ranks,
            coverage=check.coverage,
            compared_tensors=check.compared_tensors,
            compared_bytes=check.compared_bytes,
            unresponsive_ranks=check.unresponsive_ranks,
            missing_ranks=check.missing_ranks,
            warnings=check.warnings,
            warning_codes=check.warning_codes,
            every=check.every,
            fault=FaultKind.WRONG_COMPUTATION,
            suspect_devices=tuple(map(device_of, wrong)),
            wrong_computations=wrong,
            computations_checked=self._checked,
            computations_failed=self._failed,
        )
        return Verdict(report, True, verdict.incident_open, compute_orders=verdict.compute_orders)

    def _failures_in(
        self, results: Mapping[int, Computed], participants: Participants
    ) -> dict[int, list[_Failure]]:
        """Returns the failures of like ranks in one check, by rank."""
        found: list[tuple[int, _Failure]] = []
        by_seeds: dict[tuple[int, int], dict[int, bytes]] = defaultdict(dict)
        cases = self._ranks[next(iter(results))].test.cases
        for rank, computed in results.items():
            hashes = computed.hashes[: HASH_BYTES * len(cases)]
            by_seeds[computed.step, computed.rounds][rank] = hashes
            for each in participants.infos[rank].mismatches:
                found.append((rank, _Failure(each.computation, each.device, each.count)))
        for split in itertools.chain(*map(disagreements, by_seeds.values())):
            case = cases[split.case]
            for rank in split.alone:
                found.append(
                    (rank, _Failure(case, self._ranks[rank].test.device, 1, split.majority))
                )
            undecided = [rank for rank in split.undecided if rank not in self._confirmed]
            if len(undecided) > 1 and case.name not in self._dropped:
                self._failed += len(undecided) - (not split.majority)  # One of them may be right.
                if not self._notes:
                    self._notes.append(_about_undecided(undecided, outvoted=bool(split.majority)))
        failures = defaultdict(list)
        for rank, failure in found:
            if failure.computation.name not in self._dropped:
                failures[rank].append(failure)
        return failures

    def _weigh(
        self,
        likeness: int,
        results: Mapping[int, Computed],
        failures: Mapping[int, Sequence[_Failure]],
        *,
        alone: bool,
    ) -> None:
        first_time = [rank for rank in failures if not self._ranks[rank].failures]
        for rank, found in failures.items():
            self._record(self._ranks[rank], found)
        open_ranks = {r: each for r, each in results.items() if r not in self._confirmed}
        counts = {r: sum(each.count for each in failures[r]) for r in failures if r in open_ranks}
        if not counts:
            return
        like = [
            state
            for rank, state in self._ranks.items()
            if state.test.likeness == likeness and rank not in self._confirmed
        ]
        # A rank without its like can only be compared with what it did at attach.
        if (len(like) > 1 or (alone and not like[0].last_step)) and self._drop_operators(like):
            return
        self._harder_checks = _HARDER_CHECKS
        self._add_evidence(open_ranks, counts)
        suspects = ((rank, self._evidence[rank]) for rank in sorted(counts))
        bound = _CHANCE / max(len(like), 2)
        if new := [rank for rank, each in suspects if each.checks > 1 and each.chance() < bound]:
            self._confirmed |= dict.fromkeys(new)
            self._unannounced += new
            self._evidence.clear()  # Their failures would hide those of a second device.
            if len(new) == len(counts):  # No suspect is left.
                self._harder_checks = 0
        elif first_time:
            self._notes.append(_about_first_failure([self._finding(r) for r in sorted(first_time)]))

    def _record(self, state: _Rank, failures: Sequence[_Failure]) -> None:
        if not state.failures:
            state.first_failed = self._shown(state.last_step)
        for each in failures:
            self._failed += each.count
            old = state.failures.get(name := each.computation.name, each._replace(count=0))
            # Two runs may be wrong alike by chance, so a failure to repeat says more.
            majority = min(old.majority, each.majority)
            state.failures[name] = old._replace(count=old.count + each.count, majority=majority)

    def _drop_operators(self, like: Sequence[_Rank]) -> bool:
        """Returns whether any was dropped, since most of these ranks fail it."""
        often = (n for s in like for n, f in s.failures.items() if f.count >= _FAILURES_TO_DROP)
        names = [name for name, ranks in Counter(often).items() if 2 * ranks > len(like)]
        if names:
            self._dropped += names
            self._evidence.clear()
            for rank in self._ranks.keys() - self._confirmed.keys():
                for name in names:
                    self._ranks[rank].failures.pop(name, None)
        return bool(names)

    def _add_evidence(self, results: Mapping[int, Computed], counts: Mapping[int, int]) -> None:
        """A rank that has looked harder than the others is expected to have more failures."""
        failures = sum(counts.values())
        checked = sum(each.checked for each in results.values()) or 1
        for rank, computed in results.items():
            share = max(computed.checked / checked, 1 / len(results)) if len(results) > 1 else 0.5
            evidence = self._evidence[rank]
            evidence.own += counts.get(rank, 0)
            evidence.of_all += failures
            evidence.expected += failures * min(share, 0.999)
            evidence.checks += rank in counts

    def _findings(self) -> tuple[WrongComputation, ...]:
        return tuple(map(self._finding, list(self._confirmed)[:_MAX_DEVICES]))

    def _finding(self, rank: int) -> WrongComputation:
        state = self._ranks[rank]
        worst = max(state.failures.values(), key=lambda failure: failure.count)
        return WrongComputation(
            rank,
            state.host,
            worst.device,
            state.test.uuid if worst.device == state.test.device else None,
            worst.computation.operator,
            worst.computation.dtype,
            worst.computation.shape,
            sum(failure.count for failure in state.failures.values()),
            state.checked,
            state.first_failed,
            worst.majority,
        )


def _about_first_failure(found: Sequence[WrongComputation]) -> JobWarning:
    others = f" So did {describe_devices(map(device_of, found[1:]))}." * (len(found) > 1)
    return JobWarning(
        "first failure",
        f"{describe_wrong_computation(found[0])}.{others} This is not confirmed, and all ranks "
        "will test their devices harder at the next checks",
    )


def _about_undecided(ranks: Sequence[int], *, outvoted: bool) -> JobWarning:
    text = f"{format_ranks(ranks)} get different results from the same test computation, and no "
    text += "majority tells which is right"
    if outvoted:
        text = f"{format_ranks(ranks)} get other results from the test computation than most ranks"
        text += ", but agree with each other"
    return JobWarning(
        "undecided devices",
        f"{text}. Either their software differs in a way that ddpwatch cannot see, or a device "
        "computes wrongly. Compare their libraries, and run `ddpwatch selftest` on their hosts",
    )
