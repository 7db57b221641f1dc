"""The probes. A subclass of `Probe` in a file of this folder is found without being registered."""

import functools
import importlib
import pkgutil

from ddpwatch.sampling.probe import Probe, ProbeContext


def make_probes(context: ProbeContext) -> list[Probe]:
    return [kind(context) for kind in _kinds() if kind.applies(context)]


@functools.cache
def _kinds() -> list[type[Probe]]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(Probe.__subclasses__(), key=lambda kind: kind.__name__)
