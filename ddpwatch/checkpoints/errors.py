"""The error that reading a checkpoint raises, and how other failures are turned into it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ddpwatch.core.text import first_line, printable


class CheckpointError(ValueError):
    """A checkpoint cannot be read or compared. The message is one line: the path, then why."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message, limit=2000))


class Unusable(Exception):
    """The cause of a failure, raised by code that does not know the user's name for the file."""


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Turns any exception into a CheckpointError whose message begins with `subject`."""
    try:
        yield
    except CheckpointError:
        raise
    except Unusable as error:
        raise CheckpointError(f"{subject}: {error}") from error
    except OSError as error:
        raise CheckpointError(f"{subject}: {error.strerror or error}") from error
    except MemoryError as error:
        raise CheckpointError(f"{subject}: not enough memory to read it") from error
    except Exception as error:
        # Damaged bytes decode to any structure at all, so any exception can follow from them.
        detail = printable(first_line(error))
        raise CheckpointError(
            f"{subject}: damaged, or in a layout that ddpwatch does not know "
            f"({type(error).__name__}: {detail})"
        ) from error
