"""A rank's records of a model with one tensor, whose values are a single number."""

from collections.abc import Callable
from dataclasses import dataclass

from ddpwatch.core.detail import TensorRows, TensorTable, WeightForm, pack_detail, pack_row
from ddpwatch.core.fingerprint import Sums
from ddpwatch.core.ranks import replicas_of
from ddpwatch.core.records import (
    Channel,
    CheckSummary,
    Coverage,
    GroupInfo,
    RankInfo,
    StepLabel,
    SyncMechanism,
    digest_of,
)
from ddpwatch.core.report import Kind


def info_of(rank, group, every=1, joined=False):
    groups = (GroupInfo(replicas_of(group), True, 1),)
    return RankInfo(f"node{rank}", every, joined, groups, 1, 4, coverage=Coverage(4, 4, 4, 4))


def summary_of(step, weights, collectives=None, gradients=0, offset=0, regular=True):
    label = StepLabel(step if collectives is None else collectives, 0) if step else None
    digest = digest_of({Channel.WEIGHTS: weights, Channel.GRADIENTS: gradients})
    return CheckSummary(step, label, (digest,), offset, regular)


def detail_of(weights):
    sums = Sums(nbytes=4, sketch=(float(weights % 1000),) * 32).pack()
    form = WeightForm(Kind.PARAMETER, (1,), "float32", SyncMechanism.WRAPPER)
    row = pack_row(0, (weights, 0, 0), sums, b"")
    return pack_detail(TensorRows(TensorTable(("w",), (), (form,)), [row], len(row)))


@dataclass(frozen=True)
class FakeCheck:
    """Stands for a Snapshot, and for the CheckRecords that are made of it."""

    info: RankInfo
    summary: CheckSummary
    delivered: Callable[[], bool] = lambda: True

    def __getattr__(self, name):
        """A Snapshot has the step, the label and the offset that its summary gives."""
        return getattr(self.summary, name)

    def size(self):
        return 1

    def done(self):
        return self.delivered()

    def detail(self, key, steps=0):
        return detail_of(self.summary.digests[0][Channel.WEIGHTS])


class FakeBuilder:
    def read(self, snapshot, auto_ignored):
        return snapshot
