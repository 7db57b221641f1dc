"""Reads the step history on the exchange thread. This needs no torch call."""

import array
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ddpwatch.core import hyperparameters
from ddpwatch.core import step_history as row
from ddpwatch.core.hyperparameters import changes_update, key_of
from ddpwatch.core.records import (
    BATCH_STEPS,
    IN_ENTERING_WEIGHTS,
    IN_UPDATED_WEIGHTS,
    Channel,
    NonFiniteSource,
)
from ddpwatch.core.step_history import HistoryHeader, Row, Setting, StepHistory
from ddpwatch.core.text import token
from ddpwatch.fingerprints.samples import RowMemory
from ddpwatch.sampling.selection import fold

_RECENT = 64
_LASTING = row.MAX_ROWS - 256
"""How many rows before a check are sure to be left on every rank as training goes on."""
_MAX_PARTS = 64


class LastSamples(NamedTuple):
    """What the step history adds to the job's last check."""

    hashes: Mapping[int, Mapping[Channel, int]]
    """By the key of each group."""
    batch: int
    untouched: bool


@dataclass(frozen=True)
class StepRing:
    """The rows from step `first` on, as far as later steps have not overwritten them."""

    memory: RowMemory
    header: HistoryHeader
    data_parallel_group_key: int
    """The key of the data-parallel group, whose ranks should read different batches."""
    first: int
    accumulates: bool = True
    """A local gradient holds those of the step's earlier passes too, as it does only under DDP."""

    earlier: tuple["StepRing", ...] = ()
    """Oldest first, the rings from before the model or an optimizer changed."""

    def starting_at(self, step: int) -> "StepRing":
        return replace(self, first=step, earlier=())

    def parts(self, since: int) -> tuple["StepRing", ...]:
        """Returns the rings that hold the steps from `since` on, oldest first."""
        rings = (*self.earlier, replace(self, earlier=()) if self.earlier else self)
        ends = (*(ring.first for ring in rings[1:]), math.inf)
        held = (ring for ring, end in zip(rings, ends, strict=True) if end > max(since, ring.first))
        return tuple(held)[-_MAX_PARTS:]

    def history(self, last: int, count: int) -> StepHistory:
        """Returns the history of `count` steps up to `last`."""
        header, rows = self._rows(last, count)
        return StepHistory.of(header, (each.tobytes() for each in reversed(list(rows))))

    def batch(self, last: int, *, exact: bool = False) -> int:
        """Hashes the last layers' own gradients, or the first's if `exact` or those are unread."""
        last_layers, first_layer = row.LAST_LAYERS, row.FIRST_LAYER
        by_step = [
            [each[at] for at in (first_layer if exact or not each[last_layers[0]] else last_layers)]
            for each in self._rows(last, BATCH_STEPS)[1]
        ]
        if sum(row.is_informative(tokens[0]) for tokens in by_step) < BATCH_STEPS - 1:
            return 0
        return fold(itertools.chain([self.data_parallel_group_key], *by_step)) % 2**32 | 1

    def updates_token(self, group: int, last: int, count: int) -> int:
        """Hashes the settings and the lost state of the group's tensors, in `count` steps.

        No sample shows that a shard's step was skipped, so there the counts of collectives do.
        """
        header, rows = self._rows(last, min(count, _LASTING))
        settings = [each for _, each in sorted(header.settings_in(group).items())]
        ordered = [word for word, setting in settings if changes_update(setting.name)]
        bits = sum({1 << setting.optimizer for _, setting in settings})
        unsampled = not any(header.sentinels_in(group))
        values: list[float] = []
        for each in rows if ordered else ():
            values.extend(map(each.cast("B").cast("d").__getitem__, ordered))
            values.extend((each[row.CLEARED] & bits, each[row.BEFORE_UPDATE] * unsampled))
        return token(hyperparameters.rounded(values)) if values else 0

    def non_finite_source(self, last: int, *, in_weights: bool = True) -> NonFiniteSource | None:
        """Where the present run of non-finite samples began, if that is still known.

        Unless NaN or Inf is known to be `in_weights`, their samples must show it.
        """
        rows = list(self._rows(last, row.MAX_ROWS)[1])
        if not ((sampled := _in_weights(rows)) or in_weights):
            return None
        found = filter(None, (self._in_gradients(rows), sampled))
        return min(found, key=lambda source: (source.step, source.backward), default=None)

    def last_samples(self, last: int, count: int) -> "LastSamples | None":
        """`count` steps have passed since the last good check. Returns None if no row is left."""
        header, found = self._rows(last, min(max(count, 1), _RECENT))
        if not (rows := list(found)):
            return None
        groups = {link.group for each in header.sentinels for link in each.links}
        groups.update(anchor.group for each in header.settings for anchor in each.anchors)
        hashes = {}
        for group in groups:
            own = [(link, at) for at, _, link in header.sentinels_in(group)]
            read = sorted((link.key, *_latest(rows, at)) for link, at in own)
            where, tokens = token(repr([each[:-1] for each in read])), [each[-1] for each in read]
            exact = any(tokens) and all(link.exact for link, _ in own)
            hashes[group] = {
                Channel.SAMPLES: fold([where, *tokens]) | 1,
                Channel.SAMPLE_POINT: (fold([where, rows[0][row.COLLECTIVES]]) | 1) * exact,
                Channel.SETTINGS: self.updates_token(group, last, count),
            }
        return LastSamples(hashes, self.batch(last, exact=True), self._is_untouched(rows, last))

    def _is_untouched(self, rows: Sequence[Row], last: int) -> bool:
        start, sentinels = self.memory.start_of(last + 1) + row.LEAVING, self.header.sentinels
        now = (self.memory.words[start + at] >> row.FLAG_BITS for at in range(len(sentinels)))
        return all(each and each == _latest(rows, at)[2] for at, each in enumerate(now))

    def _in_gradients(self, rows: Sequence[Row]) -> NonFiniteSource | None:
        """An overflow after which the update was skipped is followed by a finite gradient."""
        source = None
        for each in rows:
            passes = [(number, each[at]) for number, at in enumerate(row.FIRST_LAYER) if each[at]]
            if not self.accumulates:
                passes = [pair for pair in passes if pair[1] & row.NON_FINITE] or passes
            for number, word in reversed(passes):
                if not word & row.NON_FINITE:
                    return source
                source = NonFiniteSource(each[row.STEP], each[row.COLLECTIVES], number)
        return source if rows and rows[-1][row.STEP] == 1 else None

    def _rows(self, last: int, count: int) -> tuple[HistoryHeader, Iterator[memoryview]]:
        """A header for `count` steps up to `last`, and those of their rows that are left.

        The newest row comes first. Rows that were written under another header are rearranged.
        """
        oldest = last - min(count, row.MAX_ROWS) + 1
        parts = self.parts(since=oldest)
        header = _with_settings_of(self.header, (part.header for part in parts[:-1]))

        def rows() -> Iterator[memoryview]:
            newest = last
            for part in reversed(parts):
                places = None if part.header is header else _places(part.header, header)
                for step in range(newest, max(part.first, oldest) - 1, -1):
                    if (words := part._copy(step)) is None:
                        return
                    if places:
                        words = memoryview(
                            array.array("Q", [words[p] if p >= 0 else 0 for p in places])
                        )
                    yield words
                newest = min(newest, part.first - 1)

        return header, rows()

    def _copy(self, step: int) -> memoryview | None:
        """Returns None if the row is gone. One copy holds the GIL, so no step can interrupt."""
        start = self.memory.start_of(step)
        data = self.memory.words[start : start + self.header.row_words].tobytes()
        words = memoryview(data).cast("Q")
        return words if words[row.STEP] == step else None


def _identity(setting: Setting) -> Hashable:
    return setting.anchors, key_of(setting.name)


def _with_settings_of(header: HistoryHeader, earlier: Iterable[HistoryHeader]) -> HistoryHeader:
    """Adds the settings that only earlier optimizers had."""
    if not (old := {_identity(each): each for other in earlier for each in other.settings}):
        return header
    for each in header.settings:
        old.pop(_identity(each), None)
    return replace(header, settings=(*header.settings, *old.values())[: row.MAX_SETTINGS])


def _places(source: HistoryHeader, target: HistoryHeader) -> list[int]:
    """For each word of the target's rows, the same word in the source's, or -1."""
    places = [
        at if at < row.ENTERING or at in row.FIRST_LAYER else -1 for at in range(row.SETTINGS)
    ]
    sentinels = {(each.name, each.links): at for at, each in enumerate(source.sentinels)}
    for at, each in enumerate(target.sentinels):
        if (old := sentinels.get((each.name, each.links))) is not None:
            for start in (row.ENTERING, row.GRADIENT, row.LEAVING):
                places[start + at] = start + old
            for new, earlier in zip(row.state_columns(at), row.state_columns(old), strict=True):
                places[new] = earlier
    settings = {_identity(each): row.SETTINGS + at for at, each in enumerate(source.settings)}
    return places + [settings.get(_identity(each), -1) for each in target.settings]


def _in_weights(rows: Sequence[Row]) -> NonFiniteSource | None:
    """Only sentinels that were seen finite count. The others are masks, or broke too long ago."""
    sources: list[NonFiniteSource] = []
    points = {row.LEAVING: IN_UPDATED_WEIGHTS, row.ENTERING: IN_ENTERING_WEIGHTS}
    for at in range(row.MAX_SENTINELS):
        source = None
        for each, point in ((r, p) for r in rows for p in points if r[p + at]):
            if not each[point + at] & row.NON_FINITE:
                sources += filter(None, [source])
                break
            source = NonFiniteSource(each[row.STEP], each[row.COLLECTIVES], points[point])
    return min(sources, key=lambda source: (source.step, source.backward), default=None)


def _latest(rows: Sequence[Row], sentinel: int) -> tuple[int, int, int]:
    """How many steps ago a sentinel was last read, at which point of that step, and its hash.

    Its optimizer may not step every time, and a GPU may not have finished the last step.
    """
    for age, words in enumerate(rows):
        for point in (row.LEAVING, row.ENTERING):
            if word := words[point + sentinel]:
                return age, point, word >> row.FLAG_BITS
    return 0, 0, 0
