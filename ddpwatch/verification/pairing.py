"""Pairs a rank's tensors with a checkpoint's: by name, by the loader's rules, then by values."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ddpwatch.checkpoints.checkpoint import Checkpoint, Source, open_checkpoint
from ddpwatch.checkpoints.containers import live_tensor
from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.manifest import Fingerprinted
from ddpwatch.checkpoints.pairing import ABSENT, LEFT_OUT, FusedExperts, Pairing, pair_names
from ddpwatch.checkpoints.selection import Positions, state_beside, with_models_among
from ddpwatch.checkpoints.stored import Spec, StoredTensor, Unreadable
from ddpwatch.compat import internals, subclasses
from ddpwatch.core.boxes import Box
from ddpwatch.core.text import is_state, owner_of, with_owner
from ddpwatch.layout.model_tensors import ModelTensor, unwrapped
from ddpwatch.layout.optimizer_state import WithState, with_state
from ddpwatch.layout.overrides import matches
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.verification.loader import PretrainedLoader

IGNORED = "matched by ignore="
TRANSIENT = "non-persistent buffer"


@dataclass(frozen=True, eq=False)
class _Live(StoredTensor):
    """A tensor in memory, or this rank's part of one."""

    data: Tensor
    stored: StoredTensor
    shard: ShardSpec | None

    @property
    def spec(self) -> Spec:
        return self.stored.spec

    @property
    def identity(self) -> Hashable:
        return self.stored.identity

    def load(self) -> Tensor:
        return self.stored.load()


class Reference:
    """A checkpoint paired with a model's names, and the shard of each tensor that it holds."""

    def __init__(self, source: Source, loader: PretrainedLoader | None) -> None:
        self._opened, self._loader = open_checkpoint(source, _recognise), loader
        self.pairing, self.is_manifest = Pairing(self._opened), self._opened.is_manifest

    @property
    def checkpoint(self) -> Checkpoint:
        return self.pairing.checkpoint

    @property
    def _tensors(self) -> dict[str, StoredTensor]:
        return self.checkpoint.selection.tensors

    def count_matches(self, weights: Sequence[ModelTensor]) -> int:
        """Counts the weights that the checkpoint has, by name and by shape."""
        return _count_matches(pair_names(self._opened, _all_names(weights)), weights)

    def pair_with(self, weights: Sequence[ModelTensor]) -> None:
        """Pairs as `diff` does, after the loader's rules if more weights then match."""
        names, saved = _all_names(weights), self._opened
        saved = saved.with_selection(with_models_among(saved.selection, names))
        loaded = self._loader.as_loaded(saved.selection.tensors, set(names)) if self._loader else ()
        # A file of `state_dict()` has the model's own names, which the loader's rules may spoil.
        pairings = (pair_names(each, names) for each in (saved, *map(saved.with_tensors, loaded)))
        self.pairing = max(pairings, key=lambda pairing: _count_matches(pairing, weights))

    def rename(self, names: Mapping[str, str]) -> None:
        """Pairs each of these keys, and its optimizer state, with the given name in the model."""
        new = {key: self.pairing.as_key(name) for key, name in names.items()}
        tensors = self._tensors.items()
        self._use({with_owner(k, new.get(owner_of(k), owner_of(k))): t for k, t in tensors})

    def add_state(self, positions: Positions) -> None:
        """Adds the optimizer state that was saved beside the model."""
        keys = [[name and self.pairing.as_key(name) for name in each] for each in positions]
        more = self.checkpoint.optimizer_entries()
        self._use(self._tensors | state_beside(self.checkpoint.selection, keys, more))

    def discarded(self, keys: Sequence[str]) -> set[str]:
        return self._loader.discarded(keys) if self._loader else set()

    def other_heads(self, keys: Sequence[str]) -> list[str]:
        """Returns the keys of other tasks' heads. A manifest has none: all it lists is required."""
        loader = None if self.is_manifest else self._loader
        return loader.other_heads(keys, self._opened.names) if loader else []

    def hyperparameters(self, key: str) -> Mapping[str, float]:
        saved = self._tensors.get(key)
        return saved.hyperparameters if isinstance(saved, Fingerprinted) else {}

    def shard(self, key: str) -> ShardSpec:
        """Returns the part of the whole tensor that the checkpoint holds on this rank."""
        shape, live = self.checkpoint[key].spec.shape, self._tensors[key]
        return live.shard if isinstance(live, _Live) and live.shard else ShardSpec.all_of(shape)

    def is_view_of(self, key: str, data: Tensor) -> bool:
        """Tells whether the state dict's tensor would follow every change to `data`."""
        live = self._tensors[key]
        if not isinstance(live, _Live) or not live.data.layout is data.layout is torch.strided:
            return False
        return live.data.device == data.device and live.data.data_ptr() == data.data_ptr() != 0

    def _use(self, tensors: dict[str, StoredTensor]) -> None:
        self.pairing = replace(self.pairing, checkpoint=self.checkpoint.with_tensors(tensors))


def _all_names(weights: Sequence[ModelTensor]) -> list[str]:
    return [name for each in weights for name in each.all_names]


def _count_matches(pairing: Pairing, weights: Sequence[ModelTensor]) -> int:
    tensors = pairing.checkpoint.selection.tensors
    return sum(
        _whole_shape(tensors[key]) == weight.shard.whole
        for weight in weights
        if (key := pairing.key_of(weight.names[0])) and isinstance(weight.shard, ShardSpec)
    )


def _whole_shape(tensor: StoredTensor) -> tuple[int, ...] | None:
    """Returns None for an unreadable tensor, which is an error only if it is compared."""
    if isinstance(tensor, _Live) and tensor.shard:
        return tensor.shard.whole
    with contextlib.suppress(Unusable):
        return tensor.spec.shape
    return None


def _recognise(value: object) -> StoredTensor | None:
    """Describes a tensor of a state dict. Of a DTensor, it takes this rank's shard."""
    if not isinstance(value, Tensor):
        return None
    data, shard = value, None
    if (spread := internals.mesh_placement(value)) is not None:
        data = internals.local_tensor(value)
        try:
            shard = ShardSpec.of(spread, data.shape)
        except UnknownShardError as error:
            return Unreadable(str(error))
    stored = live_tensor(data)
    return stored and _Live(subclasses.without_wrapper(data), stored, shard)


@dataclass(frozen=True)
class Paired:
    """One of the rank's tensors, and what it is to be compared with."""

    tensor: ModelTensor
    keys: dict[str, str]
    """The checkpoint's key for each of its names. Tied weights may have been saved apart."""
    skip_reason: str | None
    """The reason why it is not compared, if it is not."""


@dataclass(frozen=True)
class RankPairs:
    """A rank's tensors paired with a checkpoint's, and what is left over."""

    pairs: list[Paired]
    not_restored: list[str]
    """The saved optimizer state that this rank lacks, of parameters that it trains."""
    spare: list[str]
    """The checkpoint's other tensors for which the rank has no place."""
    state_not_saved: list[str]
    """The parameters that the checkpoint has, but without the state that their optimizer keeps."""


def align(weights: list[ModelTensor], optimizer: object, reference: Reference) -> WithState:
    """Pairs the reference with the rank's names, and returns the weights and optimizer state."""
    if not reference.is_manifest and any(each.local for each in weights):
        own = [each.local or each for each in weights]  # The file may be this rank's own.
        weights = max(weights, own, key=reference.count_matches)
    reference.pair_with(weights)
    held = with_state(weights, optimizer)
    if optimizer is not None or any(is_state(each.names[0]) for each in weights):
        reference.add_state(held.positions)
    return held


def pair(held: WithState, reference: Reference, ignore: Sequence[str]) -> RankPairs:
    """Pairs each of the rank's tensors with its keys, and lists the keys that are left over."""
    pairing = reference.pairing
    found = [part for each in held.tensors for part in _as_saved(each, pairing, ignore)]
    pairs = [_paired(tensor, pairing, ignore) for tensor in found]

    used = {key for each in pairs for key in each.keys.values()}
    ignored = (name for each in pairs if each.skip_reason == IGNORED for name in each.tensor.names)
    ignored_keys = set(map(pairing.as_key, ignored))
    rest = [
        key
        for key, twin in pairing.checkpoint.unpaired(used).items()
        if twin is None
        and owner_of(key) not in ignored_keys
        and not any(matches([key, pairing.as_name(key)], pattern) for pattern in ignore)
    ]
    discarded = reference.discarded([key for key in rest if not is_state(key)])
    trained = {pairing.as_key(n): n for each in found if each.trained for n in each.names}
    lacking = {key for key in rest if is_state(key) and owner_of(key) in trained}
    not_restored = [with_owner(key, trained[owner_of(key)]) for key in rest if key in lacking]
    spare = [key for key in rest if key not in lacking and key not in discarded]
    return RankPairs(pairs, not_restored, spare, _state_not_saved(held, pairs, reference))


def _state_not_saved(held: WithState, pairs: Sequence[Paired], reference: Reference) -> list[str]:
    """Lists the parameters whose optimizer state the checkpoint lacks.

    An optimizer that was never restored has no state, so only its parameters show what is missing.
    """
    compared = {each.tensor.names[0]: None for each in pairs if not each.skip_reason}
    lacking = {owner_of(each.tensor.names[0]) for each in pairs if each.skip_reason == ABSENT}
    saved = {owner_of(key) for key in reference.checkpoint.names if is_state(key)}
    for parameters in held.stateful:
        keys = filter(None, map(reference.pairing.key_of, parameters))
        if not any(key in saved or reference.hyperparameters(key) for key in keys):
            lacking |= parameters
    return [name for name in compared if name in lacking]


def _paired(tensor: ModelTensor, pairing: Pairing, ignore: Sequence[str]) -> Paired:
    saved = [(name, key) for name in tensor.all_names if (key := pairing.key_of(name))]
    distinct = {pairing.checkpoint[key].identity: (name, key) for name, key in reversed(saved)}
    reason = None
    if any(map(tensor.matches, ignore)):
        reason = IGNORED
    elif not tensor.persistent:
        reason = TRANSIENT
    elif not saved:
        # Stored manifests of earlier releases do not list the weights of quantized layers.
        unlisted = tensor.packed and pairing.checkpoint.is_manifest
        reason = LEFT_OUT if unlisted else pairing.why_absent(tensor.names[0])
    return Paired(tensor, dict(distinct.values()), reason)


def _as_saved(tensor: ModelTensor, pairing: Pairing, ignore: Sequence[str]) -> list[ModelTensor]:
    """Splits a tensor as the checkpoint has it: into experts, or the tensors inside a wrapper."""
    if experts := pairing.unfused.get(pairing.as_key(tensor.names[0])):
        return list(_by_expert(tensor, experts, pairing))
    if any(map(tensor.matches, ignore)):
        return [tensor]
    return unwrapped(tensor, saved_whole=any(map(pairing.key_of, tensor.names)))


def _by_expert(
    tensor: ModelTensor, experts: FusedExperts, pairing: Pairing
) -> Iterator[ModelTensor]:
    """Cuts this rank's part of fused experts into the tensors that a manifest lists."""
    if not isinstance(tensor.shard, ShardSpec) or tensor.shard.whole != experts.spec.shape:
        yield tensor
        return
    boxes = list(tensor.shard.boxes(tensor.data.detach()))
    for key, region in experts.parts.items():
        expert = replace(tensor, names=(pairing.as_name(key),), aliases=tensor.names)
        for box, values in boxes:
            if (common := box.intersection(region)).numel:
                place = common.within(region)
                shard = ShardSpec.of_box(Box(place.offset[1:], place.size[1:]), region.size[1:])
                yield replace(expert, data=values[common.within(box).slices][0], shard=shard)


@dataclass(frozen=True)
class Leftovers:
    """The weights of one shape that only the model names, and those that only the file does."""

    held: dict[str, list[ModelTensor]]
    """This rank's pieces of each weight, by name."""
    keys: list[str]


class Renames(NamedTuple):
    """The leftovers that were found to be equal."""

    names: dict[str, str]
    """The model's name for each key."""
    unproven: list[str]
    """The names that had several keys to choose from, so that a swap would not be seen."""


Matcher = Callable[[Leftovers], Mapping[str, Sequence[str]]]
"""Returns, for each of the model's names, the keys whose values it holds."""


def leftovers(paired: RankPairs, reference: Reference) -> list[Leftovers]:
    """Groups the unpaired weights by shape, for each shape that both sides have left over."""
    held: dict[tuple[int, ...], dict[str, list[ModelTensor]]] = defaultdict(dict)
    for tensor in (each.tensor for each in paired.pairs if each.skip_reason == ABSENT):
        if isinstance(tensor.shard, ShardSpec) and not is_state(name := tensor.names[0]):
            held[tensor.shard.whole].setdefault(name, []).append(tensor)
    keys = defaultdict(list)
    for key in (key for key in paired.spare if held and not is_state(key)):
        keys[reference.shard(key).whole].append(key)
    return [Leftovers(held[shape], keys[shape]) for shape in held if shape in keys]


def by_values(found: Sequence[Leftovers], equal_keys: Matcher) -> Renames:
    """Pairs each leftover weight with a key that has its values."""
    renames = Renames({}, [])
    for group in (part for each in found for part in _by_common_words(each)):
        # An empty shard equals every key, so it chooses last.
        for name, keys in sorted(equal_keys(group).items(), key=lambda item: len(item[1])):
            if key := next((key for key in keys if key not in renames.names), None):
                renames.names[key] = name
                renames.unproven.extend([name] * (len(group.keys) > 1))
    return renames


def _by_common_words(group: Leftovers) -> Iterator[Leftovers]:
    """Splits a group by the words that both sides use, so layer 0 is not paired with layer 1."""
    ours, theirs = (
        {w for name in side for w in name.split(".")} for side in (group.held, group.keys)
    )
    common = ours & theirs

    def words(name: str) -> tuple[str, ...]:
        return tuple(word for word in name.split(".") if word in common or word.isdecimal())

    if not Counter(map(words, group.held)) <= Counter(map(words, group.keys)):
        yield group
        return
    parts: dict[tuple[str, ...], Leftovers] = defaultdict(lambda: Leftovers({}, []))
    for name, pieces in group.held.items():
        parts[words(name)].held[name] = pieces
    for key in group.keys:
        parts[words(key)].keys.append(key)
    yield from (part for part in parts.values() if part.held)
