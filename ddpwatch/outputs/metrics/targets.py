"""Sends the metrics to a Pushgateway or a textfile, for jobs that cannot be scraped."""

import functools
import math
import os
import secrets
import socket
import threading
import time
import urllib.error
import urllib.parse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import push_to_gateway, write_to_textfile
from prometheus_client.exposition import basic_auth_handler

from ddpwatch.core import environment
from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.core.text import printable
from ddpwatch.outputs.metrics.catalogue import registry_of
from ddpwatch.outputs.state import MonitorState, ReadState

PUSH_TIMEOUT = 5.0

# The least time from one attempt to the next, for each reason to make one.
URGENT_SECONDS = 0.1
ROUTINE_SECONDS = 5.0
HEARTBEAT_SECONDS = 30.0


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


class Publisher:
    """Sends the metrics to one target when asked, and at intervals.

    Each has its own thread, so that a hung Pushgateway or disk delays nothing else.
    """

    def __init__(self, target: Target, read: ReadState, diagnostics: Diagnostics) -> None:
        self.target = target
        self._read = read
        self._diagnostics = diagnostics
        self._changed = threading.Condition()
        self._pause = 0.0
        self._started = 0
        self._finished = 0
        self._succeeded = 0
        self._last = math.inf
        self._thread = threading.Thread(target=self._run, name="ddpwatch-publish", daemon=True)
        self._thread.start()

    def request(self, pause: float) -> int:
        """Asks for an attempt `pause` after the last one ended, and returns its number."""
        with self._changed:
            if pause < self._pause:
                self._pause = pause
                self._changed.notify_all()
            return self._started + 1

    def request_last(self) -> int:
        with self._changed:
            self._last = self._started + 1
            return self.request(0.0)

    def wait(self, attempt: int, deadline: float) -> bool:
        """Returns whether that attempt, or a later one, had succeeded by `deadline`."""
        with self._changed:
            self._changed.wait_for(lambda: self._finished >= attempt, deadline - time.monotonic())
            return self._succeeded >= attempt

    def join(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0.0))
        if self._thread.is_alive():
            self._diagnostics.fault(Stage.OUTPUT, TimeoutError("timed out"), self.target.trouble)

    def _run(self) -> None:
        ended = time.monotonic()
        while self._finished < self._last:
            with self._changed:
                while (left := ended + self._pause - time.monotonic()) > 0:
                    self._changed.wait(left)
                self._pause = HEARTBEAT_SECONDS
                self._started += 1
            sent = False
            with self._diagnostics.guard(Stage.OUTPUT, self.target.trouble):
                self.target.send(self._read())
                sent = True
            ended = time.monotonic()
            with self._changed:
                self._finished = self._started
                if sent:
                    self._succeeded = self._started
                else:
                    self._pause = min(self._pause, ROUTINE_SECONDS)
                self._changed.notify_all()
