"""Turns a snapshot into what a rank sends: its info, its digests, and their details.

This runs on the exchange thread once the fingerprints have arrived, and makes no torch call.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ddpwatch.core.context import World
from ddpwatch.core.detail import TensorRows, most_representatives, pack_detail
from ddpwatch.core.last_check import LastCheck, LastDetails
from ddpwatch.core.records import (
    WEIGHT_CHANNELS,
    Channel,
    CheckSummary,
    Digest,
    GroupInfo,
    RankInfo,
    StepLabel,
    digest_of,
)
from ddpwatch.core.report import Kind
from ddpwatch.core.step_history import BASELINE_ROWS
from ddpwatch.core.warnings import SHARDS_ONLY, JobWarning
from ddpwatch.layout.entries import Layout, TensorInfo
from ddpwatch.sampling.inputs import Inputs
from ddpwatch.sampling.probe import CheckReadings, ProbeResult, Reading
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.sampling.selection import ComparedTensors

_MAX_NON_FINITE = 8
_MAX_WARNINGS = 8
_FIRST_RANKS = 16
_REPLICAS_OF_RANK_0 = 4
"""The job's first ranks send details unasked, and so do the first in each of rank 0's groups."""


@dataclass(frozen=True)
class Snapshot:
    """What the probes have read for one check, which a GPU may still be computing."""

    step: int
    results: tuple[ProbeResult, ...]
    layout: Layout
    inputs: tuple[Inputs, ...] = ()
    label: StepLabel | None = None
    joined: bool = False
    offset: int = 0
    regular: bool = True
    between_steps: bool = False
    alarm: bool = False
    """It has no readings, only faults that the rank has found between two checks."""

    def done(self) -> bool:
        """Whether the device has delivered all of its fingerprints."""
        reads = (read for each in self.inputs for read in each.reads())
        return all(each.done() for each in self.results) and all(read.done() for read in reads)

    def size(self) -> int:
        """Returns roughly how many fingerprints it holds."""
        if self.alarm:
            return 1
        weights = 3 * len(self.layout.entries) + 7 * len(self.layout.shards)
        return weights + sum(len(each.state.names) for each in self.inputs if each.state)


@dataclass(frozen=True)
class CheckRecords:
    """What one rank has to say about one check."""

    info: RankInfo
    summary: CheckSummary
    readings: Mapping[int, Sequence[Reading]] = field(default_factory=dict)
    """By the key of their group."""

    def detail(self, key: int, steps: int = 0) -> bytearray:
        """Packs all that was read of the group with this key, and `steps` rows of the history."""
        readings = self.readings.get(key, ())
        return pack_detail(
            next((each.tensors() for each in readings if each.tensors), TensorRows()),
            (
                values
                for each in readings
                for values in each.values
                if values.values or values.tensors
            ),
            next((each.history(steps) for each in readings if each.history and steps), None),
        )


class Masks:
    """The parameters that held Inf or NaN at attach, as an attention mask does."""

    def __init__(self) -> None:
        self.at_attach: set[str] = set()
        """Their names. It is empty if most parameters did, since those are no masks."""
        self._frozen: set[tuple[str, int]] = set()

    def unexpected(self, snapshot: Snapshot, found: Sequence[tuple[TensorInfo, int]]) -> list[str]:
        """Returns the names of those non-finite tensors, given with hashes, that show a fault."""
        # Masks and running minima in buffers hold infinities on purpose too.
        own = {(e.name, h): e for e, h in found if e.kind is Kind.PARAMETER and e.holds_numbers}
        if not (snapshot.step or snapshot.between_steps):
            self._frozen = {key for key, entry in own.items() if not entry.trainable}
            tensors = len(snapshot.layout.entries) + len(snapshot.layout.lone_shards)
            self.at_attach = {name for name, _ in own if 2 * len(own) < tensors}
        # Once others are affected, a frozen one may be their source.
        return [] if self._frozen.issuperset(own) else [name for name, _ in own]


class RecordBuilder:
    """Reads one rank's snapshots, and keeps what does not change between them."""

    def __init__(self, world: World, every: int, masks: Masks | None = None) -> None:
        self._masks = masks or Masks()
        self._info = RankInfo.of(world, every)
        """The info of the last check."""
        self._compared: ComparedTensors | None = None

    def read(self, snapshot: Snapshot, auto_ignored: frozenset[str] = frozenset()) -> CheckRecords:
        last = self._compared
        if not last or last.layout is not snapshot.layout or last.auto_ignored != auto_ignored:
            last = self._compared = ComparedTensors(snapshot.layout, auto_ignored)
        check = CheckReadings(snapshot.step, last)
        for result in snapshot.results:
            result.add_to(check)
        if snapshot.alarm:
            summary = CheckSummary(snapshot.step, None, (), regular=False, alarm=True)
            return CheckRecords(replace(self._info, faults=tuple(check.faults)), summary)
        info = self._info = self._make_info(snapshot, check)
        by_group: dict[int, list[Reading]] = {each.group.key: [] for each in info.groups}
        for reading in check.readings:
            by_group[reading.group.key].append(reading)
        digests = tuple(map(_digest, by_group.values()))
        summary = CheckSummary(
            snapshot.step,
            snapshot.label,
            digests,
            snapshot.offset,
            snapshot.regular,
            batch=check.batch,
            computed=check.computed,
        )
        return CheckRecords(info, summary, by_group)

    def _make_info(self, snapshot: Snapshot, check: CheckReadings) -> RankInfo:
        layout, gathered = snapshot.layout, check.gathered
        groups = [part.info for part in check.compared.parts]
        groups += (
            GroupInfo(group, group in layout.by_collectives, len(layout.shards))
            for group in layout.shard_groups
        )
        totals = check.compared.totals(
            check.replicas.unreadable, None if gathered is None else set(gathered)
        )
        non_finite, source = self._masks.unexpected(snapshot, check.non_finite), None
        if non_finite:  # The history soon forgets where they came from.
            source = self._info.non_finite_source or check.find_non_finite_source()
        check.finite = not non_finite
        for result in snapshot.results:
            result.conclude(check)
        warnings = sorted([*layout.warnings, *check.warnings], key=_by_importance)
        return replace(
            self._info,
            joined=snapshot.joined,
            groups=tuple(groups),
            compared_tensors=totals.tensors,
            compared_bytes=totals.nbytes,
            uncompared=totals.uncompared,
            non_finite_tensors=len(non_finite),
            non_finite=tuple(non_finite[:_MAX_NON_FINITE]),
            warnings=tuple(warnings[:_MAX_WARNINGS]),
            coverage=totals.coverage,
            faults=tuple(check.faults),
            non_finite_early=bool(non_finite) and check.non_finite_early,
            non_finite_source=source,
            non_finite_at_attach=bool(non_finite) and self._masks.at_attach.issuperset(non_finite),
            problems=tuple(check.problems),
            device_test=check.device_test,
            mismatches=check.mismatches,
        )


def _by_importance(warning: JobWarning) -> tuple[bool, bool]:
    return not warning.coded, warning.topic != SHARDS_ONLY


def _digest(readings: Sequence[Reading]) -> Digest:
    hashes: dict[Channel, int] = defaultdict(int)
    for reading in readings:
        hashes[reading.channel] += reading.hash
    return digest_of(hashes)


def last_check(
    rank: int, info: RankInfo, counter: StepCounter, good_step: int, final: CheckRecords | None
) -> LastCheck:
    """Returns a rank's last check. `info` is the one that it sent last.

    `final` has the weights as the monitor stopped, if they could be read. The history of the steps
    after `good_step` can be read in any case.
    """
    ring, steps, samples, source, history = counter.ring, counter.steps, None, None, None
    sends = sends_details(rank, info)
    if ring and steps > good_step and (samples := ring.last_samples(steps, steps - good_step)):
        source = ring.non_finite_source(steps, in_weights=False)
        rows = steps - good_step + min(info.every, BASELINE_ROWS)
        history = ring.history(steps, rows) if sends else None
    digests, details = [], []
    for at, each in enumerate((final.info if final else info).groups):
        group, hashes = each.group, dict(samples.hashes.get(each.group.key, {}) if samples else {})
        if final:
            hashes |= {channel: final.summary.digests[at][channel] for channel in WEIGHT_CHANNELS}
        digests.append(digest_of(hashes))
        # The more tensors a replica group has, the fewer of its ranks describe them.
        wanted = (
            sends
            and not group.sharded
            and rank in group.ranks[: most_representatives(each.tensors)]
        )
        details.append(bytes(final.detail(group.key)) if final and wanted else b"")
    coded = tuple(each for each in final.info.warnings if each.coded) if final else ()
    return LastCheck(
        rank,
        steps,
        tuple(digests),
        replace(final.info, warnings=coded) if final else None,
        samples.batch if samples else 0,
        counter.collectives_counter.collectives(),
        untouched=bool(samples and samples.untouched),
        non_finite_source=source,
        unseen=counter.unseen,
        details=LastDetails(history, tuple(details)) if history or (final and sends) else None,
    )


def sends_details(rank: int, info: RankInfo) -> bool:
    """Whether a rank's last check has details. It cannot wait to be asked, as rank 0 may go on."""
    with_rank_0 = (each.group.ranks for each in info.groups if each.group.ranks[0] == 0)
    return rank < _FIRST_RANKS or any(rank in each[:_REPLICAS_OF_RANK_0] for each in with_rank_0)
