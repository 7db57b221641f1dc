"""Reads tensors into fingerprints: a hash, a drift sketch and an element locator, in one pass.

docs/fingerprint.md specifies them.
"""

import sys

from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.fingerprints.backends import KernelStatus, prepare, self_test
from ddpwatch.fingerprints.faults import (
    DeviceError,
    are_idle,
    capturing,
    raise_if_gpu_failed,
    wait_for_devices,
)
from ddpwatch.fingerprints.reading import fingerprint, start
from ddpwatch.fingerprints.spans import Batch, Pending

# Fingerprints that users pickled name this module.
sys.modules["ddpwatch.fingerprints.value"] = sys.modules[Fingerprint.__module__]

__all__ = [
    "Batch",
    "DeviceError",
    "Fingerprint",
    "KernelStatus",
    "Pending",
    "are_idle",
    "capturing",
    "fingerprint",
    "prepare",
    "raise_if_gpu_failed",
    "self_test",
    "start",
    "wait_for_devices",
]
