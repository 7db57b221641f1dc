"""Reads the step history on the exchange thread. This needs no torch call."""

import array
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ddpwatch.core import step_history as row
from ddpwatch.core.hyperparameters import changes_update, recorded
from ddpwatch.core.records import NonFiniteSource
from ddpwatch.core.step_history import GroupEnd, HistoryHeader, LastStep, Row, StepHistory
from ddpwatch.fingerprints.samples import RowMemory
from ddpwatch.sampling.selection import fold, token

BATCH_STEPS = 4
"""A job may begin with a step or two on one dummy batch."""
_RECENT = 64
_LASTING = row.MAX_ROWS - 256
"""So many rows before a check are still there on every rank, although training has gone on."""


@dataclass(frozen=True)
class StepRing:
    """The rows from step `first` on, as far as later steps have not overwritten them."""

    memory: RowMemory
    header: HistoryHeader
    salt: int
    """The key of the ranks whose batches should differ."""
    first: int
    accumulates: bool = True
    """A local gradient holds those of the step's earlier passes too, as it does not under FSDP."""

    def starting_at(self, step: int) -> "StepRing":
        return replace(self, first=step)

    def history(self, last: int, count: int) -> StepHistory:
        """Of `count` steps up to `last`."""
        steps = range(max(self.first, last - min(count, row.MAX_ROWS) + 1), last + 1)
        return StepHistory.of(self.header, filter(None, map(self._copy, steps)))

    def batch(self, last: int) -> int:
        """As in `CheckSummary`."""
        rows = itertools.islice(self._backwards(last), BATCH_STEPS)
        last_layers, first_layer = row.LAST_LAYERS, row.FIRST_LAYER
        by_step = [
            [each[at] for at in (last_layers if each[last_layers[0]] else first_layer)]
            for each in rows
        ]
        if sum(row.is_informative(tokens[0]) for tokens in by_step) < BATCH_STEPS - 1:
            return 0
        return fold(itertools.chain([self.salt], *by_step), 4) | 1

    def settings_token(self, group: int, last: int, count: int) -> int:
        """Stands for the hyperparameters of the group's tensors, in `count` steps up to `last`."""
        settings = sorted(recorded(self.header, group).items())
        ordered = [word for _, (word, setting) in settings if changes_update(setting.name)]
        # At float32's precision, so that a float equals the tensor that holds it.
        values = array.array("f")
        for data in itertools.islice(self._copies(last), min(count, _LASTING) if ordered else 0):
            values.extend(map(memoryview(data).cast("d").__getitem__, ordered))
        return token(values.tobytes(), 4) if values else 0

    def non_finite_source(self, last: int) -> NonFiniteSource | None:
        """Where the present run of non-finite local gradients began, if that is still known.

        An overflow after which the update was skipped is followed by a finite gradient.
        """
        source, oldest = None, 0
        for each in self._backwards(last):
            oldest = each[row.STEP]
            passes = [(number, each[at]) for number, at in enumerate(row.FIRST_LAYER) if each[at]]
            if not self.accumulates:
                passes = [pair for pair in passes if pair[1] & row.NON_FINITE] or passes
            for number, word in reversed(passes):
                if not word & row.NON_FINITE:
                    return source
                source = NonFiniteSource(oldest, each[row.COLLECTIVES], number)
        return source if oldest == 1 else None

    def ends_non_finite(self, last: int) -> bool:
        tokens = (
            each[row.LEAVING : row.STATE] for each in itertools.islice(self._backwards(last), 1)
        )
        return any(word & row.NON_FINITE for word in itertools.chain(*tokens))

    def last_step(self, last: int, count: int) -> LastStep | None:
        """`count` steps have passed since the last good check."""
        if not (rows := list(itertools.islice(self._backwards(last), min(count, _RECENT)))):
            return None
        groups = {link.group for each in self.header.sentinels for link in each.links}
        groups.update(anchor.group for each in self.header.settings for anchor in each.anchors)
        ends = []
        for group in sorted(groups):
            own = [(link, at) for at, _, link in self.header.sentinels_in(group)]
            read = sorted((link.key, *_latest(rows, at)) for link, at in own)
            form = token(repr([each[:-1] for each in read]), 4)
            tokens = [each[-1] for each in read]
            content = fold(tokens or [self.settings_token(group, last, count)])
            exact = any(tokens) and all(link.exact for link, _ in own)
            ends.append(GroupEnd(group, form, content, exact))
        return LastStep(last, rows[0][row.COLLECTIVES], tuple(ends), self.batch(last))

    def _backwards(self, last: int) -> Iterator[Row]:
        return (memoryview(data).cast("Q") for data in self._copies(last))

    def _copies(self, last: int) -> Iterator[bytes]:
        return itertools.takewhile(bool, map(self._copy, range(last, self.first - 1, -1)))

    def _copy(self, step: int) -> bytes:
        """Empty if the row is gone. One copy holds the GIL, so no step can come between."""
        start = self.memory.start_of(step)
        data = self.memory.words[start : start + row.ROW_WORDS].tobytes()
        return data if memoryview(data).cast("Q")[row.STEP] == step else b""


def _latest(rows: Sequence[Row], sentinel: int) -> tuple[int, int, int]:
    """How many steps ago a sentinel was last read, at which point of that step, and its hash.

    Its optimizer may not step every time, and a GPU may not have finished the last step.
    """
    for age, words in enumerate(rows):
        for point in (row.LEAVING, row.ENTERING):
            if word := words[point + sentinel]:
                return age, point, word >> row.FLAG_BITS
    return 0, 0, 0
