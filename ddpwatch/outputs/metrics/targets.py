"""The places to which metrics are sent, for jobs that cannot be scraped."""

import functools
import os
import secrets
import socket
import time
import urllib.error
import urllib.parse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import push_to_gateway, write_to_textfile
from prometheus_client.exposition import basic_auth_handler

from ddpwatch.core import environment
from ddpwatch.core.text import printable
from ddpwatch.outputs.metrics.registry import registry_of
from ddpwatch.outputs.state import MonitorState

PUSH_TIMEOUT = 5.0


@dataclass(frozen=True)
class Target:
    """A Pushgateway or a textfile."""

    description: str
    trouble: str
    """What to tell the user when `send` fails."""
    send: Callable[[MonitorState], None]


def run_name() -> str:
    """Returns a name that tells this job from others. Containers share host names and pids."""
    if (chosen := environment.text("RUN")) and (
        chosen.isdigit() or chosen.lower() not in environment.OFF
    ):
        return printable(chosen)
    slurm = os.environ.get("SLURM_JOB_ID")
    origin = f"slurm-{slurm}" if slurm else time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    return printable(f"{origin}-{secrets.token_hex(3)}")


def pushgateway(url: str, labels: Mapping[str, str]) -> Target:
    parts = urllib.parse.urlsplit(url)
    public = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    handler: Callable[..., Callable[[], None]] = basic_auth_handler
    if parts.username is not None:
        handler = functools.partial(
            basic_auth_handler,
            username=urllib.parse.unquote(parts.username),
            password=urllib.parse.unquote(parts.password or ""),
        )
    group = {"instance": printable(socket.gethostname()), **labels}

    def send(state: MonitorState) -> None:
        registry = registry_of([({}, state)])
        try:
            push_to_gateway(public, "ddpwatch", registry, group, PUSH_TIMEOUT, handler)
        except urllib.error.HTTPError as error:
            error.close()
            raise
        except urllib.error.URLError as error:
            raise error.reason if isinstance(error.reason, OSError) else error from None

    shown = printable(public)
    return Target(
        f"pushed to {shown} as run {labels['run']}",
        f"cannot push metrics to {shown}, and will keep trying; check that Pushgateway",
        send,
    )


def textfile(path: str, labels: Mapping[str, str]) -> Target:
    if number := labels.get("monitor"):
        path = str(Path(path).with_stem(f"{Path(path).stem}-monitor{number}"))
    shown = printable(path)
    hint = "" if path.endswith(".prom") else " (node_exporter reads only *.prom)"
    return Target(
        f"written to {shown}{hint}",
        f"cannot write metrics to {shown}, and will keep trying; "
        "textfile= must name a file in a writable folder",
        lambda state: write_to_textfile(path, registry_of([(labels, state)])),
    )
