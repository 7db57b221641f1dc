"""Runs a script or module as the interpreter would have."""

import builtins
import contextlib
import importlib.machinery
import marshal
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ddpwatch.compat import method_hooks

_PYC_HEADER = 16
_FOLDER = os.path.dirname(__file__)


@dataclass(frozen=True)
class Start:
    """How to start one script or module."""

    name: str
    """The value of `sys.argv[0]`."""
    folder: str | None
    """The value of `sys.path[0]`, if the interpreter would add one."""
    execute: Callable[[dict[str, Any]], object]


def module(name: str) -> Start:
    """Returns how `python -m name` starts."""
    folder = None
    with contextlib.suppress(FileNotFoundError):  # The working directory may have been deleted.
        folder = _implicit(os.getcwd())
    return Start("-m", folder, lambda _: _run_module(name, sets_argv=True))


def path(name: str) -> Start:
    """Returns how `python name` starts. Raises OSError if the file cannot be read."""
    full = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
    if pkgutil.get_importer(full) is not None:  # A folder or a zip file.
        return Start(name, full, lambda _: _run_module("__main__", sets_argv=False))
    with open(full, "rb") as file:
        content = file.read()
    compiled = name.endswith(".pyc")

    def execute(namespace: dict[str, Any]) -> None:
        loaders = importlib.machinery
        loader = loaders.SourcelessFileLoader if compiled else loaders.SourceFileLoader
        namespace.update(__file__=full, __cached__=None, __loader__=loader("__main__", full))
        if compiled:
            exec(marshal.loads(content[_PYC_HEADER:]), namespace)
        else:
            exec(compile(content, full, "exec", dont_inherit=True), namespace)

    return Start(name, _implicit(os.path.dirname(os.path.realpath(full))), execute)


def run_as_main(start: Start, arguments: Sequence[str]) -> None:
    """Runs it. Unlike `runpy.run_path`, it leaves `__main__` to threads and exit handlers."""
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    sys.modules["__main__"] = main
    sys.argv[:] = [start.name, *arguments]
    sys.path[: 0 if _has_safe_path() else 1] = [start.folder] if start.folder else []
    try:
        start.execute(vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        _shorten_when_printed(error)
        raise  # The interpreter then picks the exit code, or the signal after Ctrl-C.


def _has_safe_path() -> bool:
    """Returns True under -P and -I, where the interpreter adds no folder to `sys.path`."""
    return bool(getattr(sys.flags, "safe_path", False) or sys.flags.isolated)


def _implicit(folder: str) -> str | None:
    return None if _has_safe_path() else folder


def _run_module(name: str, *, sets_argv: bool) -> None:
    # The interpreter calls this very function. The public ones run in a temporary module.
    runpy._run_module_as_main(name, sets_argv)  # type: ignore[attr-defined]


def _shorten_when_printed(failure: BaseException) -> None:
    hook, short = sys.excepthook, _without_launcher(failure.__traceback__)

    def print_short(
        kind: type[BaseException], error: BaseException, trace: types.TracebackType | None
    ) -> None:
        sys.excepthook = hook
        trace = short if error is failure else trace
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = print_short


def _without_launcher(trace: types.TracebackType | None) -> types.TracebackType | None:
    entries = []
    while trace is not None:
        file = trace.tb_frame.f_code.co_filename
        if os.path.dirname(file) != _FOLDER and file != method_hooks.__file__:
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        trace = types.TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
