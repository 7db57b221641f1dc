"""Which words of two ranks' rows stand for the same thing, and in which of them the rows differ."""

import enum
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from ddpwatch.core import step_history as row
from ddpwatch.core.hyperparameters import changes_update, recorded
from ddpwatch.core.step_history import HistoryHeader, Row, SentinelLink

_EQUAL_SETTINGS = 1e-6
"""A float equals the float32 tensor that holds it."""


class Reading(enum.Enum):
    """What a column holds."""

    ENTERING = enum.auto()
    GRADIENT = enum.auto()
    STATE = enum.auto()
    LEAVING = enum.auto()
    SETTING = enum.auto()
    """One that is known to enter the update."""
    OTHER_SETTING = enum.auto()


WEIGHT_READINGS = (Reading.ENTERING, Reading.LEAVING)
_SETTINGS = (Reading.SETTING, Reading.OTHER_SETTING)


@dataclass(frozen=True, eq=False)
class RowColumn:
    """One value, and its word in each rank's rows."""

    reading: Reading
    name: str
    words: tuple[int, int]
    link: SentinelLink | None = None
    optimizer: int | None = None


def common_columns(
    first: HistoryHeader, second: HistoryHeader, group: int, keys: Container[str] | None = None
) -> list[RowColumn]:
    """Of one replica group or shard group.

    Sentinels that may rightly differ count if they are among `keys`, or else unless inferred.
    """
    columns: list[RowColumn] = []
    others = {link.key: (at, each) for at, each, link in second.sentinels_in(group)}
    for at, sentinel, link in first.sentinels_in(group):
        counts = link.exact or (not link.inferred if keys is None else sentinel.name in keys)
        if not counts or link.key not in others:
            continue
        other_at, other = others[link.key]
        starts = {Reading.ENTERING: row.ENTERING, Reading.LEAVING: row.LEAVING}
        starts[Reading.GRADIENT] = row.GRADIENT
        places = [(reading, (start + at, start + other_at)) for reading, start in starts.items()]
        if sentinel.has_state and other.has_state:
            words = zip(row.state_columns(at), row.state_columns(other_at), strict=True)
            places += ((Reading.STATE, pair) for pair in words)
        columns += (
            RowColumn(r, sentinel.name, pair, link, sentinel.optimizer) for r, pair in places
        )
    theirs = recorded(second, group)
    for key, (word, setting) in recorded(first, group).items():
        if key in theirs:
            reading = Reading.SETTING if changes_update(setting.name) else Reading.OTHER_SETTING
            columns.append(
                RowColumn(reading, setting.name, (word, theirs[key][0]), None, setting.optimizer)
            )
    return columns


def compare_rows(columns: Iterable[RowColumn], first: Row, second: Row) -> dict[RowColumn, bool]:
    """For each column that both ranks have read, whether it differs."""
    found = {}
    for column in columns:
        one, other = first[column.words[0]], second[column.words[1]]
        if not (one and other):
            continue
        if one == other:
            found[column] = False
        elif column.reading in _SETTINGS:
            values = row.setting_value(one), row.setting_value(other)
            found[column] = not math.isclose(*values, rel_tol=_EQUAL_SETTINGS)
        else:
            found[column] = one >> row.FLAG_BITS != other >> row.FLAG_BITS
    return found
