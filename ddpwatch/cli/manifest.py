"""Write a checkpoint's manifest: each tensor's name, shape, dtype and fingerprint.

Exits with 0 if it was written, and with 2 if not.
"""

import argparse
import sys
from contextlib import closing

from ddpwatch.cli.reading import TROUBLE, emit, run_reader
from ddpwatch.core.text import listed

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a checkpoint file, index or folder")
    parser.add_argument("-o", "--output", metavar="FILE", help="write to this file, not to stdout")
    parser.add_argument(
        "--dtype", help="read floating-point weights as if cast to this, such as bfloat16"
    )
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--optimizer", action="store_true", help="include the optimizer's state")
    scope.add_argument("--key", default="", help="take only what lies under this key or prefix")


def run(arguments: argparse.Namespace) -> int:
    def complain(reason: str) -> None:
        print(f"ddpwatch manifest: {reason}", file=sys.stderr)

    return run_reader(lambda: _run(arguments), complain)


def _run(arguments: argparse.Namespace) -> int:
    # Imported here, so that --help does not wait for torch.
    from ddpwatch.checkpoints.errors import prefix_errors
    from ddpwatch.checkpoints.manifest import as_text, require_replaceable
    from ddpwatch.checkpoints.progress import ProgressBar
    from ddpwatch.checkpoints.to_manifest import manifest_of_file

    path, output = arguments.checkpoint, arguments.output
    dtype = None if arguments.dtype is None else _dtype(arguments.dtype)
    if output not in (None, "-"):
        with prefix_errors(output):  # Fail now, and not after minutes of reading.
            require_replaceable(output)
    with prefix_errors(path), closing(ProgressBar(sys.stderr, "reading")) as bar:
        made, left = manifest_of_file(path, dtype, arguments.key, bar, state=arguments.optimizer)
    if left:
        print(f"ddpwatch manifest: left out {listed(left)}; see --key", file=sys.stderr)
    if output in (None, "-"):
        return 0 if emit(as_text(made).rstrip(), "manifest") else TROUBLE
    with prefix_errors(output):
        made.save(output)
    return 0


def _dtype(text: str) -> str:
    import torch

    from ddpwatch.checkpoints import CheckpointError

    name = text.strip().lower().removeprefix("torch.")
    dtype = vars(torch).get(_SHORT_NAMES.get(name, name))
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise CheckpointError(f"--dtype {text}: not a floating-point dtype, such as bfloat16")
    return str(dtype).removeprefix("torch.")
