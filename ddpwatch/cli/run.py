"""Run a training script unchanged, and watch the model that it trains."""

import argparse
import contextlib
import os

from ddpwatch.cli import fail
from ddpwatch.core import environment, options
from ddpwatch.core.environment import announce_disabled

_FLAGS = {
    "every": ("STEPS", "steps between checks"),
    "on_divergence": ("POLICY", "warn, raise or repair"),
    "tolerance": ("DRIFT", "a smaller relative drift raises no alarm"),
    "ignore": ("GLOBS", "tensors that are rank-local on purpose, separated by commas"),
    "timeout": ("SECONDS", "after which a rank counts as missing from a check"),
    "port": ("PORT", "where rank 0 serves /metrics, or none"),
    "address": ("ADDRESS", "which the metrics server binds"),
    "report_dir": ("FOLDER", "where reports and the job's record are written, or none"),
    "compute_checks": ("LEVEL", "how the devices are tested: basic, full or off"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # argparse would find the script's own --t ambiguous.
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.epilog = (
        "Example: torchrun --nproc-per-node 8 -m ddpwatch run --every 10 train.py --lr 0.1. "
        "Each option sets its DDPWATCH_* variable, and the other variables apply too."
    )
    defaults = options.Options()
    for name, (metavar, text) in _FLAGS.items():
        default = getattr(defaults, name)
        text += "" if default == () else f" (default: {default})"
        action = "append" if name == "ignore" else "store"
        parser.add_argument(_flag(name), metavar=metavar, help=text, action=action)
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    from ddpwatch.launch import script, watcher

    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        return fail("run", "name the script to run, as in: ddpwatch run train.py ARGS")
    target, *rest = command
    if not (arguments.module or os.path.exists(target)):
        hint = "; leave out the interpreter" if target.startswith(("python", "torchrun")) else ""
        return fail("run", f"there is no file {target}{hint}")
    try:
        if not (disabled := environment.disabled()):
            _export(arguments)
        start = script.module(target) if arguments.module else script.path(target)
    except (TypeError, ValueError, OSError) as error:
        return fail("run", str(error).removeprefix("ddpwatch: "))
    if disabled and environment.is_first_rank():
        announce_disabled()
    with contextlib.nullcontext() if disabled else watcher.watching():
        script.run_as_main(start, rest)
    return 0


def _export(arguments: argparse.Namespace) -> None:
    """Sets the options as variables, which also reach children and the script's own `attach`."""
    for name in _FLAGS:
        if (value := getattr(arguments, name)) is not None:
            text = ",".join(value) if isinstance(value, list) else value
            options.validated(name, text, _flag(name))
            os.environ[f"DDPWATCH_{name.upper()}"] = text
    options.resolve({})


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
