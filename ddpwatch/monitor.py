"""`attach`, and the monitor that wires the stages together."""

import contextlib
import dataclasses
import logging
import numbers
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from ddpwatch import fingerprints, repair
from ddpwatch.compat.world import World, current_world
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.options import UNSET, Options, resolve
from ddpwatch.core.report import DivergenceError, Report, Status
from ddpwatch.exchange.thread import ExchangeThread
from ddpwatch.layout import (
    Declared,
    LayoutOverrides,
    LayoutTracker,
    checked_group,
    declarations,
    require_module,
)
from ddpwatch.outputs.attach_line import attach_line
from ddpwatch.outputs.metrics import flat
from ddpwatch.outputs.reporter import Reporter
from ddpwatch.runtime import hooks
from ddpwatch.runtime.blocking import check_together
from ddpwatch.runtime.lifetime import Lifetime
from ddpwatch.runtime.stepper import Stepper
from ddpwatch.sampling.record_builder import CheckRecords, RecordBuilder
from ddpwatch.sampling.sampler import Sampler
from ddpwatch.transport.collectives import devices_of, open_transport
from ddpwatch.verdict.analyzer import Analyzer


def attach(
    model: nn.Module,
    optimizer: Any = None,
    every: int = UNSET,
    on_divergence: str | Callable[[Report], object] = UNSET,
    tolerance: float = UNSET,
    ignore: Iterable[str] = UNSET,
    group: "dist.ProcessGroup | None" = None,
    timeout: float = UNSET,
    port: int | None = UNSET,
    *,
    replicas: Declared | None = None,
    parameters_only: bool = UNSET,
    address: str = UNSET,
    report_dir: str | os.PathLike[str] | None = UNSET,
    pushgateway: str | None = UNSET,
    textfile: str | os.PathLike[str] | None = UNSET,
    scrape_wait: float = UNSET,
) -> "Monitor":
    """Watches the model's replicas from now on. Call it on every rank, after wrapping the model.

    Checks run now, after the first step and at each multiple of `every` (100). With
    `optimizer=None`, steps are counted by `Monitor.step`. An option that is left out is taken
    from its DDPWATCH_* environment variable. docs/api.md describes them all.
    """
    arguments = dict(locals())
    require_module(model)
    options, world = resolve(arguments), current_world()
    overrides = LayoutOverrides(checked_group(group), declarations(replicas, world), options.ignore)
    hooked = None if optimizer is None else hooks.hookable(optimizer)
    return Monitor(model, hooked, options, world, overrides)


class Monitor:
    """Made by `attach`. Watching goes on for as long as this or the optimizer lives."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        options: Options,
        world: World,
        overrides: LayoutOverrides,
    ) -> None:
        self._world, self._diagnostics = world, Diagnostics(world.rank)
        self._optimizer = _nothing if optimizer is None else weakref.ref(optimizer)
        self._builder = RecordBuilder(world.host, options.every)
        self._analyzer = Analyzer(options.tolerance)
        sampler = Sampler(LayoutTracker(model, world, overrides), self._optimizer, options)
        kernel = fingerprints.prepare(devices_of(model))
        callback = options.on_divergence if callable(options.on_divergence) else None
        if callback:  # It may hold the whole trainer, which the background thread must not.
            options = dataclasses.replace(options, on_divergence="warn")
        self._reporter = reporter = Reporter(
            world, options, sampler.counter, kernel, self._diagnostics
        )
        self._exchange = ExchangeThread(
            world, options, sampler.counter, self._analyzer, reporter, self._diagnostics
        )
        self._stepper = stepper = Stepper(
            sampler, self._exchange, reporter, self._diagnostics, callback
        )
        layout = stepper.check_at_attach()
        if layout and reporter.exporter:
            line = attach_line(world, layout, options.every, kernel, hooked=optimizer is not None)
            topic = "greeting" if layout.entries else "alone"
            self._diagnostics.once(topic, f"{line}; {reporter.exporter.describe()}", logging.INFO)
            for warning in layout.warnings:
                reporter.job_log.warn(warning)
        self._lifetime = _launch(world, self._exchange, reporter, stepper, self._diagnostics)
        if optimizer is not None:
            stepper.follow(optimizer, model)
        weakref.finalize(stepper, self._exchange.stop).atexit = False

    @property
    def reports(self) -> list[Report]:
        """The most recent reports, oldest first."""
        return self._reporter.history.reports()

    @property
    def first_divergence(self) -> Report | None:
        """The earliest divergence by step, anywhere in the job."""
        return self._reporter.history.first_divergence

    @property
    def metrics_url(self) -> str | None:
        """Where this process serves the job's metrics, if it does."""
        return self._reporter.exporter.url if self._reporter.exporter else None

    def metrics(self) -> dict[str, float]:
        """The current state as a flat dict, for TensorBoard or W&B."""
        return flat(self._reporter.state())

    def step(self) -> None:
        """Counts a step that no hook saw. Call it where the replicas should agree."""
        self._stepper.step()

    def flush(self) -> None:
        """Waits for the verdicts on this rank's checks, one `timeout` at most. Not a collective."""
        self._stepper.flush()
        self._stepper.call_back()

    def check(self) -> Report:
        """Compares the replicas now. Every rank must call it."""
        report = self._check(raising=False)
        self._stepper.call_back()
        return report

    def assert_synced(self) -> Report:
        """As `check`, but raises DivergenceError if the replicas differ or cannot be compared."""
        report = self._check(raising=True)
        self._stepper.call_back()
        if report.status in (Status.DIVERGED, Status.INCONCLUSIVE) or report.missing_ranks:
            raise DivergenceError(report)
        return report

    def resync(self, source: int = 0) -> Report:
        """Makes the replicas equal to rank `source`, and checks. Every rank must call it."""
        sampler, size = self._sampler(), self._world.size
        if isinstance(source, bool) or not isinstance(source, numbers.Integral):
            raise TypeError(f"ddpwatch: source must be a global rank; got {source!r:.80}")
        if not 0 <= source < size:
            raise ValueError(f"ddpwatch: source must be a rank from 0 to {size - 1}; got {source}")
        fingerprints.wait_for_devices(devices_of(sampler.tracker.model))
        self._stepper.flush()
        repair.resync(self._world, int(source), sampler.live(), self._optimizer(), self._analyzer)
        report = self._check(raising=False)
        self._reporter.policy.disarm()
        if report.status is Status.DIVERGED:
            raise DivergenceError(report)
        return report

    def detach(self) -> None:
        """Finishes the last checks, within a few seconds, and stops. Reports stay readable."""
        self._lifetime.end()
        self._stepper.call_back()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of whatever holds a monitor, pickled or deep, holds None instead."""
        return type(None), ()

    def _sampler(self) -> Sampler:
        if (sampler := self._stepper.sampler) is None or not self._lifetime.is_ours():
            raise RuntimeError(
                "ddpwatch: this monitor was detached, or its process group was destroyed"
            )
        if self._stepper.calling_back:
            raise RuntimeError(
                "ddpwatch: ranks call on_divergence at different steps, so it cannot start a "
                'collective. Use on_divergence="raise", and call this where you catch the error'
            )
        return sampler

    def _check(self, *, raising: bool) -> Report:
        sampler = self._sampler()
        devices = devices_of(sampler.tracker.model)
        # A GPU that has failed delivers no earlier check either. `read` then raises its error.
        with contextlib.suppress(fingerprints.DeviceError):
            fingerprints.wait_for_devices(devices)
            self._stepper.flush()  # Verdicts build on each other, so the earlier ones come first.

        def read() -> CheckRecords:
            with fingerprints.blaming(devices):
                return self._builder.read(sampler.on_demand(), self._exchange.auto_ignored)

        verdict = check_together(
            open_transport(self._world, None, devices),
            read,
            self._analyzer,
            self._diagnostics,
            lambda verdict: self._reporter.publish(verdict, raising=raising),
        )
        self._reporter.on_blocking_verdict(verdict)
        return verdict.report


def _nothing() -> None:
    return None


def _launch(
    world: World,
    exchange: ExchangeThread,
    reporter: Reporter,
    stepper: Stepper,
    diagnostics: Diagnostics,
) -> Lifetime:
    """Nothing that is registered here may keep the model or the monitor alive."""
    weak_stepper = weakref.ref(stepper)

    def end() -> None:
        with diagnostics.guard(Stage.EXCHANGE):
            if (alive := weak_stepper()) is not None:
                alive.close()
            exchange.join()
        reporter.close()

    def afterwards() -> None:
        reporter.close()
        lifetime.forget()

    lifetime = Lifetime(world, end)
    with diagnostics.guard(Stage.EXCHANGE, "cannot start the background thread"):
        exchange.start(afterwards)
    return lifetime
