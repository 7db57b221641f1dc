"""Runs a computation twice, and keeps a checksum of each result. Nothing here waits for a GPU."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.compute.likeness import shared_flags
from ddpwatch.core.computations import HASH_BYTES, NO_RESULT, Computation, Mismatch
from ddpwatch.fingerprints.reading import PendingChecksums, start_checksums

T = TypeVar("T")

_HELD_BYTES = 1 << 20
"""Results are read together until they take this much memory, since each read costs time."""


class Run(NamedTuple):
    """A computation that was run twice."""

    computation: Computation
    device: str
    case: int | None = None
    """Its place among the test computation's cases, if it is one of them."""


class Outcome(NamedTuple):
    """What the runs have shown. `Computed` describes the first two fields."""

    checked: int
    hashes: bytes
    mismatches: tuple[Mismatch, ...]


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Keeps the job's autocast, modes and autograd away from the block's operations."""
    with internals.without_overrides(), internals.without_autocast(), internals.unobserved():
        yield


class Repeats:
    """The runs of one check. After `flush` it holds no tensor, and any thread may read it."""

    def __init__(self, dropped: Collection[str] = ()) -> None:
        self.dropped = dropped
        self.errors: list[tuple[Computation, Exception]] = []
        """The computations that could not run, except for a lack of memory."""
        self.disturbed = False
        """Another thread has changed a flag between two runs, so that they may rightly differ."""
        self._runs: list[Run] = []
        self._reads: list[PendingChecksums] = []
        self._held: list[Tensor] = []
        self._noted: list[tuple[Run, PendingChecksums, PendingChecksums]] = []

    def run_twice(self, run: Run, prepare: Callable[[], Callable[[], Tensor]]) -> None:
        """`prepare` makes the operands, and returns a call that makes a new result from them."""
        if run.computation.name in self.dropped:
            return
        try:
            compute = self.watching_flags(run.device, prepare())
            first = compute()
            if 2 * first.nbytes < _HELD_BYTES:
                self._held += first, compute()
                self._runs.append(run)
                if sum(each.nbytes for each in self._held) >= _HELD_BYTES:
                    self.flush()
            else:
                read = start_checksums([first])
                del first
                self.note(run, read, start_checksums([compute()]))
        except Exception as error:
            self.note_error(run.computation, error)

    def watching_flags(self, device: str, call: Callable[[], T]) -> Callable[[], T]:
        """Returns a call that does the same, and then sets `disturbed` if a flag has changed."""
        before = shared_flags(device)

        def watched() -> T:
            result = call()
            if shared_flags(device) != before:
                self.disturbed = True
            return result

        return watched

    def note(self, run: Run, first: PendingChecksums, second: PendingChecksums) -> None:
        """Takes a run whose results the caller has read. Several threads may call this."""
        self._noted.append((run, first, second))

    def note_error(self, computation: Computation, error: Exception) -> None:
        if not isinstance(error, torch.OutOfMemoryError):
            self.errors.append((computation, error.with_traceback(None)))  # That holds tensors.

    def flush(self) -> None:
        if self._held:
            self._reads.append(start_checksums(self._held))
            self._held = []

    def done(self) -> bool:
        noted = (read for _, *reads in self._noted for read in reads)
        return all(read.done() for reads in (self._reads, noted) for read in reads)

    def outcome(self, cases: int) -> Outcome:
        """Waits for the device, unless `done`."""
        checked, sums, failed = 0, defaultdict[int | None, int](int), Counter[Run]()
        for run, first, second in self._checksums():
            if first and second:  # A result that could not be read has 0.
                checked += 1
                sums[run.case] += first
                failed[run] += first != second
        unrepeated = {run.case for run in +failed}
        hashes = (
            _short(sums[case]) if case in sums and case not in unrepeated else NO_RESULT
            for case in range(cases)
        )
        return Outcome(checked, b"".join(hashes), _by_operator(+failed))

    def _checksums(self) -> Iterable[tuple[Run, int, int]]:
        values = [value for read in self._reads for value in read.result().values]
        yield from zip(self._runs, values[::2], values[1::2], strict=True)
        for run, first, second in self._noted:
            yield run, first.result().values[0], second.result().values[0]


def _short(checksum: int) -> bytes:
    """Reduces by a prime, so that every bit counts. The result is never `NO_RESULT`."""
    return (checksum % 65521 + 1).to_bytes(HASH_BYTES, "little")


def _by_operator(failed: Counter[Run]) -> tuple[Mismatch, ...]:
    examples, counts = dict[tuple[str, str], Computation](), Counter[tuple[str, str]]()
    for run, count in failed.most_common():
        examples.setdefault(key := (run.computation.name, run.device), run.computation)
        counts[key] += count
    return tuple(Mismatch(examples[key], key[1], count) for key, count in counts.items())
