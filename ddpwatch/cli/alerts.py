"""Write Prometheus alerting rules, a scrape config and a Grafana dashboard to a folder."""

import argparse
from pathlib import Path

from ddpwatch import alerting
from ddpwatch.cli import fail
from ddpwatch.core.drafts import drafted
from ddpwatch.core.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default="ddpwatch-alerts",
        metavar="FOLDER",
        help="made if it does not exist (default: %(default)s)",
    )
    parser.add_argument(
        "--force", action="store_true", help="replace files that differ from the shipped ones"
    )


def run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder
    contents = {folder / name: alerting.read(name) for name in alerting.FILES}
    try:
        if folder.exists() and not folder.is_dir():
            return fail("alerts", f"{folder} is not a folder")
        edited = [p.name for p, data in contents.items() if p.exists() and p.read_bytes() != data]
        if edited and not arguments.force:
            return fail(
                "alerts",
                f"{folder} already holds a different {' and '.join(edited)}, so nothing was "
                "written; name another folder, or pass --force",
            )
        folder.mkdir(parents=True, exist_ok=True)
        for path, data in contents.items():
            # A full disk must not leave Prometheus half a file.
            with drafted(path, data.decode()) as draft:
                draft.replace(path)
            print(f"{printable(str(path), 1000)}: {alerting.FILES[path.name]}")
    except OSError as error:
        return fail("alerts", f"cannot write to {folder}: {error}")
    return 0
