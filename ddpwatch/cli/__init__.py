"""The `ddpwatch` command. Each subcommand is a module with `configure` and `run`."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence

from ddpwatch.core.release import missing_extension, version
from ddpwatch.core.text import printable

_COMMANDS = ("run", "demo", "info", "selftest", "report", "diff", "manifest", "last-good", "alerts")
_NEED_KERNELS = ("run", "demo", "info", "selftest", "manifest", "last-good")


def hide_numpy_warning() -> None:
    """Hides torch's warning that NumPy is not installed. ddpwatch has no use for NumPy."""
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")


def fail(command: str, reason: str) -> int:
    """Prints why the command cannot go on, and returns the exit code for that."""
    print(f"ddpwatch {command}: {printable(reason, 1000)}", file=sys.stderr)
    return 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ddpwatch",
        description="Finds out when the replicas of a PyTorch training job part, and why.",
    )
    parser.add_argument("--version", action="version", version=version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.configure(command)
        command.set_defaults(handler=module.run, subcommand=name)
    arguments = parser.parse_args(argv)
    if arguments.subcommand in _NEED_KERNELS and (problem := missing_extension()):
        print(problem, file=sys.stderr)
        return 2
    if arguments.subcommand != "run":  # The user's script may need it.
        hide_numpy_warning()
    return int(arguments.handler(arguments))
