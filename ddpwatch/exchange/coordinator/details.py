"""Fetches the details that a group's result needs, a bounded number at a time."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ddpwatch.core.context import Stage
from ddpwatch.core.detail import Detail
from ddpwatch.core.report import Status
from ddpwatch.exchange.coordinator.matcher import MatchedCheck
from ddpwatch.exchange.coordinator.membership import Membership
from ddpwatch.exchange.messages import Activity, Command, DetailRequest, faults_into
from ddpwatch.verdict.analyzer import DETAILS_PER_CHECK, Analyzer
from ddpwatch.verdict.results import GroupCheck, GroupResult

_MAX_OUTSTANDING = DETAILS_PER_CHECK // 2
"""No further group is asked while this many details are on their way or held."""
_REMEMBERED_STEPS = 16


@dataclass(frozen=True)
class ReceivedDetail:
    """A rank's answer to a request. `detail` is None if the rank no longer has it."""

    request: DetailRequest
    detail: Detail | None


@dataclass
class _Fetch:
    """One group's check, and the details that it waits for."""

    matched: MatchedCheck
    check: GroupCheck
    asked: float = 0.0
    awaited: set[DetailRequest] = field(default_factory=set)
    details: dict[int, Detail] = field(default_factory=dict)


class DetailFetcher:
    """Requests details where digests differ. Results keep their order: each builds on the last."""

    def __init__(self, analyzer: Analyzer, membership: Membership, commands: list[Command]) -> None:
        self._analyzer, self._membership, self._commands = analyzer, membership, commands
        self._waiting: deque[_Fetch] = deque()
        self._begun: deque[_Fetch] = deque()
        self._awaited: dict[DetailRequest, _Fetch] = {}
        self._spent: Counter[int] = Counter()

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._begun)

    def add(self, matched: MatchedCheck, check: GroupCheck) -> None:
        self._waiting.append(_Fetch(matched, check))

    def requests(self, now: float) -> Iterator[DetailRequest]:
        outstanding = sum(len(fetch.awaited) + len(fetch.details) for fetch in self._begun)
        while self._waiting and outstanding <= _MAX_OUTSTANDING:
            fetch = self._waiting.popleft()
            self._begun.append(fetch)
            fetch.asked, check = now, fetch.check
            steps = self._analyzer.history_steps(check)
            fetch.awaited = {
                DetailRequest(rank, check.steps[rank], check.group.key, steps)
                for rank in self._wanted(check)
            }
            self._awaited.update(dict.fromkeys(fetch.awaited, fetch))
            outstanding += len(fetch.awaited)
            yield from fetch.awaited

    def receive(self, answer: ReceivedDetail) -> None:
        if fetch := self._awaited.pop(answer.request, None):
            fetch.awaited.discard(answer.request)
            if answer.detail:
                fetch.details[answer.request.rank] = answer.detail

    def results(self, now: float, timeout: float) -> Iterator[tuple[MatchedCheck, GroupResult]]:
        while self._begun:
            fetch, states, hosts = self._begun[0], self._membership.states, self._membership.hosts
            coming = any(states[r.rank].activity is not Activity.EXITED for r in fetch.awaited)
            if coming and now - fetch.asked < timeout:
                return
            self._begun.popleft()
            for request in fetch.awaited:
                del self._awaited[request]
            result = GroupResult(Status.INCONCLUSIVE, check=fetch.check)
            with faults_into(self._commands, Stage.VERDICT):
                result = self._analyzer.compare_group(fetch.check, fetch.details, hosts)
            yield fetch.matched, result

    def _wanted(self, check: GroupCheck) -> list[int]:
        step, ranks = check.step, []
        with faults_into(self._commands, Stage.VERDICT):
            ranks = self._analyzer.wanted(check, DETAILS_PER_CHECK - self._spent[step])
        self._spent[step] += len(ranks)
        if len(self._spent) > _REMEMBERED_STEPS:
            del self._spent[next(iter(self._spent))]
        return ranks
