"""The keys in the store. They are short, since every rank sends one at each poll."""

from dataclasses import dataclass

RANKS_PER_INBOX = 256
"""Keeps each value far below the size at which a TCPStore drops the connection."""
KEPT_MESSAGES = 256


def lobby(ordinal: int, rank: int) -> str:
    """For the rendezvous. `ordinal` tells apart the monitors of one job."""
    return f"dw/lobby/{ordinal}/{rank // RANKS_PER_INBOX}"


@dataclass(frozen=True)
class RunKeys:
    """The keys of one monitor, under the prefix from its rendezvous."""

    prefix: str

    def inbox(self, rank: int) -> str:
        return f"{self.prefix}/i{rank // RANKS_PER_INBOX}"

    def detail(self, rank: int, step: int, key: int) -> str:
        return f"{self.prefix}/d{rank}/{step}/{key:x}"

    def ending(self, rank: int) -> str:
        return f"{self.prefix}/h{rank}"

    def message(self, number: int) -> str:
        return f"{self.prefix}/b{number % KEPT_MESSAGES}"

    @property
    def latest(self) -> str:
        return f"{self.prefix}/l"

    @property
    def recap(self) -> str:
        return f"{self.prefix}/s"

    @property
    def commit(self) -> str:
        return f"{self.prefix}/g"
