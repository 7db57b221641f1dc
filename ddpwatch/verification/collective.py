"""`verify`. Whatever goes wrong on one rank, it still takes part, so that no other waits."""

import time
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn

from ddpwatch.checkpoints.checkpoint import Source
from ddpwatch.checkpoints.errors import CheckpointError
from ddpwatch.compat.world import current_world
from ddpwatch.core import codec
from ddpwatch.core.diagnostics import log
from ddpwatch.core.options import UNSET, resolve
from ddpwatch.core.report import Report, Status
from ddpwatch.core.text import first_line, printable
from ddpwatch.fingerprints import DeviceError, blaming
from ddpwatch.layout import checked_group, require_module
from ddpwatch.outputs.job_log import log_if_amiss
from ddpwatch.transport.collectives import Channel, devices_of, open_channel
from ddpwatch.verification.local import audit
from ddpwatch.verification.records import Answer, Testimony
from ddpwatch.verification.verdict import answer

_MISMATCH_BUDGET = 200_000
"""Every rank receives what all of them send, so in a larger job each tells less."""
_MIN_MISMATCHES = 16


def verify(
    model: nn.Module,
    path_or_state_dict: Source,
    *,
    ignore: Iterable[str] = UNSET,
    group: "dist.ProcessGroup | None" = None,
) -> Report:
    """Tells whether the model holds the checkpoint's values. Every rank of `group` must call it.

    The findings name the tensors, and their cohorts the ranks, that do not. If any rank cannot
    read the checkpoint, all raise CheckpointError. docs/checkpoints.md has recipes.
    """
    world = current_world()
    devices = devices_of(model)
    channel = open_channel(world, checked_group(group), devices)
    try:
        patterns = resolve({"ignore": ignore}).ignore
        require_module(model)
    except Exception as error:
        _confer(channel, Testimony(channel.rank, failure=_describe(error)))
        raise
    limit = max(_MIN_MISMATCHES, _MISMATCH_BUDGET // len(channel.ranks))
    cause = None
    try:
        with torch.no_grad(), blaming(devices):
            own = audit(model, path_or_state_dict, patterns, world.host, limit)
        testimony = Testimony(channel.rank, own)
    except DeviceError as error:
        _confer(channel, Testimony(channel.rank, failure=_describe(error)))
        raise
    except CheckpointError as error:
        cause, testimony = error.__cause__, Testimony(channel.rank, unreadable=str(error))
    except Exception as error:
        log.debug("ddpwatch: traceback of the fault in verify()", exc_info=error)
        testimony = Testimony(channel.rank, failure=_describe(error))
    agreed = _confer(channel, testimony)
    if agreed.report is None:
        raise CheckpointError(agreed.unreadable) from cause
    if channel.rank == channel.root:
        log_if_amiss(agreed.report)
    return agreed.report


def _confer(channel: Channel, testimony: Testimony) -> Answer:
    gathered, data = channel.gather(codec.encode(testimony)), b""
    if channel.rank == channel.root:
        try:
            data = codec.encode(answer([codec.decode(Testimony, each) for each in gathered]))
        except Exception as error:
            log.debug("ddpwatch: traceback of the fault in verify()", exc_info=error)
            warnings = (f"rank {channel.root} could not judge the results: {_describe(error)}",)
            report = Report(
                Status.INCONCLUSIVE,
                step=0,
                warnings=warnings,
                checkpoint="the checkpoint",
                time=time.time(),
            )
            data = codec.encode(Answer(report))
    return codec.decode(Answer, channel.broadcast(data, channel.root))


def _describe(error: Exception) -> str:
    reason = first_line(error).removeprefix("ddpwatch: ")
    return f"{type(error).__name__}: {printable(reason, 300)}"
