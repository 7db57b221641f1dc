"""Names tensors and their optimizer state, formats values for messages, and hashes text."""

import enum
import hashlib
import math
import re
import time
from collections.abc import Sequence

_WRAPPER_COMPONENTS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)

_LATEST_TIME = 1e11

STATE_PREFIX = "optimizer.state."
"""Optimizer state is named after its parameter, since positions change with the layout."""
MASTER_ENTRY = "master"


class StrEnum(str, enum.Enum):
    """An enum that compares and prints as its value."""

    def __str__(self) -> str:
        return str(self.value)


def bare_name(name: str) -> str:
    """Drops the path components that wrappers add, wherever in the path they stand."""
    *path, leaf = name.split(".")
    if _WRAPPER_COMPONENTS.isdisjoint(path):
        return name
    return ".".join([*(part for part in path if part not in _WRAPPER_COMPONENTS), leaf])


def with_blank_wrappers(name: str) -> str:
    """Turns "module.head.weight" into ".head.weight"."""
    *path, leaf = name.split(".")
    return ".".join([*("" if part in _WRAPPER_COMPONENTS else part for part in path), leaf])


def printable(text: str, limit: int = 200) -> str:
    """Escapes control characters, so that a name cannot forge a line or drive a terminal."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def first_line(error: BaseException) -> str:
    """torch appends a C++ trace to many of its errors."""
    return str(error).partition("\n")[0]


def describe_error(error: BaseException) -> str:
    """Returns the error in one line, for another rank to read."""
    reason = first_line(error).removeprefix("ddpwatch: ")
    return f"{type(error).__name__}: {printable(reason, 300)}"


def listed(names: Sequence[str], limit: int = 3, total: int = 0) -> str:
    """Writes "a, b, c and 5 more". Pass the `total` if `names` has been cut short."""
    shown, more = ", ".join(map(printable, names[:limit])), max(total, len(names)) - limit
    return f"{shown} and {more} more" if len(names) >= limit and more > 0 else shown


def format_bytes(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{int(nbytes < 10 and unit != 'bytes')}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def format_time(seconds: float) -> str:
    if not 0 < seconds < _LATEST_TIME:
        return "an unknown time"
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def sentence(text: str) -> str:
    """Adds a full stop, and a capital unless it begins with a name such as `head.weight`."""
    if text.partition(" ")[0].rstrip(",").isalpha():
        text = text[0].upper() + text[1:]
    return text + "." * (bool(text) and not text.endswith("."))


def natural_order(name: str) -> list[str]:
    """Returns a key that sorts "layers.2" before "layers.10"."""
    return [part.zfill(20) for part in re.split(r"(\d+)", name)]


def dtype_name(dtype: object) -> str:
    """Turns torch.float32 into "float32"."""
    return str(dtype).removeprefix("torch.")


def token(data: bytes | str) -> int:
    """Returns a 64-bit hash that is the same in every process."""
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_share(share: float) -> str:
    """Only all of it reads as 100%, and only none of it as 0%."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{math.floor(share * 1000) / 10:g}%"


def state_name(parameter: str, entry: str) -> str:
    return f"{STATE_PREFIX}{parameter}.{entry}"


def is_state(name: str) -> bool:
    return name.startswith(STATE_PREFIX)


def owner_of(name: str) -> str:
    """The parameter that the state belongs to. A weight's name is returned as it is."""
    return name.removeprefix(STATE_PREFIX).rpartition(".")[0] if is_state(name) else name


def with_owner(name: str, parameter: str) -> str:
    """The name of the same entry of another parameter, or that parameter's own for a weight."""
    return state_name(parameter, name.rpartition(".")[2]) if is_state(name) else parameter
