"""Compares a job that has just resumed with the manifest of its checkpoint."""

import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ddpwatch.checkpoints import CheckpointError, Manifest
from ddpwatch.checkpoints.manifest import as_text, extras_of, parse_manifest
from ddpwatch.checkpoints.saves import SaveRecord, find_manifest, local_path
from ddpwatch.core.report import RESOLUTION, FaultKind, Report, Status, headline
from ddpwatch.core.text import is_state, printable
from ddpwatch.layout.model_tensors import Subject
from ddpwatch.outputs.job_log import log_unless_in_sync
from ddpwatch.runtime.calls import MonitorCalls
from ddpwatch.transport.together import together
from ddpwatch.verification.collective import verify_silently


def verify_resume(
    monitors: Sequence[MonitorCalls],
    model: Subject,
    optimizers: list[Any],
    checkpoint: str,
    *,
    has_manifest: bool,
) -> Report:
    """A collective. It logs the result, except for a fault, which the caller must announce."""
    first = monitors[0]
    context, is_rank_0 = first.context, first.context.world.rank == 0
    load = functools.partial(_load, checkpoint, has_manifest=has_manifest)
    found = json.loads(together(first.transport(), bytes, lambda _: load(), senders=()))
    if isinstance(found, str):
        return _not_verified(first, checkpoint, found)
    manifest = parse_manifest(found, checkpoint)
    record = extras_of(manifest).save
    if manifest:
        recorded = any(is_state(name) or manifest.hyperparameters(name) for name in manifest)
        given, ignore = optimizers if recorded else None, context.options.ignore
        report = verify_silently(model, manifest, given, False, ignore, first.group())
    elif record and record.fault:
        report = Report(Status.DIVERGED, 0, checkpoint=checkpoint, saved_during=record.fault)
    else:  # The ranks hold different models under the same names.
        return _not_verified(first, checkpoint, "its manifest lists no tensors")
    if (failed := report.status is Status.DIVERGED) and (excuse := _excuse(report, record)):
        return _not_verified(first, checkpoint, excuse)
    for each in monitors if failed or report.status is Status.IN_SYNC else ():
        note = functools.partial(each.analyzer.note_resume, failed=failed)
        each.context.diagnostics.verdict_thread.call(note)
    if failed:
        return replace(report, fault=FaultKind.FAILED_RESUME, failed_resume=True)
    if is_rank_0:
        first.reporter.keeper.note(local_path(checkpoint), record)
        log_unless_in_sync(report)
        if report.status is Status.IN_SYNC and not report.warnings:
            context.diagnostics.once(f"resumed {checkpoint}", headline(report), logging.INFO)
    return report


def _load(checkpoint: str, *, has_manifest: bool) -> bytes:
    """Returns JSON: the manifest, or the reason why there is none."""
    reason = "it was saved without a manifest"
    try:
        if has_manifest and (path := find_manifest(local_path(checkpoint))):
            return as_text(Manifest.load(path)).encode()
    except CheckpointError as error:
        reason = str(error)
    return json.dumps(reason).encode()


def _excuse(report: Report, record: SaveRecord | None) -> str | None:
    """Returns the reason why a difference from the manifest shows no fault, if there is one."""
    if report.findings and record and record.superseded:
        return "a later save to this path ended before its manifest was written"
    rounded = all(each.drift is not None and each.drift < RESOLUTION for each in report.findings)
    if rounded and len(report.findings) > 1 and not report.saved_during:
        return "the load has rounded the values, as Lightning does with float64"
    return None


def _not_verified(monitor: MonitorCalls, checkpoint: str, reason: str) -> Report:
    if monitor.context.world.rank == 0:
        text = f"the resume from {printable(checkpoint, 1000)} is NOT VERIFIED: {reason}"
        monitor.context.diagnostics.once(f"resumed {checkpoint}", text)
    return Report(Status.INCONCLUSIVE, 0, checkpoint=checkpoint, warnings=(reason,))
