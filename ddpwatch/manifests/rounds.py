"""Brings the ranks' pieces together. Only sums travel, a bounded number of them at a time.

The tensors are dealt out by name, so that in a large job no rank has to hold every rank's sums.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ddpwatch.core import codec
from ddpwatch.core.ranks import group_ranks, spell
from ddpwatch.core.text import describe_error
from ddpwatch.manifests.assembly import assemble, with_lacking
from ddpwatch.manifests.records import Contribution, WholeTensor
from ddpwatch.transport.collectives import CollectiveTransport

ROUND_BYTES = 1 << 20


@dataclass(frozen=True)
class _Notice:
    """What a rank has to say before the rounds or after them, or all ranks together."""

    failure: str = ""
    nbytes: int = 0
    wholes: tuple[WholeTensor, ...] = ()


@dataclass(frozen=True)
class _Round:
    """A rank's contributions to the tensors of one round."""

    contributions: tuple[Contribution, ...]


class RankFailedError(ValueError):
    """Some ranks could not do their part. Every rank raises it."""


def whole_tensors(
    transport: CollectiveTransport, own: Sequence[Contribution], failure: str = ""
) -> dict[str, WholeTensor]:
    """A collective. A rank with a `failure` takes part only so that the others learn of it."""
    if len(transport.ranks) == 1:
        return with_lacking({whole.name: whole for whole in _assembled(transport, [own])})
    sizes = (len(c.name) + sum(len(p.record) + len(p.edges) for p in c.pieces) for c in own)
    count = _agree(transport, _Notice(failure, sum(sizes))).nbytes // ROUND_BYTES + 1
    dealt: list[list[Contribution]] = [[] for _ in range(count)]
    for each in own:
        dealt[zlib.crc32(each.name.encode(errors="replace")) % count].append(each)
    received = []
    for number, contributions in enumerate(dealt):
        owner = transport.ranks[number % len(transport.ranks)]
        gathered = transport.gather(codec.encode(_Round(tuple(contributions))), owner)
        received += [gathered] if owner == transport.rank else []
    try:
        rounds = ([codec.decode(_Round, data).contributions for data in each] for each in received)
        notice = _Notice(wholes=tuple(w for each in rounds for w in _assembled(transport, each)))
    except Exception as error:
        notice = _Notice(describe_error(error))
    return with_lacking({whole.name: whole for whole in _agree(transport, notice).wholes})


def _assembled(
    transport: CollectiveTransport, by_rank: Sequence[Sequence[Contribution]]
) -> list[WholeTensor]:
    by_name: dict[str, list[tuple[int, Contribution]]] = defaultdict(list)
    for rank, contributions in zip(transport.ranks, by_rank, strict=True):
        for each in contributions:
            by_name[each.name].append((rank, each))
    return [assemble(name, given) for name, given in by_name.items()]


def _agree(transport: CollectiveTransport, own: _Notice) -> _Notice:
    gathered, data = transport.gather(codec.encode(own), transport.root), b""
    if transport.rank == transport.root:
        try:
            data = codec.encode(_merged(transport, [codec.decode(_Notice, n) for n in gathered]))
        except ValueError as error:  # The ranks are in different calls.
            data = codec.encode(_Notice(describe_error(error)))
    agreed = codec.decode(_Notice, transport.broadcast(data, transport.root))
    if agreed.failure:
        raise RankFailedError(f"ddpwatch: cannot fingerprint the whole tensors: {agreed.failure}")
    return agreed


def _merged(transport: CollectiveTransport, notices: Sequence[_Notice]) -> _Notice:
    by_rank = zip(transport.ranks, notices, strict=True)
    for text, ranks in group_ranks((r, n.failure) for r, n in by_rank if n.failure).items():
        return _Notice(f"{text} (on {spell(ranks)})")
    # A gather pads what each rank sends to the longest.
    nbytes = max(notice.nbytes for notice in notices) * len(notices)
    return _Notice("", nbytes, tuple(whole for notice in notices for whole in notice.wholes))
