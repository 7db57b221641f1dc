"""Print the newest checkpoint in a folder that was healthy when it was saved, and is intact.

Exits with 0 if there is one, 1 if there is none and 2 if the folder could not be read.
"""

import argparse
import sys

from ddpwatch.cli.reading import TROUBLE, emit, run_reader
from ddpwatch.core.text import printable

FOUND, NONE = 0, 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="the folder that holds the checkpoints")


def run(arguments: argparse.Namespace) -> int:
    return run_reader(lambda: _run(arguments.folder), _say)


def _run(folder: str) -> int:
    # Imported here, so that --help does not wait for torch.
    from ddpwatch.checkpoints.last_good import find_last_good

    if (path := find_last_good(folder, _say)) is None:
        _say(f"there is no good checkpoint in {printable(folder, 1000)}")
        return NONE
    return FOUND if emit(str(path), "last-good") else TROUBLE


def _say(text: str) -> None:
    print(f"ddpwatch last-good: {text}", file=sys.stderr)
