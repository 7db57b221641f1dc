"""Learns that the script has imported a module, or is making an object."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ddpwatch.compat.method_hooks import wrap_permanently


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back once the module has been imported, which this does not bring about."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, callback))


def before_init(kind: Any, callback: Callable[[Any], None]) -> None:
    def tell_and_initialise(initialise: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
        callback(self)
        initialise(self, *args, **kwargs)

    wrap_permanently(kind, "__init__", tell_and_initialise)


class _ImportHook:
    """Stays on `sys.meta_path`, over which another thread's import may be iterating."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._callback)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs, which then sees the real one."""

    def __init__(self, spec: ModuleSpec, callback: Callable[[ModuleType], None]) -> None:
        self._spec, self._callback = spec, callback
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
