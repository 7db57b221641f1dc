"""Reads this rank's own shards, and how its optimizers update them.

A shard has no replica to be compared with. So it is searched for NaN and Inf, and a frozen one is
compared with an earlier fingerprint of itself. A trainable one is not, since a clamp through
`.data` can look like a flipped bit.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.core import hyperparameters
from ddpwatch.core.detail import ChannelValues
from ddpwatch.core.fingerprint import Fingerprint, relative_distance, unravel
from ddpwatch.core.hyperparameters import NamedValue
from ddpwatch.core.ranks import Group
from ddpwatch.core.records import Channel, FaultyTensor, ShardFault
from ddpwatch.core.report import MIN_ELEMENTS, Cause
from ddpwatch.core.text import token
from ddpwatch.core.warnings import SHARDS_ONLY, JobWarning
from ddpwatch.fingerprints.spans import Pending
from ddpwatch.layout.entries import ShardInfo
from ddpwatch.layout.tracker import LiveTensors
from ddpwatch.sampling.gather_readings import merged_faults
from ddpwatch.sampling.inputs import Values, named_values
from ddpwatch.sampling.probe import (
    CheckReadings,
    CheckRequest,
    Probe,
    ProbeContext,
    ProbeResult,
    Reading,
    values_hash,
)

_ITEM_SIZES = (1, 2, 4, 8, 16)
_MAX_FLIPPED_BITS = 2
_ROUNDED_BITS = 16
"""A flip among this many of an element's lowest bits may be mere rounding."""


class ShardProbe(Probe):
    """Fingerprints the shards that no other rank holds."""

    follows_steps = False

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._frozen = _FrozenBaselines()

    def take(self, request: CheckRequest) -> ProbeResult | None:
        if not (live := request.live).layout.shard_groups:
            return None
        weights = fingerprints.start(live.lone_shards)
        frozen = self._frozen.advance(live, weights, trained=self.context.counter.steps > 0)
        return _ShardResult(request, weights, frozen)


class _ShardResult(ProbeResult):
    """Gives each shard group's reading of the optimizer, and the flipped bits in frozen shards."""

    def __init__(self, request: CheckRequest, weights: Pending, frozen: "_FrozenHistory") -> None:
        self._layout, self._inputs = request.live.layout, request.inputs
        self._weights, self._frozen, self._between_steps = weights, frozen, request.between_steps

    def done(self) -> bool:
        earlier = {each.read for each in self._frozen.baselines.values()}
        return all(read.done() for read in (self._weights, *earlier))

    def add_to(self, check: CheckReadings) -> None:
        shards, batch, updates = self._layout.lone_shards, self._weights.result(), self._updates()
        check.shards.extend(batch)
        check.non_finite += ((shards[at].tensor, batch.hashes[at]) for at in batch.non_finite)
        check.faults += merged_faults(_flipped_elements(shards, self._weights, self._frozen))
        for group, values in updates.items():
            total = sum(map(_hash_of, values))
            check.readings.append(Reading(group, Channel.OPTIMIZER, total, values))
        if self._between_steps and any(shard.gatherers for shard in shards):
            check.warnings.append(self._describe_what_was_checked(updates=bool(updates)))

    def _describe_what_was_checked(self, *, updates: bool) -> JobWarning:
        done = ["NaN and Inf"] + ["unequal hyperparameters and step counts"] * updates
        if any(shard.tensor.name in self._frozen.baselines for shard in self._layout.lone_shards):
            done.append("a changed element where they are frozen")
        return JobWarning(
            SHARDS_ONLY,
            f"the shards were checked for {', for '.join(done)}. Their values were not "
            "compared: that takes a gather, which only a monitor's periodic checks see",
        )

    def _updates(self) -> dict[Group, list[ChannelValues]]:
        """Returns each group's hyperparameters. Shards that are updated alike share one entry."""
        found: dict[Group, list[ChannelValues]] = defaultdict(list)
        for inputs in self._inputs:
            if inputs.shards is None:
                continue
            values: dict[int, list[NamedValue]] = defaultdict(list)
            for number, name, value, text in named_values(inputs.hyperparameters):
                named = NamedValue(f"{inputs.groups[number]}.{name}", value, text)
                values[number] += [named] * hyperparameters.matters(named)
            steps = _by_owner(inputs.shards.steps)
            alike: dict[tuple[Group, int, NamedValue | None, bool], list[str]] = {}
            for at, number in inputs.shards.groups.items():
                shard = self._layout.shards[at]
                key = shard.holders, number, steps.get(at), bool(shard.tensor.replications)
                alike.setdefault(key, []).append(shard.tensor.name)
            for (holders, number, step, replicated), names in alike.items():
                settings = ChannelValues(
                    Channel.OPTIMIZER, tuple(values[number]), tuple(names), step, replicated
                )
                found[holders].append(settings)
            steps = _by_owner(inputs.shards.group_steps)
            for number, name in enumerate(inputs.groups):
                if owners := self._layout.partitioned_groups.get(name):
                    settings = ChannelValues(
                        Channel.OPTIMIZER, tuple(values[number]), (name,), steps.get(number)
                    )
                    found[owners].append(settings)
        return dict(found)


def _by_owner(values: Values) -> dict[int, NamedValue]:
    return {at: NamedValue(name, value, text) for at, name, value, text in named_values(values)}


def _hash_of(update: ChannelValues) -> int:
    values = values_hash([*update.values, *filter(None, [update.step])])
    return token("\0".join([*sorted(update.tensors), str(values)]))


class _Baseline(NamedTuple):
    """Where a frozen shard's first fingerprint is."""

    read: Pending
    position: int


class _FrozenHistory(NamedTuple):
    """What one check compares the frozen shards with."""

    baselines: Mapping[str, _Baseline]
    """By name, without the shards that the script has written to since the last check."""
    written: bool
    """The script has written to some frozen shard since the last check."""


class _FrozenBaselines:
    """Keeps the first fingerprint of each frozen shard, for periodic and blocking checks alike."""

    def __init__(self) -> None:
        self._baselines: dict[str, _Baseline] = {}
        self._settled = False
        self._marks: Mapping[str, object] = {}

    def advance(self, live: LiveTensors, read: Pending, *, trained: bool) -> _FrozenHistory:
        """Returns the baselines from before this check. They are final after the first step."""
        pairs = zip(live.layout.shards, live.shard_parameters, strict=True)
        lone = [(shard.tensor, each) for shard, each in pairs if not shard.tensor.replications]
        before = self._marks
        self._marks = {info.name: _writes_to(each) for info, each in lone if not info.trainable}
        written = {name for name, now in self._marks.items() if before.get(name, now) != now}
        earlier = {name: each for name, each in self._baselines.items() if name not in written}
        kept = earlier if self._settled else {}
        self._baselines = {
            info.name: kept.get(info.name) or _Baseline(read, position)
            for position, (info, _) in enumerate(lone)
            if not info.trainable
        }
        self._settled |= trained
        return _FrozenHistory(earlier, bool(written))


def _writes_to(parameter: Tensor) -> object:
    """Returns a value that changes with the parameter, except by a write through `.data`."""
    tensors = parameter, internals.local_tensor(parameter)
    return id(parameter), [internals.version_of(t) for t in tensors if not t.is_inference()]


def _flipped_elements(
    shards: Sequence[ShardInfo], read: Pending, history: _FrozenHistory
) -> Iterator[ShardFault]:
    """Only one or two flipped bits of one element count. Any other change is the script's."""
    now, flips, others = read.result(), list[_Flip](), history.written
    for position, shard in enumerate(shards):
        baseline = history.baselines.get(shard.tensor.name)
        if shard.tensor.trainable or baseline is None:
            continue
        then = baseline.read.result()
        if then.hashes[baseline.position] != now.hashes[position]:
            flip = _flip(shard, then[baseline.position], now[position])
            flips += filter(None, [flip])
            others |= flip is None
    for flip in flips:
        # A moving average or a merged adapter may round a single element of a tensor.
        if not (flip.may_be_rounding and (others or len(flips) > 1)):
            group = flip.shard.gatherers or flip.shard.holders
            yield ShardFault(Cause.SINGLE_ELEMENT, group.key, (flip.tensor,), 1)


class _Flip(NamedTuple):
    """A change of one or two bits in one element of a shard."""

    shard: ShardInfo
    tensor: FaultyTensor
    may_be_rounding: bool


def _flip(shard: ShardInfo, before: Fingerprint | None, after: Fingerprint | None) -> _Flip | None:
    info, elements = shard.tensor, math.prod(shard.tensor.shape)
    if not (before and after) or elements < MIN_ELEMENTS or info.dtype == "bool":
        return None
    itemsize = info.packing.itemsize if info.packing else info.nbytes // elements
    flat = before.locate(after, itemsize) if itemsize in _ITEM_SIZES else None
    bits = before.parity ^ after.parity
    if flat is None or flat >= elements or bits.bit_count() > _MAX_FLIPPED_BITS:
        return None
    index, drift = unravel(flat, info.shape), relative_distance(before, [after])
    measurable = math.isfinite(drift) and not (info.packing and info.packing.encoded)
    whole = shard.spec.in_whole(index) if shard.spec else None
    highest_bit = (bits.bit_length() - 1) % (8 * itemsize)
    tensor = FaultyTensor(info.name, drift if measurable else None, index, whole)
    return _Flip(shard, tensor, may_be_rounding=highest_bit < _ROUNDED_BITS)
