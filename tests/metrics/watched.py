"""An Exporter with a state that the test sets, in place of a monitor."""

import dataclasses

from ddpwatch.core.context import Diagnostics
from ddpwatch.core.options import resolve
from ddpwatch.outputs.metrics import Exporter
from ddpwatch.outputs.metrics.targets import run_name
from ddpwatch.outputs.state import MonitorState


class Watched:
    def __init__(self, state: MonitorState, **options) -> None:
        self.state = state
        self.diagnostics = Diagnostics()
        self.exporter = Exporter(
            resolve({"port": 0} | options, {}), run_name(), self._read, self.diagnostics
        )
        self.url = self.exporter.url

    def _read(self) -> MonitorState:
        return dataclasses.replace(self.state, errors=dict(self.diagnostics.errors))

    def become(self, state: MonitorState) -> None:
        self.state = state
        self.exporter.changed()

    @property
    def faults(self) -> int:
        return sum(self.diagnostics.errors.values())

    def close(self) -> None:
        self.exporter.close()
