"""Exports a monitor's state as Prometheus metrics: served, pushed, written or as a dict."""

from ddpwatch.outputs.metrics.catalogue import flat
from ddpwatch.outputs.metrics.exporter import Exporter

__all__ = ["Exporter", "flat"]
