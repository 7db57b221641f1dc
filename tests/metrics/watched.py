"""An Exporter with a state that the test sets, in place of a monitor."""

import dataclasses

from ddpwatch.core.diagnostics import Journal
from ddpwatch.core.options import resolve
from ddpwatch.outputs.metrics import Exporter
from ddpwatch.outputs.state import State


class Watched:
    def __init__(self, state: State, **options) -> None:
        self.state = state
        self.journal = Journal()
        self.exporter = Exporter(resolve({"port": 0} | options, {}), self._read, self.journal)
        self.url = self.exporter.url

    def _read(self) -> State:
        return dataclasses.replace(self.state, errors=dict(self.journal.errors))

    def become(self, state: State) -> None:
        self.state = state
        self.exporter.changed()

    @property
    def faults(self) -> int:
        return sum(self.journal.errors.values())

    def close(self) -> None:
        self.exporter.close()
