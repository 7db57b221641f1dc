"""The entries of a record, their JSON lines, and the rule that bounds their number."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ddpwatch.core import codec
from ddpwatch.core.report import FaultKind, SaveVerdict, SuspectDevice, Uncompared
from ddpwatch.core.text import StrEnum
from ddpwatch.outputs.state import Health

FORMAT = 1
PATTERN = "record-*.jsonl"

_SPANS = 64
"""The checks with one result are merged into at most this many entries."""
_MAX_SPANS = 320
FIRST_KEPT, LAST_FAULTS_KEPT, _LAST_EVENTS_KEPT = 8, 24, 120

T = TypeVar("T")


@dataclass(frozen=True)
class Start:
    """A monitor has attached. This is the first line."""

    format: int
    time: float
    run: str | None = None
    host: str = ""
    ranks: int = 0
    every: int = 0
    step: int | None = None
    """The trainer's count, or None if all steps count from attach."""
    omitted: int = 0
    """How many faults and events have been dropped to bound the record."""


@dataclass(frozen=True)
class Checks:
    """One check, or several in a row with the last one's time and step and the worst result."""

    time: float
    step: int
    health: Health
    safe_step: int | None = None
    drift: float | None = None
    """The largest, or None if none was measured."""
    count: int = 1


@dataclass(frozen=True)
class Fault:
    """An incident has begun."""

    kind: FaultKind
    time: float
    step: int
    headline: str
    first_bad_step: int | None = None
    safe_step: int | None = None
    cause: str | None = None
    evidence: str = ""
    fix: str = ""
    suspects: int = 0
    """How many ranks may be at fault. `devices` lists the first few."""
    devices: tuple[SuspectDevice, ...] = ()
    report: str | None = None


class EventKind(StrEnum):
    """What else can happen in a run."""

    WARNING = "warning"
    REPAIR = "repair"
    RECOVERY = "recovery"
    CHECKPOINT = "checkpoint"
    RESUME = "resume"
    ERROR = "error"
    END = "end"


@dataclass(frozen=True)
class Event:
    """Something has happened. Only checkpoints and resumes have a path and a verdict."""

    kind: EventKind
    time: float
    step: int
    text: str = ""
    path: str | None = None
    verdict: SaveVerdict | None = None


@dataclass(frozen=True)
class State:
    """What holds from this line until the next state."""

    health: Health
    faults: tuple[Fault, ...] = ()
    """Those in force, oldest first."""
    advice: str = ""
    safe_step: int | None = None
    """During a fault, the step to restart from."""
    checkpoint: str | None = None
    """The last good one."""
    doubt: str = ""
    """Why the last check did not prove the replicas equal."""
    warning_codes: tuple[str, ...] = ()
    """The serious ones come first."""
    warnings: tuple[str, ...] = ()
    """The text of each code."""
    coverage: float | None = None
    uncompared: tuple[Uncompared, ...] = ()
    missing: str = ""
    """The ranks that took no part in the last check."""
    devices_tested: bool = False
    computations_failed: int = 0
    errors: tuple[str, ...] = ()
    """The stages in which ddpwatch itself has failed."""


Entry = Start | Checks | Fault | Event | State
_TYPES: dict[str, type[Entry]] = {
    "start": Start,
    "checks": Checks,
    "fault": Fault,
    "event": Event,
    "state": State,
}
_NAMES = {kind: name for name, kind in _TYPES.items()}


def line_of(entry: Entry) -> str:
    return json.dumps({"type": _NAMES[type(entry)], **codec.dump(entry, compact=True)}) + "\n"


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON, or it is cut short") from None


def parse_line(line: bytes) -> Entry | None:
    """Returns None for a type that a later release has added. Raises ValueError if it is bad."""
    data = parse_json(line)
    if not (isinstance(data, dict) and isinstance(name := data.get("type"), str)):
        raise ValueError("it is not a ddpwatch record")
    if type(version := data.get("format")) is int and version > FORMAT:
        raise ValueError(f"its format is {version}; upgrade ddpwatch, which reads {FORMAT}")
    return codec.load(_TYPES[name], data, compact=True) if name in _TYPES else None


def of_type(kind: type[T], entries: Sequence[Entry]) -> list[T]:
    return [entry for entry in entries if isinstance(entry, kind)]


def compacted(entries: Sequence[Entry]) -> list[Entry]:
    """Merges the checks, keeps the first and last faults and events, and keeps the last state."""
    (start,) = of_type(Start, entries)
    faults, events = of_type(Fault, entries), of_type(Event, entries)
    kept: list[Entry] = [*_ends(faults, LAST_FAULTS_KEPT)]
    for kind in EventKind:
        kept += _ends([each for each in events if each.kind is kind], _LAST_EVENTS_KEPT)
    start = replace(start, omitted=start.omitted + len(faults) + len(events) - len(kept))
    return [start, *merged(of_type(Checks, entries)), *kept, *of_type(State, entries)[-1:]]


def _ends(items: list[T], last: int) -> list[T]:
    return items[:FIRST_KEPT] + items[FIRST_KEPT:][-last:]


def merged(checks: Sequence[Checks]) -> list[Checks]:
    """Keeps each change of health unless there are hundreds, and always the last check."""
    totals: Counter[Health] = Counter()
    for each in checks:
        totals[each.health] += each.count
    spans: list[Checks] = []
    for mixed in (False, True):
        spans = []
        for each in checks[:-1]:
            room = 2 * (totals.total() if mixed else totals[each.health]) / _SPANS
            alike = spans and (mixed or spans[-1].health is each.health)
            if alike and (count := spans[-1].count + each.count) <= room:
                before = spans.pop()
                health = max(before.health, each.health, key=Health.severity)
                drift = max(before.drift, each.drift, key=lambda d: -1 if d is None else d)
                each = Checks(each.time, each.step, health, each.safe_step, drift, count)
            spans.append(each)
        if len(spans) <= _MAX_SPANS:
            break
    return [*spans, *checks[-1:]]
