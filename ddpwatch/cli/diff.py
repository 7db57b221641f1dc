"""Tell whether checkpoints hold the same model, and which tensors differ.

Exits with 0 if they are the same, 1 if they differ or one was saved during a fault, and 2 if they
could not be compared.
"""

import argparse
import json
import sys
from contextlib import closing

from ddpwatch.cli.reading import TROUBLE, emit, run_reader

SAME, DIFFERENT = 0, 1
_JSON_FORMAT = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "first", metavar="A", help="a checkpoint file, index or folder, or a manifest"
    )
    parser.add_argument("others", metavar="B", nargs="+", help="checkpoints to compare with A")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument(
        "--all", action="store_true", help="compare every tensor, optimizer state included"
    )
    scope.add_argument(
        "--key",
        action="append",
        default=[],
        help="compare only what lies under this key or name prefix; "
        "give it once, or once for each checkpoint, with '' for its model",
    )
    parser.add_argument(
        "--limit",
        type=_row_count,
        default=20,
        metavar="N",
        help="rows in each table; 0 shows all (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    def complain(reason: str) -> None:
        print(f"ddpwatch diff: {reason}", file=sys.stderr)
        if arguments.json:
            emit(_as_json({"status": "trouble", "error": reason}), "diff")

    return run_reader(lambda: _run(arguments), complain)


def _run(arguments: argparse.Namespace) -> int:
    # Imported here, so that --help does not wait for torch.
    from ddpwatch.checkpoints.diff import compare, open_sides
    from ddpwatch.checkpoints.diff_output import as_json_fields, as_text
    from ddpwatch.checkpoints.errors import prefix_errors
    from ddpwatch.checkpoints.progress import ProgressBar

    paths = [arguments.first, *arguments.others]
    with prefix_errors(" and ".join(paths)), closing(ProgressBar(sys.stderr)) as progress:
        result = compare(open_sides(paths, arguments.key, everything=arguments.all), progress)
    text = _as_json(as_json_fields(result)) if arguments.json else as_text(result, arguments.limit)
    if not emit(text, "diff"):
        return TROUBLE
    return SAME if result.status == "same" else DIFFERENT


def _as_json(fields: dict[str, object]) -> str:
    return json.dumps({"format": _JSON_FORMAT, **fields}, indent=2, allow_nan=False)


def _row_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of rows, not {text!r}")
    return int(text)
