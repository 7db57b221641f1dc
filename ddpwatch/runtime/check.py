"""`ddpwatch.check`: one blocking check, without a monitor."""

import dataclasses
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch import fingerprints
from ddpwatch.compat.world import current_world, devices_of
from ddpwatch.core.context import World
from ddpwatch.core.diagnostics import Diagnostics
from ddpwatch.core.options import UNSET, Options, resolve, timeout_from_environment
from ddpwatch.core.report import Cause, Report, Status, Suspect
from ddpwatch.layout import (
    Declared,
    LayoutOverrides,
    LayoutTracker,
    Watchable,
    as_module,
    checked_group,
    declarations,
)
from ddpwatch.layout.tensors import tensor_refs
from ddpwatch.outputs.job_log import log_unless_in_sync
from ddpwatch.outputs.reporter import timestamped
from ddpwatch.runtime.blocking import BlockingCheck
from ddpwatch.sampling.records import CheckRecords, RecordBuilder
from ddpwatch.sampling.sampler import Sampler
from ddpwatch.transport.collectives import open_transport
from ddpwatch.transport.roll_call import roll_call
from ddpwatch.verdict.analyzer import Analyzer
from ddpwatch.verdict.results import GroupState

_NO_HISTORY = Suspect(
    Cause.UNKNOWN,
    "The values differ, and a single comparison cannot tell since when.",
    "Compare again at earlier points, until the code that makes the difference lies between two. "
    "For a model in training, ddpwatch.attach(model, optimizer) names the cause.",
)
_OTHER_VALUES = Suspect(
    Cause.UNKNOWN,
    "The ranks hold different values under these names.",
    "To compare outputs across ranks, give every rank the same batch and the same seed.",
)


def check(
    model_or_named_tensors: Watchable | Iterable[tuple[str, Tensor]],
    *,
    tolerance: float = UNSET,
    ignore: Iterable[str] = UNSET,
    group: "dist.ProcessGroup | None" = None,
    replicas: Declared | None = None,
) -> Report:
    """Compares a model, or tensors by name, across ranks. Every rank of `group` must call it."""
    world, group = current_world(), checked_group(group)
    with roll_call("ddpwatch.check()", world, group, timeout_from_environment()):
        arguments = {"tolerance": tolerance, "ignore": ignore}
        return _check(model_or_named_tensors, arguments, world, group, replicas)


def _check(
    given: object,
    arguments: Mapping[str, object],
    world: World,
    group: dist.ProcessGroup | None,
    replicas: Declared | None,
) -> Report:
    diagnostics = Diagnostics(world.rank)
    try:
        subject, options = _subject(given), resolve(arguments)
        overrides = LayoutOverrides(group, declarations(replicas, world), options.ignore)
        trained = not isinstance(subject, nn.Module) or _has_trained(subject)
    except Exception as error:
        # The other ranks may have been given good arguments, and would wait for this one.
        transport = open_transport(world, group, devices_of(given))
        BlockingCheck(transport, Analyzer(Options()), diagnostics, timestamped).abstain(error)

    devices = devices_of(subject)

    def read() -> CheckRecords:
        tracker = LayoutTracker(subject, world, overrides)
        tracker.find_enclosure()
        with fingerprints.blaming(devices):
            tracker.finish_gather(group)
            snapshot = Sampler(tracker, dict, Options()).on_demand()
            return RecordBuilder(world.host, 1).read(snapshot, frozenset())

    is_model = isinstance(subject, nn.Module)
    # The caller wants to hear of every difference, so no tensor is taken to be rank-local.
    prior = GroupState(compared=True, same_model=not is_model)
    transport = open_transport(world, group, devices)
    analyzer = Analyzer(options, prior)
    blocking = BlockingCheck(transport, analyzer, diagnostics, timestamped, trained=trained)
    report = dataclasses.replace(blocking.run(read).report, every=None, safe_step=None)
    # With no earlier check to go by, only these two causes can be named.
    known = (Cause.INITIAL_STATE, Cause.SINGLE_ELEMENT) if is_model else ()
    if report.status is Status.DIVERGED and report.cause not in known:
        suspect = _NO_HISTORY if is_model else _OTHER_VALUES
        report = dataclasses.replace(report, cause=Cause.UNKNOWN, suspects=(suspect,))
    if transport.rank == transport.root:
        log_unless_in_sync(report)
    return report


def _subject(given: object) -> Watchable:
    if isinstance(given, nn.Module):
        return given
    if isinstance(given, list | tuple) and given and isinstance(given[0], nn.Module):
        return as_module(given)
    expected = 'ddpwatch: check() takes a module or named tensors, such as {"input": x}'
    try:
        if isinstance(given, Tensor | str) or not isinstance(given, Iterable):
            raise TypeError
        pairs = list(given.items() if isinstance(given, Mapping) else given)
        if any(isinstance(pair, Tensor) for pair in pairs):
            raise TypeError
        named = dict(pairs)
    except (TypeError, ValueError):
        raise TypeError(f"{expected}; got {type(given).__name__}") from None
    for name, value in named.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            raise TypeError(f"{expected}; got {name!r:.60}: {type(value).__name__}")
    return named


def _has_trained(model: nn.Module) -> bool:
    refs = tensor_refs(model)
    wrappers = {wrapper for ref in refs for wrapper in ref.wrappers}
    states = (wrapper.reducer_state() for wrapper in wrappers)
    reduced = any(any(state) for state in states if isinstance(state, list))
    return reduced or any(ref.tensor.is_leaf and ref.tensor.grad is not None for ref in refs)
