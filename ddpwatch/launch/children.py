"""Watches the processes that the script spawns, and learns whether one of them attached."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from ddpwatch.compat.method_hooks import wrap_on_import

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
