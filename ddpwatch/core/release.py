"""What is installed."""

import functools
import importlib.metadata
import importlib.util
import shlex
from pathlib import Path


@functools.cache
def version() -> str:
    try:
        return importlib.metadata.version("ddpwatch")
    except importlib.metadata.PackageNotFoundError:  # A checkout on PYTHONPATH has no metadata.
        return "unknown"


def missing_extension() -> str | None:
    """What to do, if these are sources that were never built for this Python."""
    if importlib.util.find_spec("ddpwatch._native"):
        return None
    clone = shlex.quote(str(Path(__file__).parents[2]))
    return f"ddpwatch: its kernels are not built for this Python; run: pip install {clone}"
