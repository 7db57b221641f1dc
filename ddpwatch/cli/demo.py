"""Train on three CPU ranks, plant a fault, and show what ddpwatch says."""

import argparse
import multiprocessing
import multiprocessing.connection
import signal
import sys
import tempfile

from ddpwatch.cli import hide_numpy_warning
from ddpwatch.core.options import DEFAULT_PORT, validated

_FAULTS = ("bypass", "bit-flip", "scheduler")
_RANKS = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fault", choices=_FAULTS, default=_FAULTS[0], help="default: bypass")
    parser.add_argument("--serve", action="store_true", help="keep serving metrics until Ctrl-C")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    try:
        port = validated("port", arguments.port) if arguments.serve else None
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    context = multiprocessing.get_context("spawn")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_rank, args=(rank, f"{folder}/store", arguments.fault, port))
            for rank in range(_RANKS)
        ]
        try:
            for process in ranks:
                process.start()
            while not any(p.exitcode for p in ranks) and any(p.is_alive() for p in ranks):
                multiprocessing.connection.wait([p.sentinel for p in ranks if p.is_alive()], 1)
            return int(any(process.exitcode for process in ranks))
        except KeyboardInterrupt:
            return 0 if arguments.serve else 130
        finally:
            for process in ranks:
                if process.is_alive():
                    process.terminate()
                    process.join()


def _rank(rank: int, store: str, fault: str, port: int | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    hide_numpy_warning()
    from ddpwatch.cli.demo_job import train

    sys.exit(train(rank, _RANKS, store, fault, port))
