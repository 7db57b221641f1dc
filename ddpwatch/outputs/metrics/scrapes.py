"""Who scrapes a monitor, and whether they have seen its incident."""

import threading
import time

from ddpwatch.outputs.state import MonitorState

IncidentState = tuple[int, bool]

_FORGET_SECONDS = 600.0


def incident_state_of(state: MonitorState) -> IncidentState:
    """What must not wait: it changes when an incident opens or closes."""
    return state.incidents, state.incident is not None


class ScrapeTracker:
    """What scrapers have seen. Once a Prometheus has come, a probe or a curl does not count."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._visits: dict[bool, float] = {}
        self._told: dict[bool, IncidentState] = {}

    def arrived(self, prometheus: bool) -> None:
        with self._changed:
            self._visits[prometheus] = time.monotonic()

    def received(self, prometheus: bool, scraped: IncidentState) -> None:
        with self._changed:
            self._told[prometheus] = scraped
            self._changed.notify_all()

    def known(self) -> bool:
        with self._changed:
            return self._recent(True) or self._recent(False)

    def wait(self, wanted: IncidentState, deadline: float) -> bool:
        """Returns whether a scraper had `wanted`, or a later one, by `deadline`."""

        def out() -> bool:
            told = self._told.get(self._recent(True))
            return told is not None and (told == wanted or told[0] >= max(wanted[0], 1))

        with self._changed:
            return self._changed.wait_for(out, deadline - time.monotonic())

    def _recent(self, prometheus: bool) -> bool:
        visit = self._visits.get(prometheus)
        return visit is not None and time.monotonic() - visit < _FORGET_SECONDS
