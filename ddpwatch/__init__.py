"""Finds out when the replicas of a PyTorch training job part, and why."""

import importlib
import pkgutil
import sys
from typing import TYPE_CHECKING, Any

from ddpwatch.core.options import DEFAULT_PORT
from ddpwatch.core.report import Cause, DivergenceError, Finding, Kind, Report, Status

if TYPE_CHECKING:
    from ddpwatch.checkpoints import CheckpointError, Manifest
    from ddpwatch.checkpoints.last_good import last_good_checkpoint
    from ddpwatch.fingerprints import Fingerprint, fingerprint
    from ddpwatch.manifests import LocalShard, manifest
    from ddpwatch.monitor import Monitor, attach
    from ddpwatch.runtime.blocking import check
    from ddpwatch.verification import verify

    __version__: str

# Inside a clone, Python imports these sources, but `pip install .` put `_native` elsewhere.
__path__ = pkgutil.extend_path(__path__, __name__)

# Reports that users pickled name this module.
sys.modules["ddpwatch.report"] = sys.modules[Report.__module__]

__all__ = [
    "DEFAULT_PORT",
    "Cause",
    "CheckpointError",
    "DivergenceError",
    "Finding",
    "Fingerprint",
    "Kind",
    "LocalShard",
    "Manifest",
    "Monitor",
    "Report",
    "Status",
    "attach",
    "check",
    "fingerprint",
    "last_good_checkpoint",
    "manifest",
    "verify",
]

# These import torch, which takes seconds that `ddpwatch report` and `--help` have no use for.
_HOMES = {
    "CheckpointError": "checkpoints",
    "Fingerprint": "fingerprints",
    "LocalShard": "manifests",
    "Manifest": "checkpoints",
    "Monitor": "monitor",
    "attach": "monitor",
    "check": "runtime.blocking",
    "fingerprint": "fingerprints",
    "last_good_checkpoint": "checkpoints.last_good",
    "manifest": "manifests",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("ddpwatch.core.release").version()
    if name not in _HOMES:
        raise AttributeError(f"module 'ddpwatch' has no attribute {name!r}")
    if problem := importlib.import_module("ddpwatch.core.release").missing_extension():
        raise ImportError(problem)
    return getattr(importlib.import_module(f"ddpwatch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
