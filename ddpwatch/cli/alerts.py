"""Write Prometheus alerting rules, a scrape config, a Grafana dashboard and the runbook."""

import argparse
import re
import shlex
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
    parser.add_argument(
        "--runbook-url",
        type=_url,
        default=alerting.RUNBOOK_URL,
        metavar="URL",
        help="where you will publish runbook.html (default: on Prometheus itself)",
    )


def _url(text: str) -> str:
    """It goes into a quoted YAML string, which Prometheus reads as a template."""
    url = text.strip().partition("#")[0]
    if text == alerting.RUNBOOK_URL or (
        re.fullmatch(r"\w+://[^\s'{}]+", url) and url.isprintable()
    ):
        return url
    raise argparse.ArgumentTypeError("give a whole URL, such as https://wiki/runbook.html")


def run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder
    contents = {folder / name: alerting.read(name) for name in alerting.FILES}
    urls = alerting.RUNBOOK_URL.encode(), arguments.runbook_url.encode()
    contents[folder / "rules.yml"] = contents[folder / "rules.yml"].replace(*urls)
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
        for (path, data), meaning in zip(contents.items(), alerting.FILES.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            # A full disk must not leave Prometheus half a file.
            with drafted(path, data.decode()) as draft:
                draft.replace(path)
            print(f"{printable(str(path), 1000)}: {meaning}")
    except OSError as error:
        return fail("alerts", f"cannot write to {folder}: {error}")
    if arguments.runbook_url == alerting.RUNBOOK_URL:
        flag = shlex.quote(f"--web.user-assets={(folder / 'runbook').absolute()}")
        print(f"For the alerts' links to work, start Prometheus with {printable(flag, 1000)}")
    return 0
