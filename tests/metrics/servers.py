"""Real Prometheus programs on loopback, configured from what `ddpwatch alerts` writes."""

import contextlib
import functools
import http.server
import json
import os
import shutil
import subprocess
import threading
import urllib.error
import urllib.parse
from pathlib import Path

import pytest
import yaml

from ddpwatch import cli
from tests.network import PATIENCE, fetch, free_port, until


def program(name: str) -> str:
    """By Debian's name or by upstream's. CI must not pass by skipping."""
    short = name.removeprefix("prometheus-")
    for candidate in (name, short, short.replace("-", "_")):
        if path := shutil.which(candidate):
            return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def promtool(*arguments, stdin: str | None = None) -> str:
    done = subprocess.run(
        [program("promtool"), *map(str, arguments)],
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@contextlib.contextmanager
def server(name: str, folder: Path, *arguments: str, port: int | None = None):
    """Yields the program's host and port, once it is ready."""
    address = f"127.0.0.1:{port or free_port()}"
    command = [program(name), f"--web.listen-address={address}", *arguments]
    log = folder / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder)

    def ready():
        assert process.poll() is None, log.read_text()
        return fetch(f"http://{address}/{'metrics' if 'exporter' in name else '-/ready'}")

    try:
        until(ready, f"{name} to start")
        yield address
    finally:
        process.kill()
        process.wait()


def pushgateway(folder: Path, port: int | None = None):
    # Debian's build persists to /var/lib unless told otherwise.
    return server("prometheus-pushgateway", folder, "--persistence.file=", port=port)


def node_exporter(folder: Path, port: int | None = None):
    return server(
        "prometheus-node-exporter",
        folder,
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={folder}",
        port=port,
    )


@contextlib.contextmanager
def recorder():
    """Yields a URL, and a list of the (headers, body) of each request that it gets."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        do_PUT = do_POST

        def log_message(self, *_):
            pass

    with http.server.socketserver.TCPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_address[1]}", requests
        finally:
            listener.shutdown()


class Stack(contextlib.ExitStack):
    """Prometheus with the shipped rules, and a Pushgateway, node_exporter and Alertmanager."""

    def start(self, folder: Path, interval: str = "500ms") -> "Stack":
        self._folder, self._node_port = folder, free_port()
        # Prometheus takes seconds to notice a new target, so it knows them all from the start.
        self.ports = [free_port() for _ in range(10)]
        self.pushgateway = self.enter_context(pushgateway(folder))
        alertmanager = self._alertmanager(folder)

        assert cli.main(["alerts", str(folder)]) == 0
        config = yaml.safe_load((folder / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": interval, "evaluation_interval": interval}
        config["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": [alertmanager]}]
        config["scrape_configs"].append({"job_name": "node"})
        targets = {
            "ddpwatch": [f"127.0.0.1:{port}" for port in self.ports],
            "pushgateway": [self.pushgateway],
            "node": [self.node_exporter],
        }
        for job in config["scrape_configs"]:
            job["static_configs"] = [{"targets": targets[job["job_name"]]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self.address = self.enter_context(
            server(
                "prometheus",
                folder,
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=tsdb",
                "--web.user-assets=runbook",
                # An alert that fires before Alertmanager is discovered would wait a minute.
                "--rules.alert.resend-delay=1s",
            )
        )
        return self

    @functools.cached_property
    def textfiles(self) -> Path:
        """node_exporter's folder. It starts on demand, so that other tests run without it."""
        self.enter_context(node_exporter(self._folder, self._node_port))
        return self._folder

    @property
    def node_exporter(self) -> str:
        return f"127.0.0.1:{self._node_port}"

    def _alertmanager(self, folder: Path) -> str:
        url, self._webhook = self.enter_context(recorder())
        config = {
            "route": {"receiver": "test", "group_by": ["..."], "group_wait": "0s"},
            "receivers": [{"name": "test", "webhook_configs": [{"url": url}]}],
        }
        (folder / "alertmanager.yml").write_text(yaml.safe_dump(config))
        arguments = ("--config.file=alertmanager.yml", "--storage.path=alerts")
        return self.enter_context(
            server("prometheus-alertmanager", folder, *arguments, "--cluster.listen-address=")
        )

    def api(self, path: str, **parameters):
        data = urllib.parse.urlencode(parameters).encode() if parameters else None
        try:
            return json.loads(fetch(f"http://{self.address}/api/v1/{path}", data=data))["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{error.read().decode()} for {parameters}") from None

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        result = self.api("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def values(self, expression: str) -> list[float]:
        return [value for _, value in self.query(expression)]

    def notifications(self, **labels: str) -> list[dict]:
        """The alerts that have reached the webhook."""
        alerts = [alert for _, body in self._webhook.copy() for alert in json.loads(body)["alerts"]]
        return [alert for alert in alerts if labels.items() <= alert["labels"].items()]

    def rules_have_run(self) -> None:
        """Waits for a whole evaluation that began after this call, and checks that it was sound."""

        def group():
            return self.api("rules")["groups"][0]

        for _ in range(2):
            before = group()["lastEvaluation"]
            until(lambda before=before: group()["lastEvaluation"] != before, "the rules to run")
        assert [rule for rule in group()["rules"] if rule["health"] != "ok"] == []
