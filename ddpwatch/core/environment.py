"""Reads the DDPWATCH_* variables as people type them, and as Kubernetes injects them."""

import difflib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from ddpwatch.core.log import log
from ddpwatch.core.text import printable

PREFIX = "DDPWATCH_"
ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off", "none", "null")

_NOT_OPTIONS = ("DISABLE", "RUN", "KERNEL", "CUDA", "WERROR")
_SERVICE_NAME = re.compile(r"_SERVICE_(HOST|PORT)(_|$)|_PORT_\d+_(TCP|UDP|SCTP)(_|$)")
_SERVICE_VALUE = re.compile(r"(tcp|udp|sctp)://")

DISABLED_NOTICE = "disabled by DDPWATCH_DISABLE, so nothing is checked"


def text(name: str, environ: Mapping[str, str] = os.environ) -> str:
    """The value of DDPWATCH_`name`. Empty if it is not set, or not meant for ddpwatch."""
    value = environ.get(PREFIX + name, "").strip()
    if len(value) > 1 and value[0] == value[-1] in "\"'":  # Docker's env files keep the quotes.
        value = value[1:-1].strip()
    return "" if _describes_service(PREFIX + name, value) else value


def flag(value: str) -> bool:
    if value.lower() not in ON + OFF:
        raise ValueError
    return value.lower() in ON


def disabled() -> bool:
    try:
        return flag(value := text("DISABLE") or "0")
    except ValueError:
        raise ValueError(f"ddpwatch: {PREFIX}DISABLE must be 1 or 0; got {value!r:.80}") from None


def is_first_rank() -> bool:
    """By the launcher's variables, for a process that has no process group."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def unknown_names(options: Iterable[str], environ: Mapping[str, str] = os.environ) -> Iterator[str]:
    """A warning for each variable that looks like ddpwatch's, but is not."""
    known = [*map(str.upper, options), *_NOT_OPTIONS]
    for name, value in sorted(environ.items()):
        ours = name.upper().startswith(PREFIX) and not _describes_service(name, value)
        if ours and name.removeprefix(PREFIX) not in known:
            (nearest,) = difflib.get_close_matches(name[len(PREFIX) :].upper(), known, 1, 0)
            yield f"{printable(name)} is unknown and has no effect; did you mean {PREFIX}{nearest}?"


def _describes_service(name: str, value: str) -> bool:
    """Kubernetes gives every pod such variables for a Service whose name begins with ddpwatch."""
    return bool(
        _SERVICE_NAME.search(name) or (name.endswith("_PORT") and _SERVICE_VALUE.match(value))
    )


@functools.cache
def announce_disabled() -> None:
    """Logs one line in the life of the process."""
    log.warning("ddpwatch: %s", DISABLED_NOTICE)
