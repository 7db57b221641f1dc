"""Reads the step history on the exchange thread. This needs no torch call."""

import array
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ddpwatch.core import step_history as row
from ddpwatch.core.hyperparameters import changes_update, key_of
from ddpwatch.core.records import NonFiniteSource
from ddpwatch.core.step_history import GroupEnd, HistoryHeader, LastStep, Row, StepHistory
from ddpwatch.fingerprints.samples import RowMemory
from ddpwatch.sampling.selection import fold, token

BATCH_STEPS = 4
"""A job may begin with a step or two on one dummy batch."""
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

    def starting_at(self, step: int) -> "StepRing":
        return replace(self, first=step)

    def history(self, last: int, count: int) -> StepHistory:
        """Of `count` steps up to `last`."""
        steps = range(max(self.first, last - min(count, row.MAX_ROWS) + 1), last + 1)
        return StepHistory.of(self.header, filter(None, map(self._copy, steps)))

    def batch(self, last: int) -> int:
        """As in `CheckSummary`."""
        rows = itertools.islice(self._backwards(last), BATCH_STEPS)
        tokens = [each[row.LAST_LAYER] or each[row.FIRST_LAYER[0]] for each in rows]
        if sum(map(row.is_informative, tokens)) < BATCH_STEPS - 1:
            return 0
        return fold([self.salt, *tokens], 4) | 1

    def settings_token(self, group: int, last: int, count: int) -> int:
        """Stands for the hyperparameters of the group's tensors, in `count` steps up to `last`."""
        columns = {
            (anchor.tensor, key_of(setting.name)): row.SETTINGS + at
            for at, setting in enumerate(self.header.settings)
            for anchor in setting.anchors
            if anchor.group == group and changes_update(setting.name)
        }
        # At float32's precision, so that a float equals the tensor that holds it.
        ordered, values = [columns[key] for key in sorted(columns)], array.array("f")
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
            for number, column in reversed(list(enumerate(row.FIRST_LAYER))):
                if each[column] & row.NON_FINITE:
                    source = NonFiniteSource(oldest, each[row.COLLECTIVES], number)
                elif each[column]:
                    return source
        return source if oldest == 1 else None

    def ends_non_finite(self, last: int) -> bool:
        tokens = (
            each[row.LEAVING : row.STATE] for each in itertools.islice(self._backwards(last), 1)
        )
        return any(word & row.NON_FINITE for word in itertools.chain(*tokens))

    def last_step(self, last: int, count: int) -> LastStep | None:
        """`count` steps have passed since the last good check."""
        if (words := next(self._backwards(last), None)) is None:
            return None
        links = [(link, at) for at, each in enumerate(self.header.sentinels) for link in each.links]
        groups = {link.group for link, _ in links}
        groups.update(anchor.group for each in self.header.settings for anchor in each.anchors)
        ends = []
        for group in sorted(groups):
            own = sorted((link.key, link.exact, at) for link, at in links if link.group == group)
            # Weights that are gathered late are final only as the next step begins.
            read = [
                (key, words[row.LEAVING + at] or words[row.ENTERING + at]) for key, _, at in own
            ]
            tokens = [word >> row.FLAG_BITS for _, word in read]
            form = token(repr([key for key, word in read if word]), 4)
            content = fold(tokens or [self.settings_token(group, last, count)])
            ends.append(GroupEnd(group, form, content, any(tokens) and all(e for _, e, _ in own)))
        return LastStep(last, words[row.COLLECTIVES], tuple(ends), self.batch(last))

    def _backwards(self, last: int) -> Iterator[Row]:
        return (memoryview(data).cast("Q") for data in self._copies(last))

    def _copies(self, last: int) -> Iterator[bytes]:
        return itertools.takewhile(bool, map(self._copy, range(last, self.first - 1, -1)))

    def _copy(self, step: int) -> bytes:
        """Empty if the row is gone. One copy holds the GIL, so no step can come between."""
        start = self.memory.start_of(step)
        data = self.memory.words[start : start + row.ROW_WORDS].tobytes()
        return data if memoryview(data).cast("Q")[row.STEP] == step else b""
