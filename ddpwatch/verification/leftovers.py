"""Pairs the weights whose names the checkpoint lacks with its spare tensors, by their values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ddpwatch.checkpoints.pairing import ABSENT
from ddpwatch.core.state_names import is_state
from ddpwatch.layout.model_tensors import ModelTensor
from ddpwatch.layout.shards import ShardSpec
from ddpwatch.verification.pairing import RankPairs
from ddpwatch.verification.reference import Reference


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
