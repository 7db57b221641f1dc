"""What the judge knows about each rank."""

from dataclasses import dataclass

from ddpwatch.core.ranks import includes
from ddpwatch.core.records import Moment, Profile, Summary
from ddpwatch.exchange.messages import Introduction, Position, Post, Presence
from ddpwatch.exchange.timing import Timing


@dataclass(eq=False, slots=True)
class Ticket:
    """One rank's check, from its post to the last verdict on its replica sets."""

    rank: int
    summary: Summary
    profile: Profile
    arrived: float
    after_gap: bool
    waiting: bool
    undecided: int


@dataclass(slots=True)
class Seat:
    heard: float
    present: bool = False
    profile: Profile | None = None
    version: int = -1
    presence: Presence = Presence.ACTIVE
    step: int = -1
    """Of its last post."""
    count: int = -1
    moment: Moment | None = None
    """It will post nothing more at or before this count and this moment."""
    posted: float = 0.0
    interval: float = 0.0
    """The seconds that it is expected to take from one check to the next."""
    lagging: bool = False
    """Reports on other replica sets do not wait for it."""


class Roster:
    def __init__(self, timing: Timing, now: float) -> None:
        self.seats = [Seat(now) for _ in range(timing.world_size)]
        self.hosts: dict[int, str] = {}
        self._timing = timing

    def seat(self, rank: int) -> Seat:
        if not 0 <= rank < len(self.seats):
            raise ValueError(f"the job has no rank {rank}")
        return self.seats[rank]

    def introduce(self, notice: Introduction, now: float) -> None:
        for membership in notice.profile.sets:
            if not includes(membership.ranks, notice.rank):
                raise ValueError("a rank is not in its own replica set")
            self.seat(membership.ranks[-1])
        seat = self._heard(notice.rank, now)
        seat.profile, seat.version = notice.profile, notice.version
        self.hosts[notice.rank] = notice.profile.host

    def admit(self, post: Post, now: float) -> Ticket | None:
        """None if the profile that explains this post was lost."""
        seat, summary = self._heard(post.rank, now), post.summary
        if summary.step <= seat.step:
            raise ValueError("a rank has posted the same step twice")
        profile = seat.profile
        if profile and seat.step >= 0:
            seat.interval = (now - seat.posted) / (summary.step - seat.step) * profile.every
        seat.presence, seat.posted = Presence.ACTIVE, now
        seat.step, seat.count, seat.moment = summary.step, summary.count, summary.moment
        if not profile or seat.version != post.version or len(profile.sets) != len(summary.digests):
            return None
        sets = len(profile.sets)
        return Ticket(post.rank, summary, profile, now, post.after_gap, post.waiting, sets)

    def locate(self, position: Position, now: float) -> None:
        seat = self._heard(position.rank, now)
        seat.presence = position.presence
        if position.count is not None:
            seat.count = max(seat.count, position.count)
        if position.collectives is not None:
            moment = Moment(position.collectives, -1)
            seat.moment = max(seat.moment or moment, moment)

    def is_away(self, seat: Seat, since: float, now: float) -> bool:
        """Whether it has said that a check which began at `since` need not wait for it."""
        if seat.presence is Presence.RESTING:
            return now - max(since, seat.heard) >= self._timing.for_resting
        return seat.presence is Presence.GONE

    def is_overdue(self, seat: Seat, now: float) -> bool:
        late = now - seat.heard > self._timing.for_ranks + 2 * seat.interval
        return late and seat.presence is Presence.ACTIVE

    def _heard(self, rank: int, now: float) -> Seat:
        seat = self.seat(rank)
        seat.heard, seat.present = now, True
        return seat
