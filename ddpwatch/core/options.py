"""The arguments of `attach`: their defaults, environment variables and validation."""

import dataclasses
import numbers
import os
import urllib.parse
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ddpwatch.core.report import Report

DEFAULT_PORT = 9437


class _Unset:
    """The default of an argument that is read from the environment if it is left out."""

    def __repr__(self) -> str:
        return "<environment or default>"


UNSET: Any = _Unset()


@dataclass(frozen=True)
class Options:
    """The validated options of `attach`."""

    every: int = 100
    on_divergence: str | Callable[[Report], object] = "warn"
    tolerance: float = 0.0
    ignore: tuple[str, ...] = ()
    timeout: float = 60.0
    parameters_only: bool = False
    port: int | None = DEFAULT_PORT
    address: str = "127.0.0.1"
    report_dir: str | None = "ddpwatch-reports"
    pushgateway: str | None = None
    textfile: str | None = None
    scrape_wait: float = 30.0

    @property
    def raises(self) -> bool:
        return self.on_divergence == "raise"


def _number(value: Any, kind: type, low: float, high: float) -> Any:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError
    if not low <= value <= high:  # type: ignore[operator]
        raise ValueError
    return int(value) if kind is numbers.Integral else float(value)  # type: ignore[call-overload, arg-type]


def _of_type(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError
    if value == "":
        raise ValueError
    return value


def _policy(value: Any) -> Any:
    if callable(value) or _of_type(str, value) in ("warn", "raise"):
        return value
    raise ValueError


def _patterns(value: Any) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else _of_type(Iterable, value)
    return tuple(_of_type(str, pattern) for pattern in patterns)


def _path(value: Any) -> str:
    # Absolute, since the job may change its directory long before the first report.
    return os.path.abspath(os.path.expanduser(str(_of_type(str, os.fspath(value)))))


def _url(value: Any) -> str:
    url = value if "://" in _of_type(str, value) else f"http://{value}"
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError
    return str(url)


def _flag(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError
    return text.lower() in ("1", "true", "yes", "on")


@dataclass(frozen=True)
class _Rule:
    """How one option is parsed and checked."""

    expected: str
    check: Callable[[Any], Any]
    parse: Callable[[str], Any] = str
    optional: bool = False


_DAY = 86_400
_RULES = {
    "every": _Rule(
        "a whole number of steps, 1 or more", lambda v: _number(v, numbers.Integral, 1, 2**62), int
    ),
    "on_divergence": _Rule('"warn", "raise" or a callable that takes a Report', _policy),
    "tolerance": _Rule(
        "a finite relative drift, 0 or more", lambda v: _number(v, numbers.Real, 0, 1e300), float
    ),
    "ignore": _Rule(
        'glob patterns of tensor names, such as ["experts.*"]',
        _patterns,
        lambda text: [part.strip() for part in text.split(",") if part.strip()],
    ),
    "timeout": _Rule(
        "seconds, from 0.01 to a day", lambda v: _number(v, numbers.Real, 0.01, _DAY), float
    ),
    "parameters_only": _Rule("true or false", lambda v: _of_type(bool, v), _flag),
    "port": _Rule(
        "a port from 0 to 65535", lambda v: _number(v, numbers.Integral, 0, 65535), int, True
    ),
    "address": _Rule('an address to bind, such as "0.0.0.0"', lambda v: _of_type(str, v)),
    "report_dir": _Rule("a folder's path", _path, optional=True),
    "pushgateway": _Rule('a URL such as "http://pushgateway:9091"', _url, optional=True),
    "textfile": _Rule("a file's path", _path, optional=True),
    "scrape_wait": _Rule(
        "seconds, from 0 to a day", lambda v: _number(v, numbers.Real, 0, _DAY), float
    ),
}


def validated(name: str, value: object, variable: str | None = None) -> Any:
    """Checks one option; `variable` names the environment variable whose text `value` is."""
    rule = _RULES[name]
    try:
        parsed = value
        if variable:
            text = str(value).strip()
            parsed = None if rule.optional and text.lower() in ("none", "off") else rule.parse(text)
        return None if parsed is None and rule.optional else rule.check(parsed)
    except (TypeError, ValueError) as error:
        expected = rule.expected + (", or None" if rule.optional else "")
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"ddpwatch: {variable or name} must be {expected}; got {value!r:.80}") from None


def resolve(arguments: Mapping[str, object], environ: Mapping[str, str] = os.environ) -> Options:
    """An argument wins over its DDPWATCH_* variable, which wins over the default."""
    values = {}
    for field in dataclasses.fields(Options):
        name, variable = field.name, f"DDPWATCH_{field.name.upper()}"
        if arguments.get(name, UNSET) is not UNSET:
            values[name] = validated(name, arguments[name])
        elif environ.get(variable, "").strip():
            values[name] = validated(name, environ[variable], variable)
        else:
            values[name] = validated(name, field.default)
    return Options(**values)
