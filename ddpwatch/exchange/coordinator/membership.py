"""What the coordinator knows about each rank."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ddpwatch.core.ranks import Ranks, includes, ranks_of
from ddpwatch.core.records import CheckSummary, RankInfo, StepLabel
from ddpwatch.core.warnings import JobWarning
from ddpwatch.exchange.messages import Activity, DigestMessage, PositionMessage, RankInfoMessage
from ddpwatch.exchange.timing import Timing
from ddpwatch.verdict.results import Participants

SKIPPING = (Activity.SKIPPING, Activity.STALLED)


@dataclass(eq=False, slots=True)
class ReceivedCheck:
    """One rank's check, from the arrival of its digests until all its replica groups are done."""

    rank: int
    summary: CheckSummary
    info: RankInfo
    arrived: float
    sent: float
    """The earliest time at which the rank can have sent it, and so begun to count its timeout."""
    after_gap: bool
    waiting: bool
    open_groups: int

    def postpone(self, now: float) -> None:
        """The rank is about to be told to count its timeout afresh, and to go on training."""
        self.sent, self.waiting = now, False


@dataclass(slots=True)
class RankState:
    """The latest that the coordinator has heard from one rank."""

    last_message: float
    present: bool = False
    """It has sent anything at all."""
    info: RankInfo | None = None
    version: int = -1
    activity: Activity = Activity.ACTIVE
    step: int = -1
    """The step of its last digests."""
    count: int = -1
    label: StepLabel | None = None
    """It will send no more checks from at or before this count and this label."""
    last_digest: float = 0.0
    last_position: float | None = None
    """When it last said where it is, unless it has sent digests since."""
    last_change: float = 0.0
    """When it last reported a new activity or a higher count, rather than the same again."""
    interval: float = 0.0
    """The seconds that it is expected to take from one check to the next."""
    lagging: bool = False
    """Reports on other replica groups do not wait for it."""


class Membership:
    """Every rank's state, and whether a check should still wait for it."""

    def __init__(self, timing: Timing, now: float) -> None:
        self.states = [RankState(now) for _ in range(timing.world_size)]
        self.hosts: dict[int, str] = {}
        self.not_stepping: set[int] = set()
        """The ranks that have missed two checks in a row without a step, until their next one."""
        self.detached: set[int] = set()
        """The ranks that have missed two checks because their monitor has stopped."""
        self.skipping: set[int] = set()
        self.stalled: dict[int, JobWarning | None] = {}
        """The ranks that train without a step that is seen, each with the reason if it knows."""
        self._timing = timing

    def state(self, rank: int) -> RankState:
        if not 0 <= rank < len(self.states):
            raise ValueError(f"the job has no rank {rank}")
        return self.states[rank]

    def on_info(self, message: RankInfoMessage, now: float) -> None:
        for group_info in message.info.groups:
            if not includes(group_info.group.ranks, message.rank):
                raise ValueError("a rank is not in its own replica group")
            self.state(group_info.group.ranks[-1])
        state = self._touch(message.rank, now)
        state.info, state.version = message.info, message.version
        self.hosts[message.rank] = message.info.host

    def on_digest(self, message: DigestMessage, now: float, sent: float) -> ReceivedCheck | None:
        """Returns None if the RankInfo that explains these digests was lost."""
        state, summary = self._touch(message.rank, now), message.summary
        if not summary.alarm:
            self._advance(message.rank, summary, now)
        state.activity, info, groups = Activity.ACTIVE, state.info, len(summary.digests)
        if not info or state.version != message.version:
            return None
        if groups != (0 if summary.alarm else len(info.groups)):
            return None
        return ReceivedCheck(
            message.rank, summary, info, now, sent, message.after_gap, message.waiting, groups
        )

    def on_position(self, position: PositionMessage, now: float) -> None:
        state = self._touch(position.rank, now)
        if position.activity is not state.activity or (position.count or 0) > state.count:
            state.last_change = now
        state.activity, state.last_position = position.activity, now
        self.skipping.discard(position.rank)
        if position.activity in SKIPPING:
            self.skipping.add(position.rank)
        if position.activity is Activity.STALLED:
            self.stalled[position.rank] = position.unseen
        if position.count is not None:
            state.count = max(state.count, position.count)
        if position.collectives is not None:
            label = StepLabel(position.collectives, position.since)
            state.label = max(state.label or label, label)

    def is_away(self, state: RankState, since: float, now: float) -> bool:
        """Whether it has said that a check which began at `since` need not wait for it."""
        if state.activity is Activity.FLUSHED:
            return now - max(since, state.last_change) >= self._timing.for_flushed
        if state.activity in SKIPPING:
            return now - since >= self._timing.for_flushed
        return state.activity is Activity.EXITED

    def participants(
        self, step: int, infos: Mapping[int, RankInfo], silent: Ranks, since: float
    ) -> Participants:
        """Returns who took part in a check that began at `since`."""
        return Participants(
            step,
            infos,
            self.hosts,
            silent,
            late=ranks_of(rank for rank in silent if self.states[rank].last_message > since),
            not_stepping=ranks_of(self.not_stepping.difference(infos)),
            detached=ranks_of(self.detached.difference(infos)),
            stalled=dict(self.stalled),
            skipping=ranks_of(self.skipping),
        )

    def is_overdue(self, state: RankState, now: float) -> bool:
        late = now - state.last_message > self._timing.for_ranks + 2 * state.interval
        return late and state.activity is Activity.ACTIVE

    def _advance(self, rank: int, summary: CheckSummary, now: float) -> None:
        state = self.states[rank]
        if summary.step <= state.step:
            raise ValueError("a rank has sent the same step twice")
        if state.info and state.step >= 0:
            per_step = (now - state.last_digest) / (summary.step - state.step)
            state.interval = per_step * state.info.every
        state.last_digest, state.last_position = now, None
        self.not_stepping.discard(rank)
        self.skipping.discard(rank)
        self.stalled.pop(rank, None)
        state.step, state.count, state.label = summary.step, summary.count, summary.label

    def _touch(self, rank: int, now: float) -> RankState:
        state = self.state(rank)
        state.last_message, state.present = now, True
        return state


class Attendance:
    """Finds the ranks of one group that miss check after check because they do not step.

    A rank under `Join` misses checks too, but runs no backward pass of its own.
    """

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._absent: set[int] = set()
        self._count = 0
        """The step of the last check, which the absent ranks missed."""

    def note(
        self, absent: Iterable[int], count: int, label: StepLabel | None, *, joined: bool
    ) -> None:
        """Call for each check on the schedule, with the steps and collectives of those present."""
        missed, self._absent = self._absent, set(absent)
        for rank in missed & self._absent:
            state = self._membership.states[rank]
            if state.last_position is None or state.count >= self._count:
                continue
            takes_part = label is not None and state.label is not None and state.label >= label
            if state.activity in SKIPPING or (takes_part and not joined):
                self._membership.not_stepping.add(rank)
            elif state.activity is Activity.EXITED and not joined:
                self._membership.detached.add(rank)
        self._count = count
