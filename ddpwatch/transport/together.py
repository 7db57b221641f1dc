"""Runs one step of a call that every rank makes, so that an error on one leaves none waiting.

`check`, `verify`, `manifest` and `resync` are each a few such steps.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from ddpwatch.core.log import log
from ddpwatch.core.ranks import format_ranks, group_ranks
from ddpwatch.core.text import describe_error, printable
from ddpwatch.transport.collectives import CollectiveTransport

_RESULT, _ERROR = b"+", b"!"
"""The first byte of each message."""
_MAX_CAUSES = 3
_MAX_TEXT = 2000


class RankFailedError(RuntimeError):
    """Some rank could not do its part of a step. The message names the rank and the cause."""


class Gathered(NamedTuple):
    """What the root rank decides on. Both are keyed by global rank, in ascending order."""

    results: dict[int, bytes]
    errors: dict[int, str]
    """The cause, for each rank whose work raised. Empty unless the step has an `on_error`."""


def together(
    transport: CollectiveTransport,
    work: Callable[[], bytes],
    decide: Callable[[Gathered], bytes],
    *,
    on_error: Callable[[Exception], object] | None = None,
    senders: Sequence[int] | None = None,
) -> bytes:
    """Runs `work` on each rank and `decide` on the root, and returns the decision on every rank.

    If `work` raises, that rank raises its own error and the others raise RankFailedError. With
    `on_error`, `decide` makes do with the other ranks' results, and the rank that failed passes
    its error to `on_error` once the step is over. If `decide` raises, all raise RankFailedError.
    Either way, every rank has made the same collectives, so the group stays usable.

    With `senders`, only those ranks work. Use it for large results from a few ranks, since a
    gather pads every rank's message to the longest.
    """
    message, own_error, decide_error = b"", None, None
    if senders is None or transport.rank in senders:
        try:
            message = _RESULT + work()
        except Exception as error:
            message, own_error = _ERROR + describe_error(error).encode(), error
    messages, answer = _gather(transport, message, senders), b""
    if transport.rank == transport.root:
        try:
            gathered = _split(messages)
            if gathered.errors and on_error is None:
                answer = _ERROR + describe_failures(gathered.errors).encode()
            else:
                answer = _RESULT + decide(gathered)
        except Exception as error:
            log.debug("ddpwatch: traceback of the fault in a blocking call", exc_info=error)
            cause = describe_failures({transport.root: describe_error(error)})
            answer, decide_error = _ERROR + cause.encode(), error
    answer = transport.broadcast(answer, transport.root)
    if own_error is not None:
        if on_error is None:
            raise own_error
        on_error(own_error)
    if not answer.startswith(_RESULT):
        raise RankFailedError(_text(answer)) from decide_error
    return answer[1:]


def failing(error: Exception) -> Callable[[], NoReturn]:
    """Returns the `work` of a rank that failed before the step, as on a bad argument."""

    def work() -> NoReturn:
        raise error

    return work


def describe_failures(errors: Mapping[int, str]) -> str:
    """Writes "OSError: boom (on ranks 1, 2)" for each of the first few causes."""
    by_cause = list(group_ranks(errors.items()).items())
    causes = [f"{cause} (on {format_ranks(ranks)})" for cause, ranks in by_cause[:_MAX_CAUSES]]
    if others := [rank for _, ranks in by_cause[_MAX_CAUSES:] for rank in ranks]:
        causes.append(f"other trouble on {format_ranks(others)}")
    return "; ".join(causes)


def _gather(
    transport: CollectiveTransport, message: bytes, senders: Sequence[int] | None
) -> dict[int, bytes]:
    """Returns the messages by rank on the root, and nothing on the other ranks."""
    if senders is None:
        gathered = transport.gather(message, transport.root)
        return dict(zip(transport.ranks, gathered, strict=False))
    messages = {}
    for rank in sorted(set(senders)):
        received = transport.broadcast(message if rank == transport.rank else b"", rank)
        if transport.rank == transport.root:
            messages[rank] = received
    return messages


def _split(messages: Mapping[int, bytes]) -> Gathered:
    results = {rank: data[1:] for rank, data in messages.items() if data.startswith(_RESULT)}
    errors = {rank: _text(data) for rank, data in messages.items() if rank not in results}
    return Gathered(results, errors)


def _text(message: bytes) -> str:
    if not message.startswith(_ERROR):
        return "a message that belongs to another collective call"
    return printable(message[1:].decode(errors="replace"), _MAX_TEXT)
