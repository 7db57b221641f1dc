"""What the commands that read checkpoints have in common."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TROUBLE = 2
INTERRUPTED = 130  # As a shell reports Ctrl-C.


def run_reader(command: Callable[[], int]) -> int:
    try:
        with _quiet_torch_on_one_thread():
            return command()
    except KeyboardInterrupt:
        return INTERRUPTED


def emit(text: str, command: str) -> bool:
    """Returns False if the result could not be written. A reader such as `head` may leave early."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Python flushes again at exit, and a second failure would replace the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print(f"ddpwatch {command}: cannot write the result: {error.strerror}", file=sys.stderr)
            return False
    return True


@contextmanager
def _quiet_torch_on_one_thread() -> Iterator[None]:
    with warnings.catch_warnings():
        # torch's remarks on NumPy and on sparse tensors would bury the one line that matters.
        warnings.simplefilter("ignore", UserWarning)
        import torch

        threads = torch.get_num_threads()
        # Blocks are small, and beside a training job a thread pool mostly waits for itself.
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
