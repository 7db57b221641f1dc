"""A progress bar that appears only on a terminal, and only if the work takes long."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from tqdm import tqdm

_FORMAT = "{desc} |{bar:30}| {percentage:3.0f}%  {remaining} left"


class ProgressBar:
    """Counts the elements that have been read."""

    def __init__(self, stream: TextIO, verb: str = "comparing") -> None:
        self._bar = tqdm(
            desc=verb,
            total=0,
            file=stream,
            disable=None,
            delay=0.5,
            leave=False,
            bar_format=_FORMAT,
        )
        self._left = 0
        self.close = self._bar.close

    def expect(self, amount: int) -> None:
        self._bar.total = (self._bar.total or 0) + amount

    @contextmanager
    def task(self, amount: int) -> Iterator[None]:
        """Counts the work inside as exactly `amount`, though part of a tensor may be read twice."""
        self._left = amount
        yield
        self.advance(amount)

    def advance(self, amount: int) -> None:
        self._bar.update(step := min(amount, self._left))
        self._left -= step
