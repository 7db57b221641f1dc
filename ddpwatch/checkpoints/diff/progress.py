"""A progress bar that appears only on a terminal, and only once the work proves long."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

_DELAY_SECONDS = 0.5
_REDRAW_SECONDS = 0.1
_BAR_WIDTH = 30


class ProgressBar:
    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream = stream if stream.isatty() else None
        self._clock = clock
        self._start = clock()
        self._next_draw = self._start + _DELAY_SECONDS
        self._total = self._done = self._limit = self._drawn = 0

    def expect(self, amount: int) -> None:
        self._total += amount

    @contextmanager
    def task(self, amount: int) -> Iterator[None]:
        """Counts as exactly `amount`, though a tensor that differs is partly read twice."""
        self._limit = self._done + amount
        yield
        self.advance(amount)

    def advance(self, amount: int) -> None:
        self._done = min(self._done + amount, self._limit)
        if self._stream is None or not self._done or (now := self._clock()) < self._next_draw:
            return
        self._next_draw = now + _REDRAW_SECONDS
        share = self._done / self._total
        left = (now - self._start) * (1 - share) / share
        bar = "#" * round(share * _BAR_WIDTH)
        line = f"comparing [{bar:-<{_BAR_WIDTH}}] {share:4.0%}  {left:.0f} s left"
        self._draw(line[: shutil.get_terminal_size().columns - 1])

    def close(self) -> None:
        if self._drawn:
            self._draw("")

    def _draw(self, line: str) -> None:
        if self._stream is not None:
            self._stream.write(f"\r{line:<{self._drawn}}\r")
            self._stream.flush()
            self._drawn = len(line)
