"""Rank 0's part: turns the posts of all ranks into verdicts. No call here waits for a rank."""

import contextlib
import itertools
from collections.abc import Callable, Iterable

from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.ranks import Ranks, ranks_of
from ddpwatch.core.report import Status
from ddpwatch.exchange.coordinator.aggregator import StepAggregator, StepResults
from ddpwatch.exchange.coordinator.details import DetailFetcher
from ddpwatch.exchange.coordinator.matcher import StepMatcher
from ddpwatch.exchange.coordinator.membership import Membership, ReceivedCheck
from ddpwatch.exchange.coordinator_endpoint import CoordinatorEndpoint
from ddpwatch.exchange.messages import (
    Activity,
    CoordinatorMessage,
    DetailMessage,
    DetailRequest,
    DigestMessage,
    ErrorCount,
    FinishedCheck,
    PositionMessage,
    RankInfoMessage,
    ScheduleUpdate,
    WorkerMessage,
)
from ddpwatch.exchange.timing import Timing
from ddpwatch.exchange.worker_endpoint import MALFORMED
from ddpwatch.transport.store import StoreClient, StoreUnreachable
from ddpwatch.verdict.analyzer import Analyzer
from ddpwatch.verdict.report_builder import Participants
from ddpwatch.verdict.results import Verdict

_FIRST_POSITION_REQUEST = 0.1
_MAX_POSTPONEMENTS = 3

Proclaim = Callable[[Verdict, bool], Verdict]
"""Sees each verdict before any rank does, and whether all ranks wait to raise at it."""


class Coordinator:
    def __init__(
        self,
        store: StoreClient,
        ordinal: int,
        timing: Timing,
        analyzer: Analyzer,
        diagnostics: Diagnostics,
        publish: Proclaim,
        now: float,
    ) -> None:
        self._timing, self._analyzer, self._diagnostics, self._publish = (
            timing,
            analyzer,
            diagnostics,
            publish,
        )
        self._membership = Membership(timing, now)
        self._endpoint = CoordinatorEndpoint(store, ordinal, self._membership, diagnostics)
        self._details = DetailFetcher(analyzer, self._membership, diagnostics)
        self._aggregator = StepAggregator(self._membership, timing)
        self._matchers: dict[int, StepMatcher] = {}
        self._busy: dict[int, StepMatcher] = {}
        self._dismissed: list[tuple[int, int]] = []
        self._unknown: set[int] = set()
        self._standing = CoordinatorMessage()
        self._postponed = 0
        self._position_requests = now
        self._call_after = _FIRST_POSITION_REQUEST

    @property
    def idle(self) -> bool:
        return not self._busy and self._details.idle and self._aggregator.idle

    @property
    def all_exited(self) -> bool:
        """Every other rank that came has said goodbye."""
        return all(s.activity is Activity.EXITED for s in self._membership.states[1:] if s.present)

    def work(self, now: float, *, closing: bool = False) -> bool:
        """Returns whether anything happened. In a `closing` it waits for no more posts."""
        active = self._endpoint.admit()
        for message in self._endpoint.messages():
            active = True
            try:
                self._take(message, now)
            except ValueError as error:
                self._diagnostics.fault(Stage.EXCHANGE, error, MALFORMED)
        untold = self._dismissed or len(self._analyzer.auto_ignored) > len(
            self._standing.auto_ignored
        )
        if self.idle and not (active or untold):
            return self._endpoint.send()  # Most polls of a long job end here.
        schedule_updates = self._close_rounds(now, 0 if closing else self._timing.for_ranks)
        requests: list[DetailRequest] = []
        while True:
            requests += self._details.requests(now)
            results = list(self._details.results(now, self._timing.for_details))
            for matched, result in results:
                self._aggregator.add(matched, result)
            if not results:
                break
        self._instruct(schedule_updates, requests, self._ask_for_positions(now))
        for step_results, participants in self._aggregator.complete(
            now, closing=closing and self._details.idle
        ):
            self._rule(step_results, participants)
        return self._endpoint.send() or active

    def close(self) -> None:
        self._endpoint.announce(CoordinatorMessage(closing=True))
        self._endpoint.send()

    def note_exits(self, now: float) -> None:
        for message in self._endpoint.messages():
            if isinstance(message, PositionMessage):
                self._membership.on_position(message, now)

    def clear(self) -> None:
        self._endpoint.clear()

    def _take(self, message: WorkerMessage, now: float) -> None:
        match message:
            case DigestMessage():
                self._take_post(message, now)
            case RankInfoMessage():
                self._membership.on_info(message, now)
            case PositionMessage():
                self._membership.on_position(message, now)
            case DetailMessage(rank, step, key):
                self._details.receive(
                    DetailRequest(rank, step, key), self._endpoint.detail(message)
                )
            case ErrorCount(_, stage, errors):
                self._diagnostics.count(stage, max(errors, 0))

    def _take_post(self, post: DigestMessage, now: float) -> None:
        check = self._membership.on_digest(post, now)
        if check is None:
            self._unknown.add(post.rank)
        if check is None or not (check.info.replica_groups or post.summary.regular):
            self._dismissed.append((post.rank, post.summary.step))
            return
        self._aggregator.expect(check)
        for group_info, digest in zip(check.info.replica_groups, post.summary.digests, strict=True):
            if group_info.key not in self._matchers:
                self._matchers[group_info.key] = StepMatcher(group_info, self._membership)
            matcher = self._busy[group_info.key] = self._matchers[group_info.key]
            matcher.enter(check, group_info, digest)

    def _close_rounds(self, now: float, patience: float) -> list[ScheduleUpdate]:
        schedule_updates: list[ScheduleUpdate] = []
        for key, matcher in list(self._busy.items()):
            for matched in matcher.close(now, patience):
                self._call_after = _FIRST_POSITION_REQUEST
                if matched.group_check:
                    self._details.add(matched, matched.group_check)
                else:
                    self._aggregator.cancel(matched)
                    self._dismissed += _decided(matched.checks)
            schedule_updates += matcher.alignment.schedule_updates
            matcher.alignment.schedule_updates.clear()
            if matcher.idle:
                del self._busy[key]
        return schedule_updates

    def _ask_for_positions(self, now: float) -> Ranks:
        """A rank that skipped a step or has joined will not post, but it can say so."""
        wait = max(self._call_after, 2 * self._timing.shortest_pause)
        if now - self._position_requests < wait:
            return ranks_of(())
        awaited = itertools.chain(*(matcher.awaited(now, wait) for matcher in self._busy.values()))
        infos = ((rank, self._membership.states[rank].info) for rank in awaited)
        if position_requests := ranks_of(
            rank for rank, p in infos if p and self._timing.listens(p)
        ):
            self._position_requests, self._call_after = now, min(2 * wait, self._timing.timeout / 8)
        return position_requests

    def _instruct(
        self,
        schedule_updates: list[ScheduleUpdate],
        requests: list[DetailRequest],
        position_requests: Ranks,
    ) -> None:
        auto_ignored: tuple[str, ...] = ()
        if len(self._analyzer.auto_ignored) > len(self._standing.auto_ignored):
            auto_ignored = tuple(self._analyzer.auto_ignored)
            self._stand(
                CoordinatorMessage(
                    auto_ignored=auto_ignored, first_divergence=self._standing.first_divergence
                )
            )
        message = CoordinatorMessage(
            settled=_by_step(self._dismissed),
            requests=tuple(requests),
            schedule_updates=tuple(schedule_updates),
            position_requests=position_requests,
            unknown=ranks_of(self._unknown),
            auto_ignored=auto_ignored,
        )
        self._dismissed, self._unknown = [], set()
        if message != CoordinatorMessage():
            self._endpoint.announce(message)

    def _rule(self, step_results: StepResults, participants: Participants) -> None:
        verdict, committed = None, False
        with self._diagnostics.guard(Stage.VERDICT):
            verdict = self._analyzer.conclude(list(step_results.results.values()), participants)
        if verdict and verdict.report.status is Status.DIVERGED:
            with contextlib.suppress(
                StoreUnreachable
            ):  # The verdict must not be lost with the store.
                self._endpoint.send()  # Proclaiming may take a while.
                committed = self._commit(step_results, participants)
            verdict = self._publish(verdict, committed)
            first = self._standing.first_divergence
            if first is None or verdict.report.step < first.step:
                auto_ignored = self._standing.auto_ignored
                self._stand(
                    CoordinatorMessage(auto_ignored=auto_ignored, first_divergence=verdict.report)
                )
        elif verdict:
            verdict = self._publish(verdict, False)
        settled = _by_step(_decided(step_results.checks))
        self._endpoint.announce(
            CoordinatorMessage(verdict=verdict, committed=committed, settled=settled)
        )

    def _commit(self, step_results: StepResults, participants: Participants) -> bool:
        """Whether the ranks can raise at this check together."""
        if not all(check.waiting for check in step_results.checks):
            return False
        # A late rank will get here and raise. One that skipped this step is in the next one's
        # collectives and needs the others there, but one that has joined may never step again.
        here = {*participants.infos, *participants.unresponsive}
        states = enumerate(self._membership.states)
        if any(state.activity is Activity.ACTIVE and rank not in here for rank, state in states):
            self._postponed += 1
            if self._postponed <= _MAX_POSTPONEMENTS:
                return False
        self._postponed = 0
        steps = [check.summary.step for check in step_results.checks]
        return self._endpoint.commit(min(steps), max(steps))

    def _stand(self, message: CoordinatorMessage) -> None:
        self._standing = message
        self._endpoint.stand(message)


def _decided(checks: Iterable[ReceivedCheck]) -> list[tuple[int, int]]:
    """Counts one verdict for each, and gives the rank and step of those that expect no more."""
    done = []
    for check in checks:
        check.undecided -= 1
        if check.undecided <= 0:
            done.append((check.rank, check.summary.step))
    return done


def _by_step(checks: Iterable[tuple[int, int]]) -> tuple[FinishedCheck, ...]:
    ranks: dict[int, list[int]] = {}
    for rank, step in checks:
        ranks.setdefault(step, []).append(rank)
    return tuple(FinishedCheck(ranks_of(members), step) for step, members in ranks.items())
