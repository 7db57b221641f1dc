"""Says which hyperparameters change an update, and when two values count as equal."""

import array
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

_UPDATE_RULE = frozenset(
    {"lr", "weight_decay", "betas", "beta1", "beta2", "eps", "momentum", "dampening", "alpha"}
    | {"rho", "lr_decay", "nesterov", "amsgrad", "maximize", "centered", "step"}
)


@dataclass(frozen=True)
class NamedValue:
    """A hyperparameter, or an entry of the optimizer's state."""

    name: str
    token: int
    """A hash of the exact value."""
    text: str = ""


def key_of(name: str) -> str:
    """Turns "param_groups[0].lr" into "lr"."""
    return name.rpartition("].")[2]


def changes_update(name: str) -> bool:
    """Whether this entry of a parameter group is known to enter the update."""
    return key_of(name).partition(".")[0] in _UPDATE_RULE


def matters(named: NamedValue) -> bool:
    """Whether it may enter the update. Any float may; a rank, a seed or a device does not."""
    is_float = _number(named.text) is not None and not named.text.lstrip("-").isdigit()
    return is_float or changes_update(named.name)


def rounded(values: Iterable[float]) -> bytes:
    """Returns bytes that are equal exactly if the hyperparameters count as equal.

    They are compared at float32's precision, so that a float equals the tensor that holds it.
    """
    return array.array("f", [value + 0.0 for value in values]).tobytes()  # -0.0 + 0.0 is 0.0.


def equal(first: float, second: float) -> bool:
    return rounded([first]) == rounded([second])


def comparable(named: NamedValue) -> str:
    """Returns a text that is equal for equal values. Numbers are compared as in `rounded`."""
    number = _number(named.text)
    if number is None:
        return str(named.token)
    is_integer = named.text.lstrip("-").isdigit()
    if is_integer and array.array("f", [number])[0] != int(named.text):
        return named.text  # It is a count or a seed that is too large for a float32.
    return f"={rounded([number]).hex()}"


def format_value(value: float) -> str:
    """Returns enough digits to tell the value from any that is not `equal` to it."""
    texts = (f"{value:.{digits}g}" for digits in (7, 8, 9))
    return next((text for text in texts if equal(float(text), value)), repr(value))


def _number(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(text)
    return None
