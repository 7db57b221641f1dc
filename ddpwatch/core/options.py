"""The arguments of `attach`: their defaults, environment variables and validation."""

import dataclasses
import numbers
import operator
import os
import urllib.parse
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ddpwatch.core import environment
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
    address: str | None = "127.0.0.1"
    report_dir: str | None = "ddpwatch-reports"
    pushgateway: str | None = None
    textfile: str | None = None
    scrape_wait: float = 30.0
    start_step: int | None = None
    history: bool = True
    compute_checks: str = "basic"

    @property
    def raises(self) -> bool:
        """Whether a fault stops all ranks at one step. "repair" raises for those it cannot undo."""
        return self.on_divergence in ("raise", "repair")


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


def _word(value: Any, *words: str) -> str:
    if (word := _of_type(str, value).strip().lower()) in words:
        return str(word)
    raise ValueError


def _policy(value: Any) -> Any:
    return value if callable(value) else _word(value, "warn", "raise", "repair")


def _level(value: Any) -> str:
    return "off" if value is None or value == 0 else _word(value, "basic", "full")


def _patterns(value: Any) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else _of_type(Iterable, value)
    return tuple(_of_type(str, pattern) for pattern in patterns)


def _path(value: Any) -> str:
    path = os.path.expanduser(str(_of_type(str, os.fspath(value))))
    try:
        return os.path.abspath(path)  # The job may change its directory before the first report.
    except OSError:  # The working directory was deleted.
        return path


def _step(value: Any) -> int:
    """A checkpoint may hold the step as a tensor or as NumPy's integer."""
    number = value if isinstance(value, bool) else operator.index(value)
    return int(_number(number, numbers.Integral, 0, 2**62))


def _url(value: Any) -> str:
    url = value if "://" in _of_type(str, value) else f"http://{value}"
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError
    return str(url)


@dataclass(frozen=True)
class _Rule:
    """How one option is parsed and checked."""

    expected: str
    check: Callable[[Any], Any]
    parse: Callable[[str], Any] = str
    optional: bool = False
    off: object = UNSET
    """What "off", "false" and the like stand for, if the option can be off."""


_DAY = 86_400
_RULES = {
    "every": _Rule(
        "a whole number of steps, 1 or more", lambda v: _number(v, numbers.Integral, 1, 2**62), int
    ),
    "on_divergence": _Rule('"warn", "raise", "repair" or a callable that takes a Report', _policy),
    "tolerance": _Rule(
        "a finite relative drift, 0 or more",
        lambda v: _number(v, numbers.Real, 0, 1e300),
        float,
        off=0.0,
    ),
    "ignore": _Rule(
        'glob patterns of tensor names, such as ["experts.*"]',
        _patterns,
        lambda text: [part.strip() for part in text.split(",") if part.strip()],
        off=(),
    ),
    "timeout": _Rule(
        "seconds, from 0.01 to a day", lambda v: _number(v, numbers.Real, 0.01, _DAY), float
    ),
    "parameters_only": _Rule("true or false", lambda v: _of_type(bool, v), environment.flag),
    "port": _Rule(
        "a port from 0 to 65535", lambda v: _number(v, numbers.Integral, 0, 65535), int, True, None
    ),
    "address": _Rule('an address to bind, such as "0.0.0.0"', lambda v: _of_type(str, v), off=None),
    "report_dir": _Rule("a folder's path", _path, optional=True, off=None),
    "pushgateway": _Rule('a URL such as "http://pushgateway:9091"', _url, optional=True, off=None),
    "textfile": _Rule("a file's path", _path, optional=True, off=None),
    "scrape_wait": _Rule(
        "seconds, from 0 to a day", lambda v: _number(v, numbers.Real, 0, _DAY), float, off=0.0
    ),
    "start_step": _Rule("the steps made before attach, 0 or more", _step, int, True, None),
    "history": _Rule("true or false", lambda v: _of_type(bool, v), environment.flag),
    "compute_checks": _Rule('"basic", "full" or "off"', _level, off="off"),
}


def validated(name: str, value: object, variable: str | None = None) -> Any:
    """Checks one option; `variable` names the environment variable whose text `value` is."""
    rule = _RULES[name]
    try:
        if rule.off is not UNSET and _means(environment.OFF, value, rule):
            return rule.off
        if rule.off is not UNSET and _means(environment.ON, value, rule):
            if not (default := getattr(Options, name)):
                raise ValueError
            return rule.check(default)
        parsed = rule.parse(str(value).strip()) if variable else value
        return None if parsed is None and rule.optional else rule.check(parsed)
    except (TypeError, ValueError) as error:
        expected = rule.expected + (", or None" if rule.optional else "")
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"ddpwatch: {variable or name} must be {expected}; got {value!r:.80}") from None


def _means(words: tuple[str, ...], value: object, rule: _Rule) -> bool:
    """Whether it is one of the words. Where the option is not a plain text, 0 and 1 are not."""
    word = str(value).strip().lower() if isinstance(value, str | bool) else ""
    return word in words and (rule.parse is str or not word.isdigit())


def resolve(arguments: Mapping[str, object], environ: Mapping[str, str] = os.environ) -> Options:
    """An argument wins over its DDPWATCH_* variable, which wins over the default."""
    values = {}
    for field in dataclasses.fields(Options):
        name, variable = field.name, field.name.upper()
        if arguments.get(name, UNSET) is not UNSET:
            values[name] = validated(name, arguments[name])
        elif text := environment.text(variable, environ):
            values[name] = validated(name, text, environment.PREFIX + variable)
        else:
            values[name] = validated(name, field.default)
    return Options(**values)


def misspelt_variables() -> list[str]:
    return list(environment.unknown_names(_RULES))


def timeout_from_environment() -> float:
    """For a collective call, which must not raise on one rank before it has taken part."""
    try:
        return float(validated("timeout", environment.text("TIMEOUT"), "DDPWATCH_TIMEOUT"))
    except (TypeError, ValueError):
        return Options.timeout
