"""Decides when the training thread waits, raises, repairs or calls back."""

from collections import deque
from collections.abc import Iterator

from ddpwatch.core.report import Report, announces_device
from ddpwatch.verdict.results import Verdict

_MAX_INCIDENTS = 64
_MAX_FORCED_CHECKS = 16


class Policy:
    """The `on_divergence` option, as a state machine over the verdicts.

    Ranks that raised at different steps would leave the others inside a collective. So they raise
    at a committed verdict, for which all of them wait. If the verdict that found the fault
    was not committed, they check at every step until one is.
    """

    def __init__(self, *, raises: bool) -> None:
        self._raises = raises
        self._everyone_answers = True
        self._raise_next: Verdict | None = None
        """To be raised at the end of this step."""
        self._uncommitted: Verdict | None = None
        self._last_forced_step = 0
        self._timeouts_in_a_row = 0
        """Since the last verdict."""
        self._incidents: deque[Report] = deque(maxlen=_MAX_INCIDENTS)

    @property
    def force_check(self) -> bool:
        """Whether this step must be checked."""
        return self._uncommitted is not None

    @property
    def waits(self) -> bool:
        """A rank that stays silent must not cost a whole timeout at every check."""
        should_wait = self._everyone_answers or self.force_check
        return self._raises and should_wait and self._raise_next is None

    def is_idle(self) -> bool:
        """Whether the next steps have nothing to do for it, unless another verdict comes."""
        return not (self._uncommitted or self._raise_next or self._incidents)

    def on_verdict(self, verdict: Verdict, steps: int) -> None:
        """`steps` are those that this rank has completed."""
        report = verdict.report
        self._everyone_answers, self._timeouts_in_a_row = not report.unresponsive_ranks, 0
        # Nothing raises from attach: the check after the first step will find the same.
        faulty = report.fault and report.step > 0 and not announces_device(report)
        if verdict.committed:
            self._raise_next = verdict
        elif self._raises and faulty and self._uncommitted is None:
            self._uncommitted, self._last_forced_step = verdict, steps + _MAX_FORCED_CHECKS
        self.on_blocking_verdict(verdict)

    def on_blocking_verdict(self, verdict: Verdict) -> None:
        """The caller of a blocking check has its result, so no later step raises for it."""
        if verdict.new_incident and not self._raises:
            self._incidents.append(verdict.report)
        if not (verdict.incident_open or verdict.report.fault):
            self._uncommitted = None

    def on_timeout(self, *, waited: bool) -> None:
        """Without a coordinator, a rank that knows of a fault raises on its own.

        One timeout does not show that: the verdict may only be late, and others still training.
        """
        self._everyone_answers = False
        self._timeouts_in_a_row += waited
        if self._timeouts_in_a_row > 1:
            self._raise_next = self._uncommitted or self._raise_next

    def reset(self) -> None:
        self._raise_next = self._uncommitted = None

    def to_raise(self, steps: int) -> Verdict | None:
        overdue = self._uncommitted if steps >= self._last_forced_step else None
        if verdict := self._raise_next or overdue:
            self.reset()
        return verdict

    def to_call_back(self) -> Iterator[Report]:
        while self._incidents:
            yield self._incidents.popleft()
