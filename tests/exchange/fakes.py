"""A rank's records of a model with one tensor, whose values are a single number."""

from dataclasses import dataclass

from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.core.ranks import replicas_of
from ddpwatch.core.records import (
    CheckSummary,
    Detail,
    Digest,
    GroupInfo,
    RankInfo,
    StepLabel,
    SyncMechanism,
    WeightRecord,
)
from ddpwatch.core.report import Kind


def info_of(rank, group, every=1, joined=False):
    replicas = replicas_of(group)
    groups = (GroupInfo(replicas.key, replicas.ranks, True, 1),)
    return RankInfo(f"node{rank}", every, joined, groups, compared_tensors=1, compared_bytes=4)


def summary_of(step, weights, collectives=None, gradients=0, offset=0, regular=True):
    label = StepLabel(step if collectives is None else collectives, 0) if step else None
    return CheckSummary(step, label, (Digest(0, weights, gradients, 0),), offset, regular)


def detail_of(weights):
    packed = Fingerprint(weights, 4, True, False, 0, 0, (float(weights % 1000),) * 32).to_bytes()
    sync = SyncMechanism.WRAPPER
    record = WeightRecord("w", "w", Kind.PARAMETER, (1,), "float32", sync, weights, packed)
    return Detail((record,))


@dataclass(frozen=True)
class FakeCheck:
    """Stands for a Snapshot, and for the CheckRecords that are made of it."""

    info: RankInfo
    summary: CheckSummary

    @property
    def step(self):
        return self.summary.step

    def size(self):
        return 1

    def done(self):
        return True

    def detail(self, key):
        return detail_of(self.summary.digests[0].weights)


class FakeBuilder:
    def read(self, snapshot, auto_ignored):
        return snapshot
