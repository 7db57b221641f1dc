"""`attach`, and the monitor that wires the stages together."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from ddpwatch import fingerprints, repair
from ddpwatch.compat.world import current_world, devices_of, under_torchft, with_device
from ddpwatch.core import environment
from ddpwatch.core.context import Diagnostics, MonitorContext, Stage, attach_listeners
from ddpwatch.core.environment import DISABLED_NOTICE, announce_disabled
from ddpwatch.core.options import UNSET, misspelt_variables
from ddpwatch.core.report import DivergenceError, Report, Status
from ddpwatch.exchange.thread import ExchangeThread
from ddpwatch.guard import SaveGuard
from ddpwatch.layout import Declared, LayoutTracker
from ddpwatch.outputs.job_log import attach_line
from ddpwatch.outputs.metrics import flat
from ddpwatch.outputs.reporter import Reporter
from ddpwatch.outputs.state import IDLE
from ddpwatch.runtime import succession
from ddpwatch.runtime.attach_spec import AttachSpec
from ddpwatch.runtime.averagers import ScriptAveragers
from ddpwatch.runtime.calls import MonitorCalls
from ddpwatch.runtime.engines import Engines, count_manual_step
from ddpwatch.runtime.graphs import Graphs
from ddpwatch.runtime.lifetime import Lifetime
from ddpwatch.runtime.optimizers import WatchedOptimizers
from ddpwatch.runtime.outstanding import OutstandingChecks
from ddpwatch.runtime.stepper import Stepper
from ddpwatch.sampling.sampler import Sampler
from ddpwatch.verdict.analyzer import Analyzer
from ddpwatch.verdict.results import GroupState

_UNDATED = "cannot compare the step histories"


def attach(
    model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module],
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
    start_step: int | None = UNSET,
    history: bool = UNSET,
    compute_checks: str = UNSET,
) -> "Monitor":
    """Watches the model's replicas from now on. Call it on every rank, after wrapping the model.

    Checks run now, after the first step and at each multiple of `every` (100). With
    `optimizer=None`, steps are counted by `Monitor.step`. An option that is left out is taken
    from its DDPWATCH_* environment variable. docs/api.md describes them all.
    """
    if environment.disabled():
        return DisabledMonitor()
    return Monitor(AttachSpec.from_arguments(locals()))


class Monitor:
    """Made by `attach`. Watching goes on for as long as this or the optimizer lives."""

    def __init__(self, spec: AttachSpec) -> None:
        launched, options = spec.mid_step is not None, spec.options
        world = with_device(current_world(), spec.model)
        for listener in attach_listeners:
            listener(launched)
        succession.before_attach(spec.optimizers)
        callback = options.on_divergence if callable(options.on_divergence) else None
        if callback:  # It may hold the whole trainer, which the background threads must not.
            options = dataclasses.replace(options, on_divergence="warn")
        self._context = context = MonitorContext(world, options, Diagnostics(world.rank))
        optimizers = WatchedOptimizers(spec.optimizers)
        tracker = LayoutTracker(spec.model, world, spec.overrides)
        sampler = Sampler(tracker, optimizers.named, options, context.diagnostics)
        kernel, counter = fingerprints.prepare(devices_of(spec.model)), sampler.counter
        self._reporter = reporter = Reporter(context, counter, kernel)
        guard = functools.partial(context.diagnostics.guard, Stage.VERDICT, _UNDATED)
        prior = GroupState(after_forward=bool(spec.mid_step and spec.mid_step.after_backward))
        analyzer = Analyzer(options, prior, reporter.numbering.shown, guard)
        self._exchange = exchange = ExchangeThread(context, counter, analyzer, reporter)

        def report_timeout(step: int) -> None:
            reporter.on_timeout(step, exchange.timeout_reason(step))

        queues, diagnostics = exchange.loop.worker.queues, context.diagnostics
        counter.backward.on_change = queues.wake
        counter.backward.on_fault = functools.partial(diagnostics.fault, Stage.LAYOUT)
        checks = OutstandingChecks(context, queues, counter, report_timeout)
        stepper = Stepper(sampler, optimizers, checks, reporter, diagnostics, callback)
        self._stepper = stepper
        self._calls = MonitorCalls(context, stepper, analyzer, exchange.loop.worker)
        self._guard = SaveGuard([self._calls])
        layout = stepper.check_at_attach()
        if layout and spec.mid_step:
            sampler.backdate(spec.mid_step)
        if layout and reporter.exporter:
            line = attach_line(world, layout, options.every, kernel, bool(spec.optimizers))
            line = f"{line}; {reporter.exporter.describe()}"
            reporter.job_log.attached(layout, line, under_torchft=under_torchft())
        for warning in misspelt_variables() if reporter.exporter else ():
            diagnostics.once(warning, warning)
        self._lifetime = Lifetime(context, exchange, reporter, stepper)
        for number, optimizer in optimizers.numbered().items():
            stepper.hook(number, optimizer)
        stepper.on_captured_step = Graphs(stepper).note_captured_step
        stepper.sources.append(ScriptAveragers(stepper))
        if tracker.engines:
            stepper.sources.append(Engines(stepper, tracker))
        if spec.optimizers and not launched:  # `ddpwatch run` attaches to each new optimizer.
            stepper.sources.append(succession.Succession(stepper, self, self._lifetime.end))

    @property
    def reports(self) -> list[Report]:
        """The most recent reports, oldest first."""
        return list(self._reporter.history.reports)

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
        count_manual_step(self._stepper)

    def flush(self) -> None:
        """Waits for the verdicts on this rank's checks, one `timeout` at most. Not a collective."""
        self._stepper.send_alarm()
        self._stepper.flush()
        self._stepper.call_back()

    def check(self) -> Report:
        """Compares the replicas now. Every rank must call it."""
        with self._calls.roll_call("monitor.check()"):
            report = self._calls.check().report
        self._stepper.call_back()
        return report

    def assert_synced(self) -> Report:
        """As `check`, but raises DivergenceError if the replicas differ or cannot be compared."""
        with self._calls.roll_call("monitor.assert_synced()"):
            report = self._calls.check(lambda found: found.status is Status.DIVERGED).report
        self._stepper.call_back()
        if report.status in (Status.DIVERGED, Status.INCONCLUSIVE) or report.missing_ranks:
            raise DivergenceError(report)
        return report

    def resync(self, source: int = 0) -> Report:
        """Makes the replicas equal to rank `source`, and checks. Every rank must call it."""
        with self._calls.roll_call("monitor.resync()"):
            report, layout = self._calls.resync(source)
        if left := repair.beyond_repair(layout):
            report = dataclasses.replace(report, warnings=(left, *report.warnings))
            if self._context.world.rank == 0:
                self._context.diagnostics.once("beyond repair", left)
        if report.status is Status.DIVERGED:
            raise DivergenceError(report)
        return report

    @contextlib.contextmanager
    def checkpoint(self, path: str | os.PathLike[str], *, optimizer: bool = True) -> Iterator[None]:
        """Checks the weights, lets the block save them to `path`, and then writes the manifest.

        Every rank must enter it. `path` is a file or a folder. Pass `optimizer=False` if the block
        saves the weights alone. Under "raise", a fault raises before the block runs.
        """
        checkpoint = _checked_path(path)
        self._calls.leave_default_group()
        self._guard.check()
        with self._guard.saving(checkpoint, optimizer=optimizer):
            yield

    def verify_resume(self, path: str | os.PathLike[str]) -> Report:
        """Compares the job with the manifest of the checkpoint that it has just loaded.

        Every rank must call it. A difference is a fault, and so is a checkpoint saved during one.
        """
        with self._calls.roll_call("monitor.verify_resume()"):
            return self._guard.verify_resume(_checked_path(path))

    def detach(self) -> None:
        """Finishes the last checks, within a few seconds, and stops. Reports stay readable."""
        self._lifetime.end()
        self._guard.delete_orphans()
        self._stepper.call_back()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of whatever holds a monitor, pickled or deep, holds None instead."""
        return type(None), ()

    def _note_trainer_step(self, step: int) -> None:
        if sampler := self._stepper.sampler:
            self._reporter.numbering.note(sampler.counter.steps, step)


def _checked_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"ddpwatch: path must name the checkpoint's file or folder; got {path!r:.80}"
        )
    if not (text := os.fsdecode(path)):
        raise ValueError("ddpwatch: the checkpoint's path is empty")
    return text


class DisabledMonitor(Monitor):
    """What `attach` returns under DDPWATCH_DISABLE. It has no hook, thread or collective."""

    def __init__(self) -> None:
        world = current_world()
        if world.rank == 0 and (world.initialized or environment.is_first_rank()):
            announce_disabled()

    @property
    def reports(self) -> list[Report]:
        return []

    @property
    def first_divergence(self) -> None:
        return None

    @property
    def metrics_url(self) -> None:
        return None

    def metrics(self) -> dict[str, float]:
        return flat(IDLE)

    def step(self) -> None:
        pass

    flush = detach = step

    def check(self) -> Report:
        return Report(Status.NOTHING_TO_COMPARE, 0, warnings=(DISABLED_NOTICE,), coverage=0.0)

    assert_synced = check

    def resync(self, source: int = 0) -> Report:
        return self.check()

    @contextlib.contextmanager
    def checkpoint(self, path: str | os.PathLike[str], *, optimizer: bool = True) -> Iterator[None]:
        yield

    def verify_resume(self, path: str | os.PathLike[str]) -> Report:
        return self.check()
