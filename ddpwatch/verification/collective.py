"""`verify`. Whatever goes wrong on one rank, it still takes part, so that no other waits."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddpwatch.checkpoints.checkpoint import Source
from ddpwatch.checkpoints.errors import CheckpointError
from ddpwatch.compat.world import current_world, devices_of, members_of
from ddpwatch.core import codec
from ddpwatch.core.log import log
from ddpwatch.core.options import UNSET, resolve, timeout_from_environment
from ddpwatch.core.report import Report, Status
from ddpwatch.core.text import describe_error
from ddpwatch.fingerprints import DeviceError, blaming
from ddpwatch.layout import checked_group
from ddpwatch.layout.model_tensors import ModelTensor
from ddpwatch.layout.named_tensors import Subject, held_tensors
from ddpwatch.layout.optimizer_state import WithState, require_optimizers
from ddpwatch.manifests.contributions import contributions
from ddpwatch.manifests.records import Contribution
from ddpwatch.manifests.rounds import whole_tensors
from ddpwatch.outputs.job_log import log_unless_in_sync
from ddpwatch.transport.collectives import CollectiveTransport, open_transport
from ddpwatch.transport.roll_call import roll_call
from ddpwatch.verification.by_fingerprints import (
    ByFingerprints,
    leftover_requests,
    requests,
    saved_alike,
)
from ddpwatch.verification.leftovers import Leftovers, Matcher, by_values, leftovers
from ddpwatch.verification.loader import PretrainedLoader
from ddpwatch.verification.local import Judge, RankComparison
from ddpwatch.verification.pairing import RankPairs, align, pair
from ddpwatch.verification.records import JobAnswer, RankAnswer
from ddpwatch.verification.reference import Reference
from ddpwatch.verification.values import ByValues, equal_keys
from ddpwatch.verification.verdict import answer

_MISMATCH_BUDGET = 200_000
"""Every rank receives what all of them send, so in a larger job each tells less."""
_MIN_MISMATCHES = 16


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
    world, group = current_world(), checked_group(group)
    with roll_call("ddpwatch.verify()", world, group, timeout_from_environment()), torch.no_grad():
        try:
            patterns = resolve({"ignore": ignore}).ignore
            weights = held_tensors(model, members_of(group))
            require_optimizers(optimizer)
            loader = PretrainedLoader.of(model)
        except Exception as error:
            transport = open_transport(world, group, devices_of(model))
            _exchange_results(transport, RankAnswer(transport.rank, failure=describe_error(error)))
            raise
        devices = list(dict.fromkeys(each.data.device for each in weights))
        transport = open_transport(world, group, devices)
        call = _Call(transport, devices, world.host, patterns, strict=strict)
        return call.run(weights, optimizer, path_or_state_dict, loader)


class _Call:
    """One rank's part in one call."""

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
        host: str,
        ignore: Sequence[str],
        *,
        strict: bool,
    ) -> None:
        self._transport, self._devices, self._host = transport, devices, host
        self._ignore, self._strict = ignore, strict

    def run(
        self,
        weights: list[ModelTensor],
        optimizer: Any,
        source: Source,
        loader: PretrainedLoader | None,
    ) -> Report:
        report = self._together(lambda: self._begin(weights, optimizer, source, loader))
        report = report or self._together(self._pair_with_manifest)
        report = report or self._together(self._against_manifest)
        assert report is not None
        if self._transport.rank == self._transport.root:
            log_unless_in_sync(report)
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
            return self._judged(ByValues(reference, self._paired.pairs))
        self._pieces = contributions(leftover_requests(reference, self._leftovers))
        return RankAnswer(self._transport.rank, has_manifest=True)

    def _pair_with_manifest(self) -> RankAnswer:
        wholes, rank = whole_tensors(self._transport, self._pieces), self._transport.rank
        self._pair_leftovers(functools.partial(saved_alike, self._reference, wholes))
        self._pieces = contributions(requests(self._reference, self._paired.pairs))
        return RankAnswer(rank, has_manifest=True)

    def _against_manifest(self) -> RankAnswer:
        wholes, rank = whole_tensors(self._transport, self._pieces), self._transport.rank
        return self._judged(ByFingerprints(self._reference, wholes, rank))

    def _pair_leftovers(self, matcher: Matcher) -> None:
        renames = by_values(self._leftovers, matcher)
        if renames.names:
            self._reference.rename(renames.names)
            self._paired = pair(self._held, self._reference, self._ignore)
        self._comparison = RankComparison(
            self._reference, self._paired, renames.unproven, self._ignore, strict=self._strict
        )

    def _judged(self, judge: Judge) -> RankAnswer:
        limit = max(_MIN_MISMATCHES, _MISMATCH_BUDGET // len(self._transport.ranks))
        result = self._comparison.result(judge, self._host, limit)
        return RankAnswer(self._transport.rank, result)

    def _together(self, work: Callable[[], RankAnswer]) -> Report | None:
        """None if every rank has a manifest, and has yet to compare with it."""
        transport, cause = self._transport, None
        try:
            with blaming(self._devices):
                own = work()
        except DeviceError as error:
            _exchange_results(transport, RankAnswer(transport.rank, failure=describe_error(error)))
            raise
        except CheckpointError as error:
            cause, own = error.__cause__, RankAnswer(transport.rank, unreadable=str(error))
        except Exception as error:
            log.debug("ddpwatch: traceback of the fault in verify()", exc_info=error)
            own = RankAnswer(transport.rank, failure=describe_error(error))
        agreed = _exchange_results(transport, own)
        if agreed.unreadable:
            raise CheckpointError(agreed.unreadable) from cause
        return agreed.report


def _exchange_results(transport: CollectiveTransport, rank_answer: RankAnswer) -> JobAnswer:
    gathered, data = transport.gather(codec.encode(rank_answer)), b""
    if transport.rank == transport.root:
        try:
            data = codec.encode(answer([codec.decode(RankAnswer, each) for each in gathered]))
        except Exception as error:
            log.debug("ddpwatch: traceback of the fault in verify()", exc_info=error)
            warnings = (
                f"rank {transport.root} could not judge the results: {describe_error(error)}",
            )
            report = Report(
                Status.INCONCLUSIVE,
                step=0,
                warnings=warnings,
                checkpoint="the checkpoint",
                time=time.time(),
            )
            data = codec.encode(JobAnswer(report))
    return codec.decode(JobAnswer, transport.broadcast(data, transport.root))
