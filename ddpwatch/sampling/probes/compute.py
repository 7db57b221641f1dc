"""Has the rank's device repeat some computations at each periodic check."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import torch

from ddpwatch import fingerprints
from ddpwatch.compat.world import computing_device
from ddpwatch.compute import likeness, updates
from ddpwatch.compute.cases import DEVICE_TYPES, Cases
from ddpwatch.compute.operators import KERNELS, Window
from ddpwatch.compute.repeats import Repeats, isolated
from ddpwatch.core.computations import Computed, DeviceTest
from ddpwatch.core.context import Stage
from ddpwatch.core.report import Kind
from ddpwatch.core.warnings import JobWarning
from ddpwatch.layout.entries import Layout
from ddpwatch.layout.tracker import LiveTensors
from ddpwatch.sampling.probe import CheckReadings, CheckRequest, Probe, ProbeContext, ProbeResult

_ROUNDS_AT_ATTACH = 4
"""Enough for an operator that never repeats to be dropped before it can accuse a device."""
_HARDER_ROUNDS = 16
_MOST_ERRORS = 3
"""An operator that has raised so often is taken to be missing on this device."""
_SHARE = 0.1
"""Of the job's own operators in a checked step. While looking harder, all are repeated."""


class _ComputeResult(ProbeResult):
    """The runs of one check."""

    def __init__(self, test: DeviceTest, rounds: int, repeats: Repeats) -> None:
        super().__init__()
        self._test, self._rounds, self._repeats = test, rounds, repeats

    def done(self) -> bool:
        return self._repeats.done()

    def add_to(self, check: CheckReadings) -> None:
        checked, hashes, check.mismatches = self._repeats.outcome(len(self._test.cases))
        check.device_test = self._test
        check.computed = Computed(check.step, self._rounds, checked, hashes)


class _Disturbed(ProbeResult):
    """Says that the rank has stopped testing its device."""

    def add_to(self, check: CheckReadings) -> None:
        text = (
            "no longer testing the device, because another thread changes flags that choose "
            "torch's kernels or their precision. Those apply to the whole process, and so to "
            "training too"
        )
        check.warnings.append(JobWarning("changing flags", text))


class ComputeProbe(Probe):
    """Runs the test computation and a slice of the update, and under "full" the job's operators."""

    follows_ordinary_steps = False

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        assert context.diagnostics
        self.follows_steps = context.options.compute_checks == "full"
        self._diagnostics, self._window = context.diagnostics, Window()
        self._cases: Cases | None = None
        self._layout: Layout | None = None
        self._errors = Counter[str]()
        """How often each operator has raised."""
        self._disturbed = False

    @classmethod
    def applies(cls, context: ProbeContext) -> bool:
        return context.diagnostics is not None and context.options.compute_checks != "off"

    def take(self, request: CheckRequest) -> ProbeResult | None:
        if request.between_steps or fingerprints.capturing():
            return None
        if self._disturbed:
            return _Disturbed()
        guard = self._diagnostics.guard(Stage.FINGERPRINT, "cannot test the device")
        with guard, isolated(), self._kernels_during_test():
            return self._run(request.live, self._window.repeats)
        return None

    def begin_step(self, *, checked: bool) -> None:
        counter, window = self.context.counter, self._window
        with self._diagnostics.guard(Stage.FINGERPRINT, "cannot repeat the job's operators"):
            # The first step compiles, and repeats could change which kernel is timed fastest.
            if checked and counter.steps and not self._disturbed:
                window.share = 1.0 if counter.compute_orders.look_harder else _SHARE
                window.repeats.dropped = self._dropped()
                KERNELS.open(window)
            else:
                KERNELS.close(window)

    def close(self) -> None:
        KERNELS.close(self._window)

    @contextlib.contextmanager
    def _kernels_during_test(self) -> Iterator[None]:
        """At attach, "full" tests itself on the test computation. Later it leaves that alone."""
        window = self._window
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(window.restart)
            if self.follows_steps and not self.context.counter.steps:
                afterwards.callback(KERNELS.close, window)
                window.share = 1.0
                KERNELS.open(window)
            else:
                afterwards.enter_context(KERNELS.paused())
            yield

    def _dropped(self) -> set[str]:
        unusable = (name for name, errors in self._errors.items() if errors >= _MOST_ERRORS)
        return {*unusable, *self.context.counter.compute_orders.dropped}

    def _run(self, live: LiveTensors, repeats: Repeats) -> ProbeResult | None:
        device = computing_device(each.device for each in live.objects)
        if device.type not in DEVICE_TYPES:
            return None
        if not self._cases or self._cases.device != device or live.layout is not self._layout:
            self._cases, self._layout = self._choose(device), live.layout
            if self.follows_steps:  # The first strided read waits, so it must not be in a pass.
                fingerprints.start([torch.zeros(2, 3, device=device).t()], checksums=True)
        orders, step = self.context.counter.compute_orders, self.context.counter.steps
        rounds = _HARDER_ROUNDS if orders.look_harder else 1 if step else _ROUNDS_AT_ATTACH
        seeds = range(step * _HARDER_ROUNDS, step * _HARDER_ROUNDS + rounds)
        flags, repeats.dropped = likeness.flags(device), self._dropped()
        self._cases.run(seeds, repeats)
        updates.repeat_slices(self.context.optimizers().values(), seeds, repeats)
        repeats.flush()
        for computation, error in repeats.errors:
            self._errors[computation.name] += 1
            self._diagnostics.fault(Stage.FINGERPRINT, error, f"cannot repeat {computation.name}")
        # A thread that changes flags may also do so unseen, so seeing it once ends the tests.
        if repeats.disturbed or flags != likeness.flags(device):
            self._disturbed = True
            return _Disturbed()
        return _ComputeResult(self._cases.describe(flags), rounds, repeats)

    def _choose(self, device: torch.device) -> Cases:
        checked = self.context.tracker.checked()
        weights = [ref for info, _, ref in checked if ref and info.kind is Kind.PARAMETER]
        dtypes = {each.data.dtype for each in weights}
        return Cases(device, (each.whole_shape() for each in weights), dtypes)
