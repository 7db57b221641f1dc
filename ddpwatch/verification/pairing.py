"""Decides which of a rank's tensors are compared with which of the checkpoint's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ddpwatch.checkpoints.pairing import ABSENT, LEFT_OUT, FusedExperts, Pairing
from ddpwatch.core.boxes import Box
from ddpwatch.core.state_names import is_state, owner_of, with_owner
from ddpwatch.layout.model_tensors import ModelTensor, matches, unwrapped
from ddpwatch.layout.optimizer_state import WithState, with_state
from ddpwatch.layout.shards import ShardSpec
from ddpwatch.verification.reference import Reference

IGNORED = "matched by ignore="
TRANSIENT = "non-persistent buffer"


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
