"""Makes the records of a snapshot whose fingerprints have arrived. This needs no torch call."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ddpwatch.core import hyperparameters
from ddpwatch.core.records import BATCH_STEPS, BatchSign, CheckSummary, Digest, GroupInfo, RankInfo
from ddpwatch.core.report import Kind
from ddpwatch.core.text import listed, printable
from ddpwatch.core.warnings import JobWarning
from ddpwatch.fingerprints.plain import LAZY
from ddpwatch.layout.entries import TensorInfo
from ddpwatch.sampling.detail_builder import build_detail
from ddpwatch.sampling.gathers import Alarm
from ddpwatch.sampling.selection import ComparedTensors, GroupTensors, fold, token
from ddpwatch.sampling.shard_records import ShardRecords, faults_of
from ddpwatch.sampling.snapshot import Snapshot
from ddpwatch.sampling.standstill import Standstill
from ddpwatch.sampling.step_inputs import GradientColumn, StepInputs

_MAX_NON_FINITE = 8
_MAX_WARNINGS = 8


class FrozenMasks:
    """The frozen parameters that held Inf or NaN at attach, as an attention mask does."""

    def __init__(self) -> None:
        self._at_attach: set[tuple[str, int]] = set()

    def unexpected(self, snapshot: Snapshot, found: Sequence[tuple[TensorInfo, int]]) -> list[str]:
        """Of these non-finite tensors and their hashes, the names of those that show a fault."""
        # Masks and running minima in buffers hold infinities on purpose too.
        own = {(e.name, h): e for e, h in found if e.kind is Kind.PARAMETER and e.holds_numbers}
        if not (snapshot.step or snapshot.between_steps):
            self._at_attach = {key for key, entry in own.items() if not entry.trainable}
        # Once others are affected, a frozen one may be their source.
        return [] if self._at_attach.issuperset(own) else [name for name, _ in own]


class RecordBuilder:
    """Reads one rank's snapshots, and keeps what does not change between them."""

    def __init__(self, host: str, every: int, masks: FrozenMasks | None = None) -> None:
        self._masks = masks or FrozenMasks()
        self._info = RankInfo(host, every)
        self._compared: ComparedTensors | None = None
        self._standstill = Standstill()
        self._last_info = self._info

    def read(
        self, snapshot: Snapshot | Alarm, auto_ignored: frozenset[str]
    ) -> "CheckRecords | AlarmRecords":
        if isinstance(snapshot, Snapshot):
            return self.read_check(snapshot, auto_ignored)
        info = replace(self._last_info, faults=tuple(faults_of(snapshot.slots)))
        return AlarmRecords(info, CheckSummary(snapshot.step, None, (), regular=False, alarm=True))

    def read_check(self, snapshot: Snapshot, auto_ignored: frozenset[str]) -> "CheckRecords":
        last = self._compared
        if not last or last.layout is not snapshot.layout or last.auto_ignored != auto_ignored:
            last = self._compared = ComparedTensors(snapshot.layout, auto_ignored)
        records = CheckRecords(snapshot, last, self._info, self._standstill, self._masks)
        if records.info.non_finite_tensors:
            # The history forgets where they came from.
            ring, source = snapshot.ring, self._last_info.non_finite_source
            source = source or (ring.non_finite_source(snapshot.step) if ring else None)
            records.info = replace(records.info, non_finite_source=source)
        self._last_info = records.info
        return records


@dataclass(frozen=True)
class AlarmRecords:
    """The info of the last check, with the faults that were found since."""

    info: RankInfo
    summary: CheckSummary

    def detail(self, key: int, steps: int = 0) -> None:
        return None


class CheckRecords:
    """What one rank has to say about one check: its info, its digests and their details."""

    def __init__(
        self,
        snapshot: Snapshot,
        compared: ComparedTensors,
        info: RankInfo,
        standstill: Standstill,
        masks: FrozenMasks,
    ) -> None:
        self._snapshot, self._compared = snapshot, compared
        self._weights = snapshot.weights.result()
        self._inputs = StepInputs(snapshot.inputs, len(snapshot.layout.entries))
        self._shards = shards = snapshot.shards and ShardRecords(snapshot, snapshot.shards)
        entries = snapshot.layout.entries
        totals = compared.totals(self._weights.unreadable, shards.gathered if shards else None)
        broken = [(entries[p], self._weights.hashes[p]) for p in self._weights.non_finite]
        non_finite = masks.unexpected(snapshot, [*broken, *(shards.non_finite() if shards else ())])
        note = shards.note() if shards and snapshot.between_steps else ()
        unmoved = self._unmoved(standstill, finite=not non_finite)
        warnings = (*snapshot.layout.warnings, *unmoved, *self._unreadable())
        if snapshot.shards and snapshot.shards.gathers:
            warnings += tuple(snapshot.shards.gathers.warnings())
        groups = [part.group_info for part in compared.parts]
        self.info = replace(
            info,
            joined=snapshot.joined,
            replica_groups=(*groups, *(shards.groups() if shards else ())),
            compared_tensors=totals.tensors,
            compared_bytes=totals.nbytes,
            uncompared=totals.uncompared,
            non_finite_tensors=len(non_finite),
            non_finite=tuple(non_finite[:_MAX_NON_FINITE]),
            warnings=(*sorted(warnings, key=lambda each: not each.coded)[:_MAX_WARNINGS], *note),
            coverage=totals.coverage,
            faults=shards.faults() if shards else (),
            non_finite_early=bool(non_finite and shards and shards.non_finite_early()),
        )
        gradients, state = self._inputs.gradients(), self._inputs.state_sums()
        digests = tuple(self._digest(part, gradients, state) for part in compared.parts)
        digests += tuple(shards.digests() if shards else ())
        digests = tuple(map(self._with_earlier_steps, digests, self.info.replica_groups))
        batch = _batch_sign(snapshot)
        self.summary = CheckSummary(
            snapshot.step, snapshot.label, digests, snapshot.offset, snapshot.regular, batch=batch
        )

    def detail(self, key: int, steps: int = 0) -> bytearray:
        """Everything about the group with this key, and the history of so many steps."""
        ring = self._snapshot.ring
        history = ring.history(self._snapshot.step, steps) if ring and steps else None
        for part in self._compared.parts:
            if part.group_info.key == key:
                return build_detail(self._snapshot, part, self._inputs, history)
        assert self._shards
        return self._shards.detail(key, history)

    def _with_earlier_steps(self, digest: Digest, group: GroupInfo) -> Digest:
        """Where each rank updates a part, no replica shows what a setting did between two checks.

        Two intervals are covered, since the last check may have been late or inconclusive.
        """
        ring, steps = self._snapshot.ring, 2 * self.info.every
        earlier = ring.updates_token(group.key, self._snapshot.step, steps) if ring else 0
        return digest._replace(settings=digest.settings ^ earlier)

    def _unmoved(self, standstill: Standstill, *, finite: bool) -> list[JobWarning]:
        positions, snapshot = self._compared.trainable, self._snapshot
        readable = self._weights.unreadable.keys().isdisjoint(positions)
        hashes = [self._weights.hashes[position] for position in positions]
        hashes += self._shards.trained_hashes() if self._shards else ()
        return standstill.observe(
            snapshot.step,
            fold(hashes),
            learning=bool(hashes) and readable and finite and self._inputs.is_learning(),
            may_skip=any(each.may_skip for each in snapshot.inputs),
        )

    def _unreadable(self) -> Iterator[JobWarning]:
        """A warning for each reason why parameters that should be compared cannot be read."""
        names = defaultdict(list)
        for position, reason in self._weights.unreadable.items():
            entry = self._snapshot.layout.entries[position]
            wanted = entry.kind is Kind.PARAMETER and position not in self._compared.rank_local
            if wanted and (self._snapshot.step or reason != LAZY):  # The first step fills those.
                names[reason].append(entry.name)
        for reason, unread in names.items():
            yield JobWarning(
                "unreadable",
                f"cannot read {listed(unread)}: {printable(reason)}. These parameters are NOT "
                "COMPARED; if that is fine, name them in ignore=",
            )

    def _digest(
        self, part: GroupTensors, gradients: GradientColumn, state: Sequence[int]
    ) -> Digest:
        settings = sum(token(f"{each.name}{each.token}") for each in self._inputs.hyperparameters)
        decisive = self._inputs.settings_of(part.slots)
        weights = map(self._weights.hashes.__getitem__, part.positions)
        has_gradient = any(map(gradients.non_zero.__getitem__, part.slots))
        return Digest(
            part.parameters_token,
            fold(chain([part.buffers_token], weights)),
            fold(map(gradients.values.__getitem__, part.slots)) if has_gradient else 0,
            fold(chain([settings % 2**64], map(state.__getitem__, part.slots)), 4),
            sum(token(each.name + hyperparameters.comparable(each)) for each in decisive) % 2**32,
        )


def _batch_sign(snapshot: Snapshot) -> BatchSign:
    found = (read.result()[0] for read in snapshot.first_layer_gradients)
    norms = [each.norm() if each else 0.0 for each in found]
    norms += [0.0] * (BATCH_STEPS - len(norms))
    scaled = (round(256 * math.log2(min(max(norm, 2.0**-127), 2.0**127))) for norm in norms)
    return BatchSign(snapshot.ring.batch(snapshot.step) if snapshot.ring else 0, tuple(scaled))
