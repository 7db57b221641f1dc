"""Gives the ranks a key prefix that no earlier run has used."""

import re
import secrets
import time
from collections.abc import Container

import torch.distributed as dist

from ddpwatch.core.ranks import Ranks
from ddpwatch.transport.store import StoreClient

_REQUEST = re.compile(rb"<(\d{1,7}):([0-9a-f]{16})>")
_PREFIX = re.compile(rb"dw/[0-9a-f]+")
_POLL_SECONDS = 0.005


class RendezvousHost:
    """The rank that chooses a key prefix that no earlier run has used.

    Keys outlive a restart of the job, so a prefix that a rank merely finds in the store may be old.
    Each guest therefore appends a random number to a well-known key, the lobby, and trusts only
    the host's reply to that number.
    """

    def __init__(self, store: StoreClient, random_bytes: int = 8) -> None:
        self.prefix = f"dw/{secrets.token_hex(random_bytes)}"
        self._store = store

    def answer(self, lobby: str, skipped: Container[int] = ()) -> bool:
        """Replies to new requests, except those of `skipped`. Returns whether there were any."""
        requests = _REQUEST.findall(self._store.drain(lobby))
        nonces = [nonce.decode() for rank, nonce in requests if int(rank) not in skipped]
        for nonce in nonces:
            self._store.put(_reply_key(nonce), self.prefix.encode())
        return bool(nonces)


class RendezvousGuest:
    """A rank that asks for the prefix. No method waits."""

    def __init__(self, store: StoreClient, lobby: str, rank: int) -> None:
        self._store, self._lobby, self._rank = store, lobby, rank
        self._nonce = secrets.token_hex(8)
        self.reply_key = _reply_key(self._nonce)

    def ask(self) -> None:
        self._store.append(self._lobby, f"<{self._rank}:{self._nonce}>".encode())

    def take_reply(self) -> str | None:
        if not _PREFIX.fullmatch(prefix := self._store.peek(self.reply_key)):
            return None
        self._store.delete(self.reply_key)
        return prefix.decode()


def agree_on_prefix(store: dist.Store, name: str, rank: int, ranks: Ranks) -> str:
    """Returns a fresh prefix once all of `ranks` have called this. The lowest is the host.

    A guest may return before the host does, and must hear from it before it calls this again.
    """
    client, lobby = StoreClient(lambda: store), f"dw/meet/{name}/{ranks[0]}"
    if rank != ranks[0]:
        guest = RendezvousGuest(client, lobby, rank)
        guest.ask()
        prefix = store.get(guest.reply_key).decode()
        client.delete(guest.reply_key)
        store.add(prefix, 1)
        return prefix
    host = RendezvousHost(client)
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    while store.add(host.prefix, 0) < len(ranks) - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("ddpwatch: every rank must make this call, and some have not")
        host.answer(lobby)
        time.sleep(_POLL_SECONDS)
    client.delete(host.prefix)
    return host.prefix


def _reply_key(nonce: str) -> str:
    return f"dw/reply/{nonce}"
