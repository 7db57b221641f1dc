"""`verify`: every rank compares its tensors with a file, and all get one report."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddpwatch.checkpoints.checkpoint import Source
from ddpwatch.checkpoints.errors import CheckpointError
from ddpwatch.compat import internals
from ddpwatch.compat.optimizers import trainers_of
from ddpwatch.compat.world import current_world, devices_of, members_of, with_device
from ddpwatch.core import codec
from ddpwatch.core.context import World
from ddpwatch.core.log import log
from ddpwatch.core.options import UNSET, resolve, timeout_from_environment
from ddpwatch.core.records import RankInfo
from ddpwatch.core.report import Report, Status
from ddpwatch.fingerprints import DeviceError, raise_if_gpu_failed
from ddpwatch.layout import checked_group
from ddpwatch.layout.model_tensors import ModelTensor, Subject, held_tensors, models_in
from ddpwatch.layout.optimizer_state import WithState, require_optimizers
from ddpwatch.layout.ties import broken_ties, declared_ties
from ddpwatch.manifests.assembly import Contribution, WholeTensor
from ddpwatch.manifests.collective import whole_tensors
from ddpwatch.manifests.contributions import contributions
from ddpwatch.outputs.job_log import log_unless_in_sync
from ddpwatch.sampling.probes.masters import MasterReading
from ddpwatch.transport.collectives import CollectiveTransport, open_transport
from ddpwatch.transport.roll_call import roll_call
from ddpwatch.transport.together import Gathered, RankFailedError, failing, together
from ddpwatch.verification.comparison import (
    ByFingerprints,
    ByValues,
    Judge,
    RankComparison,
    equal_keys,
    leftover_requests,
    requests,
    saved_alike,
)
from ddpwatch.verification.loader import PretrainedLoader
from ddpwatch.verification.pairing import (
    Leftovers,
    Matcher,
    RankPairs,
    Reference,
    align,
    by_values,
    leftovers,
    pair,
)
from ddpwatch.verification.records import JobAnswer, RankAnswer
from ddpwatch.verification.verdict import answer

_DIFFERENCE_BUDGET = 200_000
"""Every rank receives what all of them send, so in a larger job each lists fewer."""
_MIN_DIFFERENCES = 16


def verify(
    model: Subject,
    path_or_state_dict: Source,
    *,
    optimizer: Any = None,
    strict: bool = False,
    ignore: Iterable[str] = UNSET,
    group: "dist.ProcessGroup | None" = None,
) -> Report:
    """Tells whether the model holds the values of a checkpoint or a manifest.

    Every rank of `group` must call it. The findings name the tensors, and their cohorts the ranks,
    that do not. With `strict` or a manifest, a tensor that either side lacks is a finding too. If
    any rank cannot read the file, all raise CheckpointError. docs/checkpoints.md has recipes.
    """
    report = verify_silently(model, path_or_state_dict, optimizer, strict, ignore, group)
    if current_world().rank == min(members_of(checked_group(group))):
        log_unless_in_sync(report)
    return report


def verify_silently(
    model: Subject,
    source: Source,
    optimizer: Any,
    strict: bool,
    ignore: Iterable[str],
    group: "dist.ProcessGroup | None",
) -> Report:
    """Like `verify`, for a caller that logs the report itself."""
    world, group = current_world(), checked_group(group)
    with roll_call("ddpwatch.verify()", world, group, timeout_from_environment()), torch.no_grad():
        try:
            patterns = resolve({"ignore": ignore}).ignore
            weights = held_tensors(model, members_of(group))
            require_optimizers(optimizer)
            loader = PretrainedLoader.of(model)
            hazards = functools.partial(_hazards, model, weights, optimizer, patterns)
        except Exception as error:
            _agree(_meet(world, group, devices_of(model)), failing(error), lambda _: None)
            raise
        devices = list(dict.fromkeys(each.data.device for each in weights))
        transport = _meet(world, group, devices)
        call = _Call(
            transport, devices, with_device(world, model), patterns, hazards, strict=strict
        )
        return call.run(weights, optimizer, source, loader)


def _meet(
    world: World, group: "dist.ProcessGroup | None", devices: Sequence[torch.device]
) -> CollectiveTransport:
    """Waits for every rank, since a slower one may still be writing the file."""
    transport = open_transport(world, group, devices)
    together(transport, bytes, lambda _: b"")
    return transport


def _hazards(
    subject: Subject,
    weights: list[ModelTensor],
    optimizer: Any,
    ignore: Sequence[str],
    info: RankInfo,
) -> RankInfo:
    """Adds what will spoil training although the weights were loaded correctly."""
    models = list(models_in(subject))
    ties = [tie for model, start in models for tie in declared_ties(model, start)]
    wanted = (each for each in weights if not any(map(each.matches, ignore)))
    broken = broken_ties(ties, ((each.names, each, each.data) for each in wanted))
    whole = internals.module_dict({str(at): model for at, (model, _) in enumerate(models)})
    optimizers = require_optimizers(optimizer)
    if models and not optimizers:
        optimizers = [each.optimizer for each in trainers_of(whole)]
    stale = MasterReading(weights, optimizers, ignore).problems() if optimizers else ()
    return dataclasses.replace(info, warnings=(*broken, *info.warnings), problems=stale)


class _Call:
    """One rank's part in one call. A checkpoint takes one step, and a manifest three."""

    _reference: Reference
    _held: WithState
    _paired: RankPairs
    _leftovers: list[Leftovers]
    _pieces: list[Contribution]
    _comparison: RankComparison

    def __init__(
        self,
        transport: CollectiveTransport,
        devices: list[torch.device],
        world: World,
        ignore: Sequence[str],
        add_hazards: Callable[[RankInfo], RankInfo],
        *,
        strict: bool,
    ) -> None:
        self._transport, self._devices, self._world = transport, devices, world
        self._ignore, self._add_hazards, self._strict = ignore, add_hazards, strict

    def run(
        self,
        weights: list[ModelTensor],
        optimizer: Any,
        source: Source,
        loader: PretrainedLoader | None,
    ) -> Report:
        report = self._step(lambda: self._begin(weights, optimizer, source, loader))
        report = report or self._step(self._pair_with_manifest)
        report = report or self._step(self._against_manifest)
        assert report is not None
        return report

    def _begin(
        self,
        weights: list[ModelTensor],
        optimizer: Any,
        source: Source,
        loader: PretrainedLoader | None,
    ) -> RankAnswer:
        reference = self._reference = Reference(source, loader)
        self._held = align(weights, optimizer, reference)
        self._paired = pair(self._held, reference, self._ignore)
        self._leftovers = leftovers(self._paired, reference)
        if not reference.is_manifest:
            self._pair_leftovers(functools.partial(equal_keys, reference))
            return self._compare_with(ByValues(reference, self._paired.pairs))
        self._pieces = contributions(leftover_requests(reference, self._leftovers))
        return RankAnswer(self._transport.rank, has_manifest=True)

    def _pair_with_manifest(self) -> RankAnswer:
        wholes, rank = self._whole_tensors(), self._transport.rank
        self._pair_leftovers(functools.partial(saved_alike, self._reference, wholes))
        self._pieces = contributions(requests(self._reference, self._paired.pairs))
        return RankAnswer(rank, has_manifest=True)

    def _against_manifest(self) -> RankAnswer:
        wholes, rank = self._whole_tensors(), self._transport.rank
        return self._compare_with(ByFingerprints(self._reference, wholes, rank))

    def _whole_tensors(self) -> dict[str, WholeTensor]:
        """A collective, so it must come first in a step, before anything that can fail."""
        return whole_tensors(self._transport, lambda: self._pieces)

    def _pair_leftovers(self, matcher: Matcher) -> None:
        renames = by_values(self._leftovers, matcher)
        if renames.names:
            self._reference.rename(renames.names)
            self._paired = pair(self._held, self._reference, self._ignore)
        self._comparison = RankComparison(
            self._reference, self._paired, renames.unproven, self._ignore, strict=self._strict
        )

    def _compare_with(self, judge: Judge) -> RankAnswer:
        limit = max(_MIN_DIFFERENCES, _DIFFERENCE_BUDGET // len(self._transport.ranks))
        result = self._comparison.result(judge, self._world, limit)
        result = dataclasses.replace(result, info=self._add_hazards(result.info))
        return RankAnswer(self._transport.rank, result)

    def _step(self, work: Callable[[], RankAnswer]) -> Report | None:
        """Returns None if every rank has a manifest, and has yet to compare with it."""
        errors: list[Exception] = []

        def own_answer() -> bytes:
            try:
                with raise_if_gpu_failed(self._devices):
                    return codec.encode(work())
            except CheckpointError as error:
                errors.append(error)
                return codec.encode(RankAnswer(self._transport.rank, unreadable=str(error)))

        agreed = _agree(self._transport, own_answer, errors.append)
        cause = None
        for error in errors:
            if isinstance(error, DeviceError):
                raise error
            if isinstance(error, CheckpointError):
                cause = error.__cause__
            else:
                log.debug("ddpwatch: traceback of the fault in verify()", exc_info=error)
        if agreed.unreadable:
            raise CheckpointError(agreed.unreadable) from cause
        return agreed.report


def _agree(
    transport: CollectiveTransport,
    own_answer: Callable[[], bytes],
    on_error: Callable[[Exception], object],
) -> JobAnswer:
    """Makes one answer of those of all ranks. An error on any rank becomes part of the report."""

    def combine(gathered: Gathered) -> bytes:
        answers = [codec.decode(RankAnswer, data) for data in gathered.results.values()]
        answers += [RankAnswer(rank, failure=cause) for rank, cause in gathered.errors.items()]
        return codec.encode(answer(sorted(answers, key=lambda each: each.rank)))

    try:
        agreed = together(transport, own_answer, combine, on_error=on_error)
    except RankFailedError as error:
        warnings = (f"rank {transport.root} could not judge the results: {error}",)
        report = Report(Status.INCONCLUSIVE, 0, warnings=warnings, checkpoint="the checkpoint")
        # The root sets the time, so that all ranks return equal reports.
        own = codec.encode(JobAnswer(dataclasses.replace(report, time=time.time())))
        agreed = together(transport, bytes, lambda _: own, senders=())
    return codec.decode(JobAnswer, agreed)
