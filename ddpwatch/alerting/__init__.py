"""Prometheus rules, a scrape config, a Grafana dashboard and the runbook, as package data."""

import importlib.resources
from pathlib import Path

FILES = {
    "rules.yml": "Prometheus alerting rules",
    "prometheus.yml": "a Prometheus config that loads them and scrapes a job on this host",
    "dashboard.json": "a dashboard to import into Grafana",
    # It has a folder to itself, since Prometheus serves all of that, and configs hold passwords.
    "runbook/runbook.html": "the runbook that the alerts link to",
}
RUNBOOK_URL = "{{ $externalURL }}/user/runbook.html"
"""The rules' links begin with this. Prometheus serves `--web.user-assets` there."""


def read(name: str) -> bytes:
    return (importlib.resources.files(__name__) / Path(name).name).read_bytes()
