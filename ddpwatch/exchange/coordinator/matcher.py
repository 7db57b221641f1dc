"""Finds the digests of one replica group that belong to the same check."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from ddpwatch.core.ranks import NOBODY, Ranks, ranks_of
from ddpwatch.core.records import Channel, CheckSummary, Digest, GroupInfo
from ddpwatch.exchange.coordinator.alignment import Alignment, ReceivedDigest
from ddpwatch.exchange.coordinator.membership import (
    Attendance,
    Membership,
    RankState,
    ReceivedCheck,
)
from ddpwatch.exchange.timing import Timing
from ddpwatch.verdict.results import GroupCheck, is_same_batch

Label = tuple[int, int]
_AT_ATTACH: Label = (-1, 0)
_NONE_CLOSED: Label = (-2, 0)


@dataclass(frozen=True)
class MatchedCheck:
    """The ranks' checks that were matched. Without a `group_check` they end with no verdict."""

    key: int
    checks: list[ReceivedCheck]
    group_check: GroupCheck | None = None
    unresponsive: Ranks = NOBODY


@dataclass
class _OpenCheck:
    """The digests under one label so far, and the ranks that have yet to send theirs."""

    opened: float
    sent: float
    awaited: set[int]
    by_rank: dict[int, ReceivedDigest] = field(default_factory=dict)


class StepMatcher:
    """Collects one group's digests by label, and decides when to stop waiting for more."""

    def __init__(self, group_info: GroupInfo, membership: Membership, timing: Timing) -> None:
        self.alignment = Alignment(group_info.group.ranks, lockstep=group_info.lockstep)
        self._group = group_info.group
        self._membership, self._timing = membership, timing
        self._attendance = Attendance(membership)
        self._tensors = 0
        self._joined = False
        self._slow: set[int] = set()
        """Ranks that were taken to be blocked, and then made that very check."""
        self._last_closed: ReceivedDigest | None = None
        self._open: dict[Label, _OpenCheck] = {}
        self._closed = _NONE_CLOSED
        self._late: list[ReceivedCheck] = []
        self._weights: dict[int, int] = {}
        self._intervals: set[int] = set()

    @property
    def idle(self) -> bool:
        return not (self._open or self._late)

    def add(self, check: ReceivedCheck, group_info: GroupInfo, digest: Digest) -> None:
        moved = self._weights.get(check.rank, digest[Channel.WEIGHTS]) != digest[Channel.WEIGHTS]
        self._weights[check.rank] = digest[Channel.WEIGHTS]
        self._tensors = max(self._tensors, group_info.tensors)
        self._intervals.add(check.info.every)
        self._joined |= check.info.joined
        received, summary = ReceivedDigest(check, digest, moved), check.summary
        if self.alignment.by_collectives and summary.step > 0:
            label = self._label(summary)
            others = (next(iter(g.by_rank.values())) for k, g in self._open.items() if k != label)
            by_step = not group_info.by_collectives or summary.label is None
            if by_step or self.alignment.disproved_by(received, others):
                self.alignment.by_collectives = False
                self._relabel()
        if self._counts_may_differ:
            self.alignment.match_by_content(received)
        if self._counts_may_differ and not summary.regular:
            self._late.append(check)
        else:
            self._place(received)

    def pop_ready(self, now: float, timeout: float) -> Iterator[MatchedCheck]:
        """The checks that wait for no further rank, in order."""
        while self._open:
            label = min(self._open)
            open_check = self._open[label]
            silent = self._silent(label, now)
            if now - open_check.sent < timeout and next(silent, None) is not None:
                break
            unresponsive = ranks_of(self._silent(label, now))
            del self._open[label]
            self._closed = label
            self._last_closed = next(iter(open_check.by_rank.values()))
            yield self._matched(label, open_check, unresponsive)
        if self._late:
            late, self._late = self._late, []
            yield MatchedCheck(self._group.key, late)

    def awaited(self, now: float, longer_than: float) -> Iterator[int]:
        """The ranks that have kept the oldest check waiting for so long."""
        if self._open and now - self._open[label := min(self._open)].opened > longer_than:
            yield from self._silent(label, now)

    def waits_for_rank_0(self, now: float) -> bool:
        """Whether the oldest check is about to be given up only because rank 0 has paused."""
        if not self._open:
            return False
        oldest, timing = self._open[label := min(self._open)], self._timing
        if now - oldest.sent < timing.for_ranks or now - oldest.opened > timing.for_pauses:
            return False
        return list(itertools.islice(self._silent(label, now), 2)) == [0]

    def postpone(self, now: float) -> None:
        for open_check in self._open.values():
            open_check.sent = now
            for received in open_check.by_rank.values():
                received.check.postpone(now)

    @property
    def _counts_may_differ(self) -> bool:
        """Checks are matched by step, although `Join` lets healthy ranks make unequal steps."""
        return self._joined and not self.alignment.by_collectives

    def _label(self, summary: CheckSummary) -> Label:
        if summary.step == 0:
            return _AT_ATTACH
        return (self.alignment.by_collectives and summary.label) or (summary.count, 0)

    def _place(self, received: ReceivedDigest) -> None:
        check = received.check
        label = self._label(check.summary)
        if label > self._closed and label not in self._open:
            self._open[label] = _OpenCheck(check.arrived, check.sent, set(self._group.ranks))
        open_check = self._open.get(label)
        if open_check is None or check.rank in open_check.by_rank:
            self._late.append(check)
            if label == self._closed and self._was_slow(received):
                self._slow.add(check.rank)
            elif self._counts_may_differ:
                self.alignment.look_for_offsets(check)
        else:
            open_check.by_rank[check.rank] = received
            open_check.awaited.discard(check.rank)

    def _was_slow(self, late: ReceivedDigest) -> bool:
        """Whether it is from the very step of the check that has just gone on without it."""
        if (closed := self._last_closed) is None:
            return False
        first, check = closed.check, late.check
        if check.arrived - first.arrived < self._timing.for_flushed:
            return False
        by_label = self.alignment.by_collectives and check.summary.count == first.summary.count
        return by_label or late.step_mark == closed.step_mark

    def _relabel(self) -> None:
        open_checks, self._open = self._open.values(), {}
        self._closed = min(self._closed, _AT_ATTACH)
        for open_check in open_checks:
            for received in open_check.by_rank.values():
                self._place(received)

    def _silent(self, label: Label, now: float) -> Iterator[int]:
        opened, membership = self._open[label].opened, self._membership
        for rank in self._open[label].awaited:
            state = membership.states[rank]
            away = membership.is_away(state, opened, now) or self._is_behind(rank, label, now)
            if not (away or self._has_passed(state, label)):
                yield rank

    def _is_behind(self, rank: int, label: Label, now: float) -> bool:
        """After `Join`, a live rank may be unable to reach the check until the others go on."""
        open_check, state = self._open[label], self._membership.states[rank]
        heard = state.last_position is not None and state.last_position >= open_check.opened
        if not (self._joined and heard) or label == _AT_ATTACH:
            return False
        by_step = not self.alignment.by_collectives
        if by_step and state.count < label[0] - 1:
            return True
        waiting = next(iter(open_check.by_rank.values())).check.waiting
        patient = rank in self._slow or now - open_check.opened < self._timing.for_flushed
        return (by_step or waiting) and not patient

    def _has_passed(self, state: RankState, label: Label) -> bool:
        if label == _AT_ATTACH:
            return state.count >= 0
        if self.alignment.by_collectives:
            return state.label is not None and state.label >= label
        return state.count >= label[0]

    def _matched(self, label: Label, open_check: _OpenCheck, silent: Ranks) -> MatchedCheck:
        by_rank = open_check.by_rank
        alignment, checks = self.alignment, [received.check for received in by_rank.values()]
        group_check = GroupCheck(
            self._group,
            {rank: received.digest for rank, received in by_rank.items()},
            {check.rank: check.summary.step for check in checks},
            self._tensors,
            aligned=label == _AT_ATTACH or alignment.confirms(by_rank),
            out_of_step=alignment.out_of_step(by_rank),
            joined=any(check.info.joined for check in checks),
            same_batch=is_same_batch([check.summary.batch for check in checks]),
        )
        incidental = alignment.is_incidental(by_rank)
        if not incidental and label != _AT_ATTACH:
            summary = checks[0].summary
            self._attendance.note(
                open_check.awaited, summary.count, summary.label, joined=self._joined
            )
        if self._counts_may_differ and len(by_rank) > 1 and not group_check.aligned:
            alignment.look_for_offsets(checks[0])
        # Ranks that were given different intervals meet only at common multiples.
        if (
            alignment.by_collectives
            and label != _AT_ATTACH
            and len(self._intervals) == 1
            and not silent
        ):
            alignment.learn(by_rank)
            if not alignment.by_collectives:
                self._relabel()
        return MatchedCheck(self._group.key, checks, None if incidental else group_check, silent)
