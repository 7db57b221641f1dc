"""Compares an optimizer's master weights with the model's, before it first overwrites those."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.compat.stacks import adapter_of
from ddpwatch.core.context import Stage
from ddpwatch.core.problems import Problem, ProblemKind
from ddpwatch.core.records import StepLabel
from ddpwatch.layout.model_tensors import ModelTensor, model_tensors
from ddpwatch.layout.optimizer_state import master_pairs
from ddpwatch.layout.tracker import LiveTensors
from ddpwatch.sampling.probe import (
    CheckReadings,
    CheckRequest,
    Probe,
    ProbeContext,
    ProbeResult,
    Update,
)

_CAST_AT_ONCE = 1 << 24
"""A GPU has little memory to spare, so master weights are cast in parts of this many elements."""


class MasterReading(ProbeResult):
    """Fingerprints of the master weights in the model's dtype, and of the model's own weights."""

    def __init__(
        self, weights: Sequence[ModelTensor], optimizers: Iterable[Any], ignore: Sequence[str]
    ) -> None:
        self._sizes = {weight.names[0]: weight.nbytes for weight in weights}
        self._names: list[str] = []
        with internals.unobserved():
            wanted = [each for each in weights if not any(map(each.matches, ignore))]
            self._reads = list(map(fingerprints.start, self._batches(wanted, optimizers)))
        self._problems: tuple[Problem, ...] | None = None

    def done(self) -> bool:
        return all(read.done() for read in self._reads)

    def add_to(self, check: CheckReadings) -> None:
        check.problems += self.problems()

    def problems(self) -> tuple[Problem, ...]:
        """Waits for the device."""
        if self._problems is None:
            found = [each for read in self._reads for each in read.result()]
            pairs = zip(self._names, found[::2], found[1::2], strict=True)
            # Two casts of a NaN need not give the same bits.
            stale = {n: None for n, a, b in pairs if a and b and a != b and (a.finite or b.finite)}
            kind = ProblemKind.STALE_MASTERS
            self._problems = (Problem.of(kind, stale, self._sizes),) if stale else ()
            self._reads, self._names, self._sizes = [], [], {}
        return self._problems

    def _batches(
        self, weights: Sequence[ModelTensor], optimizers: Iterable[Any]
    ) -> Iterator[list[Tensor]]:
        batch, elements = list[Tensor](), 0
        for weight, master, own in master_pairs(weights, optimizers):
            for a, b in zip(master.split(_CAST_AT_ONCE), own.split(_CAST_AT_ONCE), strict=True):
                if (elements := elements + len(a)) > _CAST_AT_ONCE:
                    yield batch
                    batch, elements = [], len(a)
                self._names.append(weight.names[0])
                batch += a.to(b.dtype), b
        yield batch


class MasterProbe(Probe):
    """Reads them at attach, and again before the first update, since a load may come between."""

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._reading: ProbeResult | None = None

    @classmethod
    def applies(cls, context: ProbeContext) -> bool:
        return bool(context.diagnostics and any(map(adapter_of, context.optimizers().values())))

    def take(self, request: CheckRequest) -> ProbeResult | None:
        if request.between_steps:
            return None
        if self._reading is None:
            self._read()
        return self._reading  # What the first update has discarded stays lost.

    def on_layout(self) -> None:
        self.follows_steps = not self.context.counter.steps

    def before_update(
        self, update: Update, label: StepLabel | None, live: Callable[[], LiveTensors]
    ) -> None:
        if not (self.context.counter.steps or update.settings_only):
            self._read()

    def _read(self) -> None:
        context, model = self.context, self.context.tracker.model
        assert context.diagnostics and isinstance(model, nn.Module)
        self._reading = ProbeResult()
        with context.diagnostics.guard(Stage.FINGERPRINT, "cannot read the master weights"):
            weights, optimizers = model_tensors(model, present=()), context.optimizers().values()
            self._reading = MasterReading(weights, optimizers, context.options.ignore)
