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
from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.core.options import UNSET, Options, resolve
from ddpwatch.core.report import DivergenceError, Report, Status
from ddpwatch.exchange.thread import Exchange
from ddpwatch.layout import Declared, Surveyor, Wishes, checked_group, declarations, require_module
from ddpwatch.outputs.attach_line import greeting
from ddpwatch.outputs.metrics import flat
from ddpwatch.outputs.reporter import Desk
from ddpwatch.runtime import hooks
from ddpwatch.runtime.blocking import check_together
from ddpwatch.runtime.lifetime import Lifetime
from ddpwatch.runtime.stepper import Stepper
from ddpwatch.sampling.record_builder import Reader, Reading
from ddpwatch.sampling.sampler import Sampler
from ddpwatch.transport.collectives import devices_of, open_channel
from ddpwatch.verdict.analyzer import Bench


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
    wishes = Wishes(checked_group(group), declarations(replicas, world), options.ignore)
    hooked = None if optimizer is None else hooks.hookable(optimizer)
    return Monitor(model, hooked, options, world, wishes)


class Monitor:
    """Made by `attach`. Watching goes on for as long as this or the optimizer lives."""

    def __init__(
        self, model: nn.Module, optimizer: Any, options: Options, world: World, wishes: Wishes
    ) -> None:
        self._world, self._journal = world, Journal(world.rank)
        self._optimizer = _nothing if optimizer is None else weakref.ref(optimizer)
        self._reader = Reader(world.host, options.every)
        self._bench = Bench(options.tolerance)
        sampler = Sampler(Surveyor(model, world, wishes), self._optimizer, options)
        kernel = fingerprints.prepare(devices_of(model))
        callback = options.on_divergence if callable(options.on_divergence) else None
        if callback:  # It may hold the whole trainer, which the background thread must not.
            options = dataclasses.replace(options, on_divergence="warn")
        self._desk = desk = Desk(world, options, sampler.progress, kernel, self._journal)
        self._exchange = Exchange(
            world, options, sampler.progress, self._bench, desk, self._journal
        )
        self._stepper = stepper = Stepper(sampler, self._exchange, desk, self._journal, callback)
        layout = stepper.check_at_attach()
        if layout and desk.exporter:
            line = greeting(world, layout, options.every, kernel, hooked=optimizer is not None)
            topic = "greeting" if layout.entries else "alone"
            self._journal.once(topic, f"{line}; {desk.exporter.describe()}", logging.INFO)
            for warning in layout.warnings:
                desk.announcer.warn(warning)
        self._lifetime = _launch(world, self._exchange, desk, stepper, self._journal)
        if optimizer is not None:
            stepper.follow(optimizer, model)
        weakref.finalize(stepper, self._exchange.stop).atexit = False

    @property
    def reports(self) -> list[Report]:
        """The most recent reports, oldest first."""
        return self._desk.history.reports()

    @property
    def first_divergence(self) -> Report | None:
        """The earliest divergence by step, anywhere in the job."""
        return self._desk.history.first_divergence

    @property
    def metrics_url(self) -> str | None:
        """Where this process serves the job's metrics, if it does."""
        return self._desk.exporter.url if self._desk.exporter else None

    def metrics(self) -> dict[str, float]:
        """The current state as a flat dict, for TensorBoard or W&B."""
        return flat(self._desk.state())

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
        fingerprints.wait_for_devices(devices_of(sampler.surveyor.model))
        self._stepper.flush()
        repair.resync(self._world, int(source), sampler.survey(), self._optimizer(), self._bench)
        report = self._check(raising=False)
        self._desk.policy.disarm()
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
        devices = devices_of(sampler.surveyor.model)
        # A GPU that has failed delivers no earlier check either. `read` then raises its error.
        with contextlib.suppress(fingerprints.DeviceError):
            fingerprints.wait_for_devices(devices)
            self._stepper.flush()  # Verdicts build on each other, so the earlier ones come first.

        def read() -> Reading:
            with fingerprints.blaming(devices):
                return self._reader.read(sampler.on_demand(), self._exchange.excused)

        ruling = check_together(
            open_channel(self._world, None, devices),
            read,
            self._bench,
            self._journal,
            lambda ruling: self._desk.proclaim(ruling, raising=raising),
        )
        self._desk.hear_directly(ruling)
        return ruling.report


def _nothing() -> None:
    return None


def _launch(
    world: World, exchange: Exchange, desk: Desk, stepper: Stepper, journal: Journal
) -> Lifetime:
    """Nothing that is registered here may keep the model or the monitor alive."""
    weak_stepper = weakref.ref(stepper)

    def end() -> None:
        with journal.guard(Stage.EXCHANGE):
            if (alive := weak_stepper()) is not None:
                alive.close()
            exchange.join()
        desk.close()

    def afterwards() -> None:
        desk.close()
        lifetime.forget()

    lifetime = Lifetime(world, end)
    with journal.guard(Stage.EXCHANGE, "cannot start the background thread"):
        exchange.start(afterwards)
    return lifetime
