"""Finds out through the store which ranks have come to a blocking call, or to a trainer's save."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist

from ddpwatch.compat import internals
from ddpwatch.core.context import World
from ddpwatch.core.log import log
from ddpwatch.core.ranks import format_ranks
from ddpwatch.transport.collectives import CollectiveTransport
from ddpwatch.transport.store import StoreClient, StoreConnector, StoreUnreachable

_POLLS, _ASKING_POLL = 10, 7
"""The polls in one timeout, and the one that asks. The rest leave the others time to answer."""
_JOIN_SECONDS = 1.0

_ALL, _SOME = b"all", b"some"
_FIRST_PAUSE, _PAUSE_SHARE = 0.002, 0.05
"""The pauses grow with the wait, since all ranks poll for as long as one of them saves."""


@contextlib.contextmanager
def roll_call(
    call: str, world: World, group: dist.ProcessGroup | None, timeout: float
) -> Iterator[None]:
    """Wraps a call that every rank of `group` must make, and logs who is absent after `timeout`.

    A call that ends in time sends nothing. In a longer one, the rank that has waited longest puts a
    random number into the store, and every rank that is inside such a call answers with its rank.
    """
    if world.size == 1:
        yield
        return
    caller = _Caller(call, world, group or internals.default_group(), timeout)
    thread = threading.Thread(target=caller.run, name="ddpwatch-roll-call", daemon=True)
    with contextlib.suppress(RuntimeError):  # No thread can be started at shutdown.
        thread.start()
    try:
        yield
    finally:
        caller.done.set()
        if thread.is_alive():
            thread.join(_JOIN_SECONDS)


class _Caller:
    """One rank's part in a roll call."""

    def __init__(self, call: str, world: World, group: dist.ProcessGroup, timeout: float) -> None:
        self.done = threading.Event()
        self._call, self._rank, self._timeout = call, world.rank, timeout
        self._group, self._key = group, f"dw/roll/{group.group_name}"
        # The job's own client may be blocked in this very call.
        self._store = StoreClient(StoreConnector(world).open)

    def run(self) -> None:
        with contextlib.suppress(StoreUnreachable):
            self._poll()

    def _poll(self) -> None:
        store, own = self._store, secrets.token_hex(8).encode()
        seen, polls, asked = b"", 0, False
        while not self.done.wait(self._timeout / _POLLS):
            polls += 1
            question = store.peek(self._key)
            asked |= polls > 1 and question != seen
            if polls == _ASKING_POLL and not asked:
                question = store.swap(self._key, question, own)
            if question and question != seen:
                store.append(self._answers(question), b"%d," % self._rank)
            seen = question
            if polls == _POLLS and question == own:
                self._log(store.peek(self._answers(own)))
        if seen == own:
            store.delete(self._answers(own))
            store.delete(self._key)

    def _answers(self, question: bytes) -> str:
        return f"{self._key}/{question.hex()[:32]}"

    def _log(self, answers: bytes) -> None:
        present = {int(rank) for rank in answers.split(b",") if rank.isdigit()}
        if absent := set(dist.get_process_group_ranks(self._group)) - present:
            log.warning(
                "ddpwatch: %s on rank %d has waited %g s for %s to make the same call, and waits "
                "on. It is a collective, so every rank must call it: do not put it under "
                "`if rank == 0`. If they do, they are late, hung or dead",
                *(self._call, self._rank, self._timeout, format_ranks(absent)),
            )


class SaveBarrier:
    """A barrier with a timeout, after which all ranks agree on whether everyone arrived.

    A trainer can be made to save on some ranks only. A collective there would hang the job, or be
    paired with another rank's all-reduce, so this uses the store.
    """

    def __init__(self, transport: CollectiveTransport, timeout: float | None = None) -> None:
        """A collective. The default `timeout` is that of the job's own store."""
        # Keys outlive a restart of the job, so the ranks agree on a fresh prefix.
        token = transport.broadcast(secrets.token_hex(8).encode(), 0)
        self._prefix = f"dw/save/{token.decode()}"
        self._rank, self._size, self._timeout = transport.rank, len(transport.ranks), timeout
        self._step, self._number = -1, 0
        self._used: list[str] = []

    def all_arrive(self, step: int, *, failed: bool = False) -> bool:
        """Waits one timeout at most. Every rank that asks gets the same answer, however late.

        A rank that has `failed` does not count and does not wait, and then nor do the others.
        """
        self._step, self._number = step, self._number + 1 if step == self._step else 0
        if self._size == 1:
            return not failed
        store, key = internals.default_store(), f"{self._prefix}/{step}/{self._number}"
        count, answer = f"{key}/count", f"{key}/answer"
        last = not failed and store.add(count, 1) == self._size
        timeout, start = self._timeout or internals.timeout_of(store), time.monotonic()
        # The job's client serves one call at a time, so this polls instead of waiting on it.
        while not (last or failed or store.check([answer])):
            if (waited := time.monotonic() - start) >= timeout:
                break
            time.sleep(max(_FIRST_PAUSE, waited * _PAUSE_SHARE))
        everyone = store.compare_set(answer, "", (_ALL if last else _SOME).decode()) == _ALL
        if everyone and self._rank == 0:  # Otherwise a rank may yet come and ask.
            self._used += count, answer
        return everyone

    def clean_up(self) -> None:
        """Deletes the keys. Call it after a collective, which shows that all have read them."""
        while self._used:
            internals.default_store().delete_key(self._used.pop())
