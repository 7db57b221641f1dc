"""Tells the settings that change an update from those that ranks may hold differently."""

import array
import contextlib
from collections.abc import Iterable

from ddpwatch.core.detail import NamedValue
from ddpwatch.core.step_history import SETTINGS, HistoryHeader, Setting

_UPDATE_RULE = frozenset(
    {"lr", "weight_decay", "betas", "beta1", "beta2", "eps", "momentum", "dampening", "alpha"}
    | {"rho", "lr_decay", "nesterov", "amsgrad", "maximize", "centered", "step"}
)


def key_of(name: str) -> str:
    """Turns "param_groups[0].lr" into "lr"."""
    return name.rpartition("].")[2]


def changes_update(name: str) -> bool:
    """Whether this entry of a parameter group is known to enter the update."""
    return key_of(name).partition(".")[0] in _UPDATE_RULE


def matters(named: NamedValue) -> bool:
    """Any other float may enter it too. A rank, a seed or a device is no float."""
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
    """Equal for 0 and 0.0, and for a float and the float32 tensor that holds it."""
    number = _number(named.text)
    return str(named.token) if number is None else f"{number:.6g}"


def recorded(header: HistoryHeader, group: int) -> dict[tuple[str, str], tuple[int, Setting]]:
    """A group's settings in the step history and their words, by a key that all ranks share."""
    found: dict[tuple[str, str], tuple[int, Setting]] = {}
    for at, setting in enumerate(header.settings):
        for anchor in (each for each in setting.anchors if each.group == group):
            found.setdefault((anchor.tensor, key_of(setting.name)), (SETTINGS + at, setting))
    return found


def _number(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(text)
    return None
