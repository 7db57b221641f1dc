"""`verify`. Whatever goes wrong on one rank, it still takes part, so that no other waits."""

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
from ddpwatch.layout.optimizer_state import require_optimizers
from ddpwatch.manifests.contributions import contributions
from ddpwatch.manifests.records import Contribution
from ddpwatch.manifests.rounds import whole_tensors
from ddpwatch.outputs.job_log import log_unless_in_sync
from ddpwatch.transport.collectives import CollectiveTransport, open_transport
from ddpwatch.transport.roll_call import roll_call
from ddpwatch.verification.by_fingerprints import ByFingerprints, requests
from ddpwatch.verification.local import Judge, RankComparison
from ddpwatch.verification.pairing import pair
from ddpwatch.verification.records import JobAnswer, RankAnswer
from ddpwatch.verification.reference import Reference
from ddpwatch.verification.values import ByValues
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
        except Exception as error:
            transport = open_transport(world, group, devices_of(model))
            _exchange_results(transport, RankAnswer(transport.rank, failure=describe_error(error)))
            raise
        devices = list(dict.fromkeys(each.data.device for each in weights))
        call = _Call(open_transport(world, group, devices), devices, world.host, optimizer)
        return call.run(weights, path_or_state_dict, patterns, strict=strict)


class _Call:
    """One rank's part in one call."""

    _comparison: RankComparison
    _pieces: list[Contribution]

    def __init__(
        self, transport: CollectiveTransport, devices: list[torch.device], host: str, optimizer: Any
    ) -> None:
        self._transport, self._devices, self._host = transport, devices, host
        self._optimizer = optimizer

    def run(
        self, weights: list[ModelTensor], source: Source, ignore: Sequence[str], *, strict: bool
    ) -> Report:
        report = self._together(lambda: self._begin(weights, source, ignore, strict))
        report = report or self._together(self._against_manifest)
        assert report is not None
        if self._transport.rank == self._transport.root:
            log_unless_in_sync(report)
        return report

    def _begin(
        self, weights: list[ModelTensor], source: Source, ignore: Sequence[str], strict: bool
    ) -> RankAnswer:
        reference = Reference(source)
        paired = pair(weights, self._optimizer, reference, ignore)
        self._comparison = RankComparison(reference, paired, ignore, strict=strict)
        if not reference.is_manifest:
            return self._judged(ByValues(reference, paired.pairs))
        self._pieces = contributions(requests(reference, paired.pairs))
        return RankAnswer(self._transport.rank, has_manifest=True)

    def _against_manifest(self) -> RankAnswer:
        wholes, rank = whole_tensors(self._transport, self._pieces), self._transport.rank
        return self._judged(ByFingerprints(self._comparison.reference, wholes, rank))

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
