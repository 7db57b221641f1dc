"""Says whom a blocking call is waiting for, when some ranks have not made it."""

import contextlib
import secrets
import threading
from collections.abc import Iterator

import torch.distributed as dist

from ddpwatch.compat import internals
from ddpwatch.core.context import World
from ddpwatch.core.log import log
from ddpwatch.core.ranks import spell
from ddpwatch.transport.connection import StoreConnector
from ddpwatch.transport.store import StoreClient, StoreUnreachable

_POLLS, _ASKING_POLL = 10, 7
"""The polls in one timeout, and the one that asks. The rest leave the others time to answer."""
_JOIN_SECONDS = 1.0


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
                *(self._call, self._rank, self._timeout, spell(absent)),
            )
