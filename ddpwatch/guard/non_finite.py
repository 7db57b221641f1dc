"""Searches all that a checkpoint will hold for NaN and Inf.

A check looks only at the parameters that it compares. That leaves out the optimizer's moments,
BatchNorm's statistics, and the whole model of a job with one rank.
"""

import contextlib
import json
from typing import Any

import torch

from ddpwatch import fingerprints
from ddpwatch.compat.world import members_of
from ddpwatch.core.report import Kind
from ddpwatch.core.text import is_state
from ddpwatch.layout.model_tensors import ModelTensor, Subject, held_tensors
from ddpwatch.layout.optimizer_state import with_state
from ddpwatch.runtime.calls import MonitorCalls
from ddpwatch.transport.together import Gathered, together

_ALWAYS_FINITE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "running_mean", "running_var")
"""Other state and buffers may hold Inf on purpose, as a running minimum does."""


class NonFiniteSearch:
    """Every rank must call `run`, just before a check."""

    def __init__(self, monitor: MonitorCalls) -> None:
        self._monitor = monitor
        self._masks: set[str] | None = None
        """The few parameters that held Inf at the first save. NaN is never taken for a mask."""

    def run(self, model: Subject, optimizers: list[Any]) -> None:
        """Gives the names to the analyzer, which reports them with the checks that follow."""
        monitor = self._monitor

        def note(gathered: Gathered) -> bytes:
            names = {name for each in gathered.results.values() for name in json.loads(each)}
            call = monitor.context.diagnostics.verdict_thread.call
            call(lambda: monitor.analyzer.note_non_finite(sorted(names, key=_weights_first)))
            return b""

        own = monitor.after_earlier_checks(
            lambda: json.dumps(self._own(model, optimizers)).encode()
        )
        together(monitor.transport(), own, note)

    def _own(self, model: Subject, optimizers: list[Any]) -> list[str]:
        held, ignore = held_tensors(model, members_of(None)), self._monitor.context.options.ignore
        with contextlib.suppress(TypeError, ValueError):  # The manifest says what is out of reach.
            held = with_state(held, optimizers).tensors
        trained = [each for each in held if any(t.requires_grad for t in each.held_as)]
        others = [each for each in held if each.names[0].endswith(_ALWAYS_FINITE)]
        read = [each for each in (*trained, *others) if not any(map(each.matches, ignore))]
        with torch.no_grad():
            batch = fingerprints.start([each.data for each in read]).result()
        found = [read[position] for position in batch.non_finite]
        infinite = {each.names[0] for each in found if _may_be_mask(each)}
        if self._masks is None:
            self._masks = infinite if 2 * len(infinite) < len(trained) else set()
        return [each.names[0] for each in found if each.names[0] not in infinite & self._masks]


def _may_be_mask(tensor: ModelTensor) -> bool:
    return tensor.kind is Kind.PARAMETER and not tensor.data.isnan().any()


def _weights_first(name: str) -> tuple[bool, str]:
    return is_state(name), name
