"""States as a prometheus_client registry of their own, apart from the application's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from ddpwatch.outputs.metrics.catalogue import FAMILIES
from ddpwatch.outputs.state import MonitorState

Labelled = tuple[Mapping[str, str], MonitorState]
"""The labels that tell a monitor from others, and its state."""


@dataclass(eq=False)
class _Collected(Collector):
    """A collector of metrics that were computed beforehand."""

    metrics: list[Metric]

    def collect(self) -> Iterator[Metric]:
        return iter(self.metrics)


def _metrics(monitors: Sequence[Labelled]) -> Iterator[Metric]:
    for family in FAMILIES:
        name = f"ddpwatch_{family.name}"
        kind = "counter" if name.endswith("_total") else "gauge"
        metric = Metric(name.removesuffix("_total"), family.help, kind)
        for identity, state in monitors:
            for values, number in family.samples(state):
                labels = dict(zip(family.labels, values, strict=True))
                metric.add_sample(name, {**identity, **labels}, float(number))
        if metric.samples:
            yield metric


def registry_of(monitors: Sequence[Labelled]) -> CollectorRegistry:
    """Returns the metrics in a registry of their own, apart from the application's."""
    registry = CollectorRegistry(auto_describe=True)
    registry.register(_Collected(list(_metrics(monitors))))
    return registry
