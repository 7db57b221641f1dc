"""The probes. Each direct subclass of `Probe` in this folder is used without being registered."""

import functools
import importlib
import pkgutil

from ddpwatch.sampling.probe import Probe, ProbeContext

# These are imported by name, so that a bundled install cannot lack them and compare nothing.
from ddpwatch.sampling.probes import compute, gathers, history, masters, progress, replicas, shards  # noqa: F401


def make_probes(context: ProbeContext) -> list[Probe]:
    return [kind(context) for kind in _kinds() if kind.applies(context)]


@functools.cache
def _kinds() -> list[type[Probe]]:
    """The gathers come last: taking them hands over faults, which a later error would lose."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(Probe.__subclasses__(), key=lambda kind: kind is gathers.GatherProbe)
