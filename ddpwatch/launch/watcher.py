"""Waits for the first optimizer of the script or its children, and warns if none was watched."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ddpwatch.compat.method_hooks import before_init, wrap_on_import
from ddpwatch.core import environment
from ddpwatch.core.context import Diagnostics, Stage, attach_listeners
from ddpwatch.core.log import log
from ddpwatch.launch import BY_HAND

if TYPE_CHECKING:
    from ddpwatch.launch.attacher import Attacher


# An error while a child unpickles its preparation would kill it.
_ARM = """
try:
    from ddpwatch.launch import watcher
except ImportError:
    pass
else:
    watcher.arm(watcher.AttachMarker(path, pid))
"""


@dataclass(frozen=True)
class AttachMarker:
    """An empty file, by which a child tells the first process that it has attached."""

    path: str
    pid: int
    """The id of the first process."""

    @classmethod
    def fresh(cls) -> "AttachMarker":
        # `tempfile` would remember its folder before the script can choose one.
        folder = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
        return cls(os.path.join(folder, f"ddpwatch-{os.urandom(12).hex()}"), os.getpid())

    def create(self) -> None:
        if os.getpid() != self.pid:
            with contextlib.suppress(OSError), open(self.path, "x"):
                pass

    def remove(self) -> bool:
        """Returns whether the file existed."""
        try:
            os.unlink(self.path)
        except OSError:
            return False
        return True


def pass_to_children(marker: AttachMarker) -> None:
    """Arms the children that "spawn" and "forkserver" start. A forked one is armed already."""

    def prepare(original: Any, name: str) -> dict[str, Any]:
        return {**original(name), "ddpwatch": _Arming(marker)}

    wrap_on_import("multiprocessing.spawn", "get_preparation_data", prepare)


@dataclass(frozen=True)
class _Arming:
    """Arms the process that unpickles it, before that imports the script."""

    marker: AttachMarker

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_ARM, {"path": self.marker.path, "pid": self.marker.pid})


class _Watcher:
    """Knows whether this process has attached a monitor and, if not, why."""

    def __init__(self, marker: AttachMarker) -> None:
        self.attached = False
        self._marker = marker
        self._attacher: Attacher | None = None
        self._superseded = False
        self._diagnostics = Diagnostics()

    def note_optimizer(self, optimizer: Any) -> None:
        if self._superseded:
            return
        with self._diagnostics.guard(Stage.LAYOUT, "cannot follow the script's optimizer"):
            if self._attacher is None:
                # This imports the compiler, as making an optimizer is about to do anyway.
                from ddpwatch.launch.attacher import Attacher

                self._attacher = Attacher(self._diagnostics)
            self._attacher.note(optimizer)

    def note_monitor(self, launched: bool) -> None:
        """Notes a new monitor. If the script attached it, the launcher withdraws its own."""
        self.attached = True
        self._marker.create()
        if not launched:
            self._superseded = True
            if self._attacher:
                with self._diagnostics.guard(Stage.EXCHANGE):
                    self._attacher.withdraw()

    def why_not(self) -> str:
        if self._attacher:
            unseen = f"no optimizer made a step. If the weights were trained, {BY_HAND}"
            return self._attacher.obstacle or self._internal_error_or(unseen)
        if "torch" not in sys.modules:
            return "the script did not import torch. Name the training script, not its launcher"
        return self._internal_error_or(
            f"the script made no torch.optim.Optimizer. If it trains in another way, {BY_HAND}"
        )

    def _internal_error_or(self, reason: str) -> str:
        failed = any(self._diagnostics.errors.values())
        return "an internal error, logged above" if failed else reason


_watcher: _Watcher | None = None


def arm(marker: AttachMarker) -> None:
    """Makes this process and its children attach when an optimizer first steps."""
    global _watcher
    if _watcher is not None:
        return
    _watcher = watcher = _Watcher(marker)
    before_init("torch.optim", "Optimizer", watcher.note_optimizer)
    attach_listeners.append(watcher.note_monitor)
    pass_to_children(marker)


def conclude(marker: AttachMarker) -> None:
    """Warns, in the first process, if no process ever attached."""
    if _watcher is None or os.getpid() != marker.pid:
        return
    by_a_child = marker.remove()
    if not (by_a_child or _watcher.attached) and environment.is_first_rank():
        log.warning("ddpwatch: never attached, so NOTHING WAS CHECKED: %s", _watcher.why_not())


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Watches whatever the script that runs within it trains."""
    arm(marker := AttachMarker.fresh())
    try:
        yield
    finally:
        conclude(marker)
