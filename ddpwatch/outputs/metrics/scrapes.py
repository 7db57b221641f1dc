"""Who scrapes a monitor, and whether they have seen its incident."""

import threading
import time

from ddpwatch.outputs.state import State

News = tuple[int, bool]

_FORGET_SECONDS = 600.0


def news_of(state: State) -> News:
    """What must not wait: it changes when an incident opens or closes."""
    return state.incidents, state.incident is not None


class Audience:
    """Once a Prometheus has come, others do not count: a probe or a curl raises no alert."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._visits: dict[bool, float] = {}
        self._told: dict[bool, News] = {}

    def arrived(self, prometheus: bool) -> None:
        with self._changed:
            self._visits[prometheus] = time.monotonic()

    def received(self, prometheus: bool, news: News) -> None:
        with self._changed:
            self._told[prometheus] = news
            self._changed.notify_all()

    def known(self) -> bool:
        with self._changed:
            return self._recent(True) or self._recent(False)

    def wait(self, news: News, deadline: float) -> bool:
        """Returns whether a scraper had `news`, or later news, by `deadline`."""

        def out() -> bool:
            told = self._told.get(self._recent(True))
            return told is not None and (told == news or told[0] >= max(news[0], 1))

        with self._changed:
            return self._changed.wait_for(out, deadline - time.monotonic())

    def _recent(self, prometheus: bool) -> bool:
        visit = self._visits.get(prometheus)
        return visit is not None and time.monotonic() - visit < _FORGET_SECONDS
