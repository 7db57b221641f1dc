"""Follows the training thread through its steps, and takes a sample where a check is due."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.core.options import Options
from ddpwatch.core.records import Moment
from ddpwatch.layout import Survey, Surveyor
from ddpwatch.sampling.schedule import Progress
from ddpwatch.sampling.snapshot import (
    Inputs,
    Sample,
    read_gradients,
    read_hyperparameters,
    read_state,
)


class Sampler:
    def __init__(self, surveyor: Surveyor, optimizer: Callable[[], Any], options: Options) -> None:
        """`optimizer` is a weak reference: the optimizer's hooks are what keeps a monitor alive."""
        self.progress = Progress(options.every)
        self.surveyor = surveyor
        self._optimizer = optimizer
        self._few = options.parameters_only
        self._due = False
        self._regular = True
        self._moment: Moment | None = None
        self._last_checked = -1
        self._traces: list[object] | None = None
        self._begun: tuple[Survey, Inputs] | None = None

    def survey(self) -> Survey:
        optimizer = self._optimizer()
        survey = self.surveyor.survey(None if optimizer is None else optimizer.param_groups)
        self.progress.clock.follow(self.surveyor.clock_group)
        return survey

    def at_attach(self) -> Sample:
        self.surveyor.look_around()
        sample = self._sample(self.survey(), Inputs())
        self._last_checked, self._traces = 0, self._trace()
        return sample

    def attached_after_backward(self, *, first: bool) -> None:
        """Whether a reducer ran shows against a trace from before backward.

        A trace starts as zeros. After the `first` step of the job, the earlier one is lost.
        """
        self._traces = [
            [0] * len(trace) if isinstance(trace, list) and (first or not any(trace)) else None
            for trace in self._traces or ()
        ]

    def on_demand(self) -> Sample:
        """The weights, optimizer state and hyperparameters as they are now."""
        survey, self._last_checked = self.survey(), self.progress.steps
        return self._sample(survey, self._settings(survey, with_state=True))

    def begin(self, *, insist: bool = False) -> bool:
        """Call as a step begins. Returns whether a check is due."""
        self._begun = None
        self._moment = self.progress.clock.tick()
        schedule, step = self.progress.schedule, self.progress.steps + 1
        # A check stays due until a step ends with the replicas meant to agree.
        if schedule.due(step, self._moment) or insist:
            self._regular = insist or schedule.regular(step) or (self._due and self._regular)
            self._due = True
        if self.progress.steps == 0:
            self.surveyor.look_around()  # The model may have been wrapped since attach.
        return self._due

    def read_inputs(self, *, closure: bool) -> None:
        """Call before the optimizer runs, which may overwrite the gradients."""
        survey = self.survey()
        inputs = self._settings(survey, with_state=not self._few)
        # The entering weights tell something only if they were compared after the last step.
        if self._last_checked == self.progress.steps and not self._few:
            inputs = dataclasses.replace(inputs, entering=fingerprints.start(survey.tensors))
        if closure:  # Backward has yet to run.
            self._begun = survey, dataclasses.replace(inputs, closure=True)
        else:
            self._begun = survey, self._with_gradients(survey, inputs)

    def end(self, *, comparable: bool = True) -> Sample | None:
        """Call as a step ends. It is not `comparable` if the replicas differ now by design."""
        self.progress.steps += 1
        sample = None
        if self._due and comparable:
            self._due, self._last_checked = False, self.progress.steps
            sample = self._sample(*self._outcome())
        self._traces = (
            self._trace() if self.progress.schedule.regular(self.progress.steps + 1) else None
        )
        return sample

    def _outcome(self) -> tuple[Survey, Inputs]:
        begun, self._begun = self._begun, None
        if begun is None:
            return self.survey(), Inputs()
        before, inputs = begun
        if not inputs.closure:
            return before, inputs
        survey = self.survey()  # A forward pass has run since, and may have replaced tensors.
        same = survey.layout.entries == before.layout.entries
        return survey, self._with_gradients(survey, inputs if same else Inputs(closure=True))

    def _sample(self, survey: Survey, inputs: Inputs) -> Sample:
        joined = any(map(internals.has_joined, self.surveyor.ddps))
        weights = fingerprints.start(survey.tensors)
        step, offset = self.progress.steps, self.progress.schedule.offset
        return Sample(
            step, self._moment, survey.layout, weights, inputs, joined, offset, self._regular
        )

    def _settings(self, survey: Survey, *, with_state: bool) -> Inputs:
        if (optimizer := self._optimizer()) is None or not survey.parameters:
            return Inputs()
        return Inputs(
            state=read_state(survey, optimizer.state) if with_state else None,
            hyperparameters=read_hyperparameters(optimizer.param_groups),
        )

    def _with_gradients(self, survey: Survey, inputs: Inputs) -> Inputs:
        before, now = self._traces, self._trace()
        if before is None or len(before) != len(now):
            before = [None] * len(now)
        reduced = tuple(
            None if None in (a, b) else a != b for a, b in zip(before, now, strict=True)
        )
        return dataclasses.replace(inputs, gradients=read_gradients(survey, reduced, few=self._few))

    def _trace(self) -> list[object]:
        return [
            *map(internals.reducer_trace, self.surveyor.ddps),
            self.progress.clock.collectives(),
        ]
