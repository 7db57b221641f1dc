"""What the commands that read checkpoints have in common."""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ddpwatch.core.text import describe_error

TROUBLE = 2
INTERRUPTED = 130  # As a shell reports Ctrl-C.
_OWN_CODES = {64 + code: code for code in (0, 1, TROUBLE, INTERRUPTED)}
"""The child process adds 64 to its exit code, which tells it from that of a library."""


def run_reader(command: Callable[[], int], complain: Callable[[str], None]) -> int:
    """Runs a command. Any failure returns TROUBLE, since exit code 1 would mean "different"."""

    def guarded() -> int:
        try:
            with _quiet_torch_on_one_thread():
                return command()
        except Exception as error:
            known = type(error).__name__ == "CheckpointError"  # Importing the class needs torch.
            complain(str(error) if known else describe_error(error))
            return TROUBLE

    try:
        return guarded() if "torch" in sys.modules else _in_child(guarded, complain)
    except KeyboardInterrupt:
        return INTERRUPTED


def _in_child(command: Callable[[], int], complain: Callable[[str], None]) -> int:
    """Runs it in a child, since libraries such as OpenBLAS call exit(1) when memory is short."""
    try:
        child = os.fork()
    except OSError as error:
        complain(f"cannot start a process: {error.strerror}")
        return TROUBLE
    if not child:
        code = TROUBLE
        try:
            code = command()
        except KeyboardInterrupt:
            code = INTERRUPTED
        finally:
            os._exit(64 + code)
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    try:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except KeyboardInterrupt:
        os.kill(child, signal.SIGTERM)
        raise
    if code not in _OWN_CODES:
        how = f"signal {-code}" if code < 0 else f"exit code {code}"
        complain(f"the process that reads the files ended with {how}; it may be short of memory")
    return _OWN_CODES.get(code, TROUBLE)


def emit(text: str, command: str) -> bool:
    """Prints the result, and returns False if that failed. A closed pipe is no failure."""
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
