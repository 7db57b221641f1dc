"""Decides when the training thread waits, raises or calls back."""

from collections import deque
from collections.abc import Iterator

from ddpwatch.core.report import Report, Status
from ddpwatch.verdict.results import Verdict

_MAX_INCIDENTS = 64
_MAX_FORCED_CHECKS = 16


class Policy:
    """The background thread arms it, and the training thread acts.

    Ranks that raised at different steps would leave the others inside a collective. So they raise
    at a check at which all of them wait. If the one that found the divergence was not such a
    check, they check at every step until one is.
    """

    def __init__(self, *, raises: bool) -> None:
        self._raises = raises
        self._everyone_answers = True
        self._due: Report | None = None
        self._pending: tuple[Report, int] | None = None
        self._incidents: deque[Report] = deque(maxlen=_MAX_INCIDENTS)

    @property
    def force_check(self) -> bool:
        """Whether this step must be checked."""
        return self._pending is not None

    @property
    def waits(self) -> bool:
        """A rank that stays silent must not cost a whole timeout at every check."""
        return self._raises and self._due is None and (self._everyone_answers or self.force_check)

    def on_verdict(self, verdict: Verdict, steps: int, *, committed: bool) -> None:
        """`steps` are those that this rank has completed."""
        report = verdict.report
        self._everyone_answers = not report.unresponsive_ranks
        if committed:
            self._due = report
        # Nothing raises from attach: the check after the first step will find the same.
        elif self._raises and report.status is Status.DIVERGED and report.step:
            self._pending = self._pending or (report, steps + _MAX_FORCED_CHECKS)
        self.note(verdict)

    def note(self, verdict: Verdict) -> None:
        if verdict.new_incident and not self._raises:
            self._incidents.append(verdict.report)
        if not verdict.open:
            self._pending = None

    def unanswered(self) -> None:
        """Without a judge, a rank that knows of a divergence raises on its own."""
        self._everyone_answers = False
        if pending := self._pending:
            self._due = pending[0]

    def disarm(self) -> None:
        self._due = self._pending = None

    def to_raise(self, steps: int) -> Report | None:
        due, pending = self._due, self._pending
        if report := due or (pending[0] if pending and steps >= pending[1] else None):
            self.disarm()
        return report

    def to_call_back(self) -> Iterator[Report]:
        while self._incidents:
            yield self._incidents.popleft()
