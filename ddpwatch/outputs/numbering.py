"""Gives reports the trainer's own step numbers, which go on from where a job was resumed."""

from dataclasses import replace

from ddpwatch.core.report import Report

_REMEMBERED_OFFSETS = 1024


class StepNumbering:
    """Turns steps since attach into the trainer's own, which go on from where a job was resumed.

    The training thread writes it, and any other may read it.
    """

    def __init__(self, start_step: int | None) -> None:
        self._offsets: tuple[tuple[int, int], ...] = (
            () if start_step is None else ((-1, start_step),)
        )
        """Pairs of a count of steps since attach, and the trainer's lead from then on."""

    def note(self, steps: int, trainer_step: int) -> None:
        """Records the trainer's count. It includes skipped steps and other optimizers' steps."""
        if not self._offsets or self._offsets[-1][1] != trainer_step - steps:
            self._offsets = (
                *self._offsets[1 - _REMEMBERED_OFFSETS :],
                (steps, trainer_step - steps),
            )

    def global_step(self, step: int | None, *, between_steps: bool = False) -> int | None:
        if step is None or not (offsets := self._offsets):
            return None
        earlier = (offset for steps, offset in reversed(offsets) if steps < step + between_steps)
        return step + next(earlier, offsets[0][1])

    def shown(self, step: int) -> int:
        """Returns the step's number as messages give it."""
        return self.global_step(step) or step

    def numbered(self, report: Report, *, between_steps: bool = False) -> Report:
        step = self.global_step(report.step, between_steps=between_steps)
        steps = report.last_good_step, report.incident_step, report.first_bad_step, report.safe_step
        good, incident, first_bad, safe = (
            step if each == report.step else self.global_step(each) for each in steps
        )
        return replace(
            report,
            global_step=step,
            last_good_global_step=good,
            incident_global_step=incident,
            first_bad_global_step=first_bad,
            safe_global_step=safe,
        )
