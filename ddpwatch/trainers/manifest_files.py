"""Writes a manifest beside each checkpoint of a fit, and verifies the one that it resumes from."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ddpwatch.checkpoints import CheckpointError, Manifest
from ddpwatch.checkpoints.manifest import as_text, parse_manifest
from ddpwatch.compat.world import current_world, devices_of
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.message import headline
from ddpwatch.core.report import Report, Status
from ddpwatch.core.state_names import is_state
from ddpwatch.core.text import printable
from ddpwatch.manifests.collective import as_manifest, fingerprint_wholes, problems
from ddpwatch.transport.collectives import open_transport
from ddpwatch.verification import verify


class ManifestFiles:
    """One fit's manifests. Rank 0 does the reading and writing, and no fault stops the fit."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        ignore: Sequence[str],
        diagnostics: Diagnostics,
    ) -> None:
        self._model, self._optimizers, self._ignore = model, list(optimizers), ignore
        self._diagnostics, self._first = diagnostics, current_world().rank == 0
        self._checkpoints: dict[str, str] = {}
        """By the path of a manifest, the checkpoint that it is to be deleted with."""

    def write(self, path: str, checkpoint: str, *, with_optimizer: bool) -> None:
        """Collective. A tensor that `manifest` would refuse is left out, with a warning."""
        with self._diagnostics.guard(Stage.OUTPUT, "cannot write a checkpoint's manifest"):
            optimizers = self._optimizers if with_optimizer else None
            try:
                wholes = fingerprint_wholes(self._model, optimizers, None, self._ignore, None)
            finally:
                if self._first:  # That of an earlier checkpoint must not outlive it.
                    Path(path).unlink(missing_ok=True)
            if not self._first:
                return
            if "://" in path:
                raise ValueError(f"{checkpoint} is not a local path")
            if broken := [whole for whole in wholes.values() if whole.problem]:
                self._diagnostics.once("manifest", f"the manifests leave out {problems(broken)}")
            as_manifest(wholes).save(path)
            self._keep_with(path, checkpoint)

    def verify(self, path: str | None, checkpoint: str) -> Report | None:
        """Collective. `path` is None if the checkpoint is known to have no manifest."""
        with self._diagnostics.guard(Stage.EXCHANGE, "cannot verify the resumed weights"):
            transport = open_transport(current_world(), None, devices_of(self._model))
            own = self._read(path, checkpoint) if self._first else b""
            if not (text := transport.broadcast(own, transport.root)):
                return None
            saved = parse_manifest(json.loads(text), path or checkpoint)
            recorded = any(is_state(name) or saved.hyperparameters(name) for name in saved)
            optimizers = self._optimizers if recorded else None
            report = verify(self._model, saved, optimizer=optimizers, ignore=self._ignore)
            if self._first and report.status is Status.IN_SYNC and not report.warnings:
                self._diagnostics.once("resumed", headline(report), logging.INFO)
            return report
        return None

    def tidy(self) -> None:
        """Deletes the manifests of checkpoints that the trainer has deleted."""
        for path, checkpoint in list(self._checkpoints.items()):
            if not os.path.lexists(checkpoint):
                del self._checkpoints[path]
                with self._diagnostics.guard(Stage.OUTPUT, "cannot delete an old manifest"):
                    Path(path).unlink(missing_ok=True)

    def _read(self, path: str | None, checkpoint: str) -> bytes:
        reason = "it was saved without a manifest"
        try:
            if path is not None:
                saved = Manifest.load(path)
                self._keep_with(path, checkpoint)
                return as_text(saved).encode()
        except CheckpointError as error:
            reason = str(error)
        text = f"the resume from {printable(checkpoint, 1000)} is NOT VERIFIED: {reason}"
        self._diagnostics.once("resumed", text)
        return b""

    def _keep_with(self, path: str, checkpoint: str) -> None:
        self.tidy()
        if os.path.exists(checkpoint):  # One that is saved in the background may not be there yet.
            self._checkpoints[path] = checkpoint
