"""Where things lie in the store. Keys are short, since every rank sends one at each poll."""

from dataclasses import dataclass

RANKS_PER_INBOX = 256
"""Keeps each value far below the size at which a TCPStore drops the connection."""
KEPT_MESSAGES = 256


def lobby(ordinal: int, rank: int) -> str:
    """`ordinal` tells apart the monitors of one job."""
    return f"dw/lobby/{ordinal}/{rank // RANKS_PER_INBOX}"


def reply(nonce: int) -> str:
    return f"dw/reply/{nonce:x}"


@dataclass(frozen=True)
class RunKeys:
    run: str

    def inbox(self, rank: int) -> str:
        return f"dw/{self.run}/i{rank // RANKS_PER_INBOX}"

    def detail(self, rank: int, step: int, key: int) -> str:
        return f"dw/{self.run}/d{rank}/{step}/{key:x}"

    def message(self, number: int) -> str:
        return f"dw/{self.run}/b{number % KEPT_MESSAGES}"

    @property
    def latest(self) -> str:
        return f"dw/{self.run}/l"

    @property
    def standing(self) -> str:
        return f"dw/{self.run}/s"

    @property
    def gate(self) -> str:
        return f"dw/{self.run}/g"
