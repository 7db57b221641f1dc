"""Decides which of a rank's tensors are compared with which of the checkpoint's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ddpwatch.checkpoints.experts import FusedExperts
from ddpwatch.core.boxes import Box
from ddpwatch.core.state_names import is_state, owner_of, with_owner
from ddpwatch.layout.model_tensors import ModelTensor, matches, unwrapped
from ddpwatch.layout.optimizer_state import WithState, with_state
from ddpwatch.layout.shards import ShardSpec
from ddpwatch.verification.reference import Reference

ABSENT = "not in the checkpoint"
IGNORED = "matched by ignore="
LEFT_OUT = "left out of the manifest"
TRANSIENT = "non-persistent buffer"
BASE_MODEL = "not part of the saved adapter"


@dataclass(frozen=True)
class Paired:
    """One of the rank's tensors, and what it is to be compared with."""

    tensor: ModelTensor
    keys: dict[str, str]
    """By the model's name, the checkpoint's. Tied weights may have been saved apart."""
    set_aside: str | None
    """Why it is not compared."""


@dataclass(frozen=True)
class RankPairs:
    """A rank's tensors beside a checkpoint's."""

    pairs: list[Paired]
    not_restored: list[str]
    """The saved optimizer state that this rank lacks, of parameters that it trains."""
    spare: list[str]
    """The checkpoint's other tensors for which the rank has no place."""
    state_not_saved: list[str]
    """The parameters that the checkpoint has, but without the state that their optimizer keeps."""


def align(weights: list[ModelTensor], optimizer: object, reference: Reference) -> WithState:
    """Returns the rank's tensors, and makes the reference follow their names."""
    if not reference.is_manifest and any(each.local for each in weights):
        own = [each.local or each for each in weights]  # The file may be this rank's own.
        weights = max(weights, own, key=reference.count_matches)
    reference.follow(weights)
    held = with_state(weights, optimizer)
    if optimizer is not None or any(is_state(each.names[0]) for each in weights):
        reference.add_state(held.positions)
    return held


def pair(held: WithState, reference: Reference, ignore: Sequence[str]) -> RankPairs:
    found = [part for each in held.tensors for part in _as_saved(each, reference, ignore)]
    pairs = [_paired(tensor, reference, ignore) for tensor in found]

    checkpoint = reference.checkpoint
    used = {checkpoint.identity(key) for each in pairs for key in each.keys.values()}
    ignored = (name for each in pairs if each.set_aside == IGNORED for name in each.tensor.names)
    excused = set(map(reference.spelled, ignored))
    rest = [
        key
        for key in checkpoint.names
        if checkpoint.identity(key) not in used
        and owner_of(key) not in excused
        and not any(matches([key, reference.as_in_model(key)], pattern) for pattern in ignore)
    ]
    discarded = reference.discarded([key for key in rest if not is_state(key)])
    trained = {reference.spelled(n): n for each in found if each.trained for n in each.names}
    lacking = {key for key in rest if is_state(key) and owner_of(key) in trained}
    not_restored = [with_owner(key, trained[owner_of(key)]) for key in rest if key in lacking]
    spare = [key for key in rest if key not in lacking and key not in discarded]
    return RankPairs(pairs, not_restored, spare, _state_not_saved(held, pairs, reference))


def _state_not_saved(held: WithState, pairs: Sequence[Paired], reference: Reference) -> list[str]:
    """An optimizer that was never restored has no state, so only its parameters tell of it."""
    compared = {each.tensor.names[0]: None for each in pairs if not each.set_aside}
    lacking = {owner_of(each.tensor.names[0]) for each in pairs if each.set_aside == ABSENT}
    saved = {owner_of(key) for key in reference.checkpoint.names if is_state(key)}
    for parameters in held.stateful:
        keys = filter(None, map(reference.key_of, parameters))
        if not any(key in saved or reference.hyperparameters(key) for key in keys):
            lacking |= parameters
    return [name for name in compared if name in lacking]


def _paired(tensor: ModelTensor, reference: Reference, ignore: Sequence[str]) -> Paired:
    saved = [(name, key) for name in tensor.all_names if (key := reference.key_of(name))]
    distinct = {reference.checkpoint.identity(key): (name, key) for name, key in reversed(saved)}
    reason = None
    if any(map(tensor.matches, ignore)):
        reason = IGNORED
    elif not tensor.persistent:
        reason = TRANSIENT
    elif not saved:
        reason, name = ABSENT, reference.spelled(tensor.names[0])
        older = tensor.packed and reference.is_manifest  # Earlier releases did not list it.
        if older or not reference.ignored.isdisjoint((name, owner_of(name))):
            reason = LEFT_OUT
        elif reference.adapter and reference.adapter.leaves_out(name):
            reason = BASE_MODEL
    return Paired(tensor, dict(distinct.values()), reason)


def _as_saved(
    tensor: ModelTensor, reference: Reference, ignore: Sequence[str]
) -> list[ModelTensor]:
    if experts := reference.split.get(reference.spelled(tensor.names[0])):
        return list(_by_expert(tensor, experts, reference))
    if any(map(tensor.matches, ignore)):
        return [tensor]
    return unwrapped(tensor, saved_whole=any(map(reference.key_of, tensor.names)))


def _by_expert(
    tensor: ModelTensor, experts: FusedExperts, reference: Reference
) -> Iterator[ModelTensor]:
    if not isinstance(tensor.shard, ShardSpec) or tensor.shard.whole != experts.spec.shape:
        yield tensor
        return
    boxes = list(tensor.shard.boxes(tensor.data.detach()))
    for key, region in experts.parts.items():
        expert = replace(tensor, names=(reference.as_in_model(key),), aliases=tensor.names)
        for box, values in boxes:
            if (common := box.intersection(region)).numel:
                place = common.within(region)
                shard = ShardSpec.of_box(Box(place.offset[1:], place.size[1:]), region.size[1:])
                yield replace(expert, data=values[common.within(box).slices][0], shard=shard)
