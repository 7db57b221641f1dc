"""Fetches the details that each round's verdict needs, a bounded number at a time."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.core.records import Detail
from ddpwatch.core.report import Status
from ddpwatch.exchange.coordinator.matcher import Hearing
from ddpwatch.exchange.coordinator.membership import Roster
from ddpwatch.exchange.messages import Presence, Request
from ddpwatch.verdict.analyzer import DETAILS_PER_CHECK, Bench
from ddpwatch.verdict.results import Outcome, Round

_MAX_OUTSTANDING = DETAILS_PER_CHECK // 2
"""No further round asks while this many details are on their way or held."""
_REMEMBERED_STEPS = 16


@dataclass
class _Trial:
    hearing: Hearing
    round: Round
    asked: float = 0.0
    awaited: set[Request] = field(default_factory=set)
    details: dict[int, Detail] = field(default_factory=dict)


class Trials:
    """Rounds are judged in the order in which they closed, since each builds on the last."""

    def __init__(self, bench: Bench, roster: Roster, journal: Journal) -> None:
        self._bench, self._roster, self._journal = bench, roster, journal
        self._waiting: deque[_Trial] = deque()
        self._begun: deque[_Trial] = deque()
        self._awaited: dict[Request, _Trial] = {}
        self._spent: Counter[int] = Counter()

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._begun)

    def add(self, hearing: Hearing, round: Round) -> None:
        self._waiting.append(_Trial(hearing, round))

    def requests(self, now: float) -> Iterator[Request]:
        outstanding = sum(len(trial.awaited) + len(trial.details) for trial in self._begun)
        while self._waiting and outstanding <= _MAX_OUTSTANDING:
            trial = self._waiting.popleft()
            self._begun.append(trial)
            trial.asked, round = now, trial.round
            trial.awaited = {
                Request(rank, round.steps[rank], round.replicas.key) for rank in self._wanted(round)
            }
            self._awaited.update(dict.fromkeys(trial.awaited, trial))
            outstanding += len(trial.awaited)
            yield from trial.awaited

    def receive(self, request: Request, detail: Detail | None) -> None:
        if trial := self._awaited.pop(request, None):
            trial.awaited.discard(request)
            if detail:
                trial.details[request.rank] = detail

    def outcomes(self, now: float, patience: float) -> Iterator[tuple[Hearing, Outcome]]:
        while self._begun:
            trial, seats = self._begun[0], self._roster.seats
            coming = any(seats[r.rank].presence is not Presence.GONE for r in trial.awaited)
            if coming and now - trial.asked < patience:
                return
            self._begun.popleft()
            for request in trial.awaited:
                del self._awaited[request]
            outcome = Outcome(trial.round, Status.INCONCLUSIVE)
            with self._journal.guard(Stage.VERDICT):
                outcome = self._bench.judge(trial.round, trial.details, self._roster.hosts)
            yield trial.hearing, outcome

    def _wanted(self, round: Round) -> list[int]:
        step, ranks = round.step, []
        with self._journal.guard(Stage.VERDICT):
            ranks = self._bench.wanted(round, DETAILS_PER_CHECK - self._spent[step])
        self._spent[step] += len(ranks)
        if len(self._spent) > _REMEMBERED_STEPS:
            del self._spent[next(iter(self._spent))]
        return ranks
