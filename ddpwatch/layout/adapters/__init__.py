"""The adapters, in one file for each library. Each file here is imported, so none is registered."""

import importlib
import pkgutil
from collections.abc import Iterator

from ddpwatch.layout.adapter import Adapter

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def adapter_types(base: type[Adapter] = Adapter) -> Iterator[type[Adapter]]:
    for each in base.__subclasses__():
        yield from adapter_types(each)
        yield each


def adapter_for(kind: type) -> type[Adapter] | None:
    return next((each for each in adapter_types() if each.reads(kind)), None)
