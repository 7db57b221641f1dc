"""Turns the digests of all ranks into verdicts."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from ddpwatch.core.context import Stage
from ddpwatch.core.last_check import LastCheck
from ddpwatch.core.ranks import NOBODY, Ranks, group_ranks, ranks_of
from ddpwatch.core.records import Channel, RankInfo
from ddpwatch.exchange.coordinator.aggregator import StepAggregator, StepResults
from ddpwatch.exchange.coordinator.details import DetailFetcher, ReceivedDetail
from ddpwatch.exchange.coordinator.matcher import StepMatcher
from ddpwatch.exchange.coordinator.membership import Membership, ReceivedCheck
from ddpwatch.exchange.messages import (
    MALFORMED,
    Activity,
    Command,
    CoordinatorMessage,
    DetailRequest,
    DigestMessage,
    ErrorCount,
    Fault,
    FinishedCheck,
    PositionMessage,
    Publish,
    RankInfoMessage,
    ScheduleUpdate,
    faults_into,
)
from ddpwatch.exchange.timing import Timing
from ddpwatch.verdict.analyzer import Analyzer
from ddpwatch.verdict.results import Participants

Input = RankInfoMessage | DigestMessage | PositionMessage | ReceivedDetail | ErrorCount | LastCheck

_FIRST_POSITION_REQUEST = 0.1
_MAX_POSTPONEMENTS = 3


class Coordinator:
    """Decides which checks belong together, how long to wait, and what to tell the ranks."""

    def __init__(self, timing: Timing, analyzer: Analyzer, now: float) -> None:
        self._timing, self._analyzer = timing, analyzer
        self._commands: list[Command] = []
        self._membership = Membership(timing, now)
        self._matchers: dict[int, StepMatcher] = {}
        self._busy_matchers: dict[int, StepMatcher] = {}
        self._details = DetailFetcher(analyzer, self._membership, self._commands)
        self._aggregator = StepAggregator(self._membership, timing)
        self._last_checks: dict[int, LastCheck] = {}
        self._finished: list[tuple[int, int]] = []
        """The rank and step of checks that end without a verdict."""
        self._without_info: set[int] = set()
        self._sent_auto_ignored = 0
        self._postponed = 0
        self._stall_reported = False
        self._last_step = 0
        self._asked_positions = now
        self._position_pause = _FIRST_POSITION_REQUEST

    @property
    def idle(self) -> bool:
        """Whether `process` would do nothing until another message arrives."""
        unsent = self._finished or len(self._analyzer.auto_ignored) > self._sent_auto_ignored
        return not (unsent or self._busy_matchers) and self._details.idle and self._aggregator.idle

    def process(
        self, inputs: Iterable[Input], now: float, *, unread_for: float = 0.0, closing: bool = False
    ) -> list[Command]:
        """The inputs may have lain in the store for `unread_for` seconds.

        With `closing`, the job is ending, and no rank's digests are waited for any more.
        """
        sent = now - min(unread_for, self._timing.longest_quiet_pause)
        for message in inputs:
            try:
                self._receive(message, now, sent)
            except ValueError as error:
                self._commands.append(Fault(Stage.EXCHANGE, error, MALFORMED))
        if not closing:
            self._wait_out_pause(now)
        updates = self._match(now, 0 if closing else self._timing.for_ranks)
        self._send_requests(updates, self._compare(now), self._ask_for_positions(now))
        for complete in self._aggregator.complete(now, closing=closing and self._details.idle):
            self._conclude(*complete)
        self._report_stall(now)
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def end(self, inputs: Iterable[Input], now: float) -> list[Command]:
        """Judges the ranks' last checks. Call it last, with what has arrived since `process`.

        No rank waits for that verdict, so only rank 0 learns it.
        """
        self._last_checks |= {each.rank: each for each in inputs if isinstance(each, LastCheck)}
        commands: list[Command] = []
        with faults_into(commands, Stage.VERDICT):
            infos = {
                r: info
                for r, e in sorted(self._last_checks.items())
                if (info := self._last_info(e))
            }
            lasts, self._last_checks = {rank: self._last_checks[rank] for rank in infos}, {}
            if lasts:
                step = max(each.step for each in lasts.values())
                present = replace(
                    self._membership.participants(step, infos, NOBODY, now), between_steps=True
                )
                if verdict := self._analyzer.conclude_job(lasts, present):
                    commands.append(Publish(verdict, ()))
        return commands

    def _last_info(self, last: LastCheck) -> RankInfo | None:
        earlier = self._membership.state(last.rank).info
        # The faults in an earlier check's info have been reported.
        info = last.info or (earlier and replace(earlier, faults=()))
        if info is None or list(map(len, last.digests)) != [len(Channel)] * len(info.groups):
            return None
        source = info.non_finite_source or last.non_finite_source
        warnings = (*info.warnings, *filter(None, [last.unseen]))
        return replace(info, non_finite_source=source, warnings=warnings)

    def _receive(self, message: Input, now: float, sent: float) -> None:
        match message:
            case DigestMessage():
                self._on_digests(message, now, sent)
            case RankInfoMessage():
                self._membership.on_info(message, now)
            case PositionMessage():
                self._membership.on_position(message, now)
            case ReceivedDetail():
                self._details.receive(message)
            case LastCheck():
                self._last_checks[message.rank] = message
            case ErrorCount() if message.errors > 0:
                self._commands.append(message)

    def _on_digests(self, message: DigestMessage, now: float, sent: float) -> None:
        check = self._membership.on_digest(message, now, sent)
        if check is None:
            self._without_info.add(message.rank)
        if check is None or not (check.info.groups or check.summary.regular):
            self._finished.append((message.rank, message.summary.step))
            return
        self._aggregator.expect(check)
        for info, digest in zip(check.info.groups, check.summary.digests, strict=False):
            if (key := info.group.key) not in self._matchers:
                self._matchers[key] = StepMatcher(info, self._membership, self._timing)
            matcher = self._busy_matchers[key] = self._matchers[key]
            matcher.add(check, info, digest)

    def _wait_out_pause(self, now: float) -> None:
        """Rank 0 is alive, since this runs there, and it often pauses to evaluate or to save."""
        if any(matcher.waits_for_rank_0(now) for matcher in self._busy_matchers.values()):
            for matcher in self._busy_matchers.values():
                matcher.postpone(now)
            self._aggregator.postpone(now)
            self._commands.append(CoordinatorMessage(paused=True))

    def _report_stall(self, now: float) -> None:
        """Where nothing steps, no check would come whose report could say so."""
        membership = self._membership
        self._stall_reported &= bool(membership.stalled)
        if membership.stalled and self.idle and not self._stall_reported:
            self._stall_reported = True
            infos = {r: info for r in membership.stalled if (info := membership.states[r].info)}
            participants = membership.participants(self._last_step, infos, NOBODY, now)
            with faults_into(self._commands, Stage.VERDICT):
                self._commands.append(Publish(self._analyzer.conclude([], participants), ()))

    def _match(self, now: float, timeout: float) -> list[ScheduleUpdate]:
        """Passes on each group's checks that wait for no further rank."""
        updates: list[ScheduleUpdate] = []
        for key, matcher in list(self._busy_matchers.items()):
            for matched in matcher.pop_ready(now, timeout):
                self._position_pause = _FIRST_POSITION_REQUEST
                if matched.group_check:
                    self._details.add(matched, matched.group_check)
                else:
                    self._aggregator.stop_expecting(matched)
                    self._finished += _count_group_done(matched.checks)
            updates += matcher.alignment.schedule_updates
            matcher.alignment.schedule_updates.clear()
            if matcher.idle:
                del self._busy_matchers[key]
        return updates

    def _compare(self, now: float) -> list[DetailRequest]:
        """Passes on the results of the groups that need no more details."""
        requests: list[DetailRequest] = []
        while True:
            requests += self._details.requests(now)
            if not (results := list(self._details.results(now, self._timing.for_details))):
                return requests
            for matched, result in results:
                self._aggregator.add(matched, result)

    def _ask_for_positions(self, now: float) -> Ranks:
        """A rank that skipped a step or has joined will send no digest, but it can say so."""
        pause = max(self._position_pause, 2 * self._timing.shortest_pause)
        if now - self._asked_positions < pause:
            return NOBODY
        by_group = (matcher.awaited(now, pause) for matcher in self._busy_matchers.values())
        awaited = itertools.chain(self._aggregator.awaited(now, pause), *by_group)
        infos = ((rank, self._membership.states[rank].info) for rank in awaited)
        if asked := ranks_of(rank for rank, info in infos if info and self._timing.listens(info)):
            self._asked_positions = now
            self._position_pause = min(2 * pause, self._timing.timeout / 8)
        return asked

    def _send_requests(
        self, updates: list[ScheduleUpdate], requests: list[DetailRequest], asked: Ranks
    ) -> None:
        ignored = self._analyzer.auto_ignored
        message = CoordinatorMessage(
            finished=_by_step(self._finished),
            detail_requests=tuple(requests),
            schedule_updates=tuple(updates),
            position_requests=asked,
            info_requests=ranks_of(self._without_info),
            auto_ignored=tuple(ignored) if len(ignored) > self._sent_auto_ignored else (),
        )
        self._finished, self._without_info, self._sent_auto_ignored = [], set(), len(ignored)
        if message != CoordinatorMessage():
            self._commands.append(message)

    def _conclude(self, results: StepResults, participants: Participants) -> None:
        finished, verdict = _by_step(_count_group_done(results.checks)), None
        self._last_step = results.step
        with faults_into(self._commands, Stage.VERDICT):
            verdict = self._analyzer.conclude(list(results.by_group.values()), participants)
            if incident := self._analyzer.devices.take_incident(verdict):
                self._commands.append(Publish(incident, ()))
        if verdict is None:
            self._commands.append(CoordinatorMessage(finished=finished))
        elif verdict.report.fault and self._may_commit(results, participants):
            self._analyzer.forget_unraised()
            steps = [check.summary.step for check in results.checks]
            self._commands.append(Publish(verdict, finished, range(min(steps), max(steps) + 1)))
        else:
            self._commands.append(Publish(verdict, finished))

    def _may_commit(self, results: StepResults, participants: Participants) -> bool:
        """Whether the ranks can raise at this check without leaving one inside a collective."""
        if not all(check.waiting for check in results.checks):
            return False
        # A late rank will get here and raise. One that skipped this step is in the next one's
        # collectives and needs the others there, but one that has joined may never step again.
        # A rank whose digests came after it was given up has already been told to go on.
        states = self._membership.states
        late = (r for r in participants.unresponsive if states[r].last_digest < results.opened)
        here = {*participants.infos, *late}
        absent = {state.activity for rank, state in enumerate(states) if rank not in here}
        if results.alarmed and absent - {Activity.EXITED}:  # They will not stop at this step.
            return False
        if Activity.ACTIVE in absent:
            self._postponed += 1
            if self._postponed <= _MAX_POSTPONEMENTS:
                return False
        self._postponed = 0
        return True


def _count_group_done(checks: Iterable[ReceivedCheck]) -> list[tuple[int, int]]:
    """Counts one replica group as done for each. Returns the rank and step of those that end."""
    ended = []
    for check in checks:
        check.open_groups -= 1
        if check.open_groups <= 0:
            ended.append((check.rank, check.summary.step))
    return ended


def _by_step(checks: Iterable[tuple[int, int]]) -> tuple[FinishedCheck, ...]:
    return tuple(FinishedCheck(ranks, step) for step, ranks in group_ranks(checks).items())
