"""Pairs the tensors of two checkpoints by name."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from ddpwatch.checkpoints.checkpoint import Checkpoint
from ddpwatch.checkpoints.diff.values import is_constant, same_bits
from ddpwatch.checkpoints.errors import CheckpointError
from ddpwatch.checkpoints.formats import Format
from ddpwatch.checkpoints.peft_names import is_adapter
from ddpwatch.checkpoints.prefixes import holder_prefix, likely_key


@dataclass(frozen=True)
class Pair:
    """`a` and `b` are what each checkpoint calls the tensor, or None where it lacks it."""

    name: str
    a: str | None
    b: str | None


@dataclass(frozen=True)
class Tie:
    """A weight that one checkpoint omits, and that in the other is the same as `twin`."""

    name: str
    twin: str
    omitted_by: str


@dataclass(frozen=True)
class Matching:
    """Which tensors of two checkpoints correspond."""

    pairs: tuple[Pair, ...]
    ties: tuple[Tie, ...]
    prefix_a: str
    prefix_b: str


def match(a: Checkpoint, b: Checkpoint) -> Matching:
    prefix_a = holder_prefix(a.names, b.names)
    prefix_b = "" if prefix_a else holder_prefix(b.names, a.names)
    in_a = {name.removeprefix(prefix_a): name for name in a.names}
    in_b = {name.removeprefix(prefix_b): name for name in b.names}
    if in_a.keys().isdisjoint(in_b):
        raise CheckpointError(_nothing_in_common(a, b))
    ties = (*_omitted_ties(a, in_a, b, in_b), *_omitted_ties(b, in_b, a, in_a))
    tied = {tie.name for tie in ties}
    pairs = [Pair(name, in_a.get(name), in_b.get(name)) for name in in_a | in_b if name not in tied]
    return Matching(tuple(pairs), ties, prefix_a, prefix_b)


def _omitted_ties(
    full: Checkpoint, in_full: Mapping[str, str], other: Checkpoint, in_other: Mapping[str, str]
) -> list[Tie]:
    shared = {name: own for name, own in in_full.items() if name in in_other}
    absent = {name: own for name, own in in_full.items() if name not in in_other}
    by_identity: dict[Hashable, str] = {full.identity(own): n for n, own in shared.items()}
    # Gathering or copying a state dict unties its tensors, so equal values have to do as evidence.
    # They do only where safetensors dropped a tensor or two, and not a whole layer.
    by_value = other.format is Format.SAFETENSORS and all(
        full.identity(own) in by_identity or len(full.spec(own).shape) > 1
        for own in absent.values()
    )
    ties = []
    for name, own in absent.items():
        twin = by_identity.get(full.identity(own))
        if twin is None and by_value and not is_constant(full, own):
            twin = next((n for n, m in shared.items() if same_bits(full, own, full, m)), None)
        if twin is not None:
            ties.append(Tie(name, twin, other.label))
    return ties


def _nothing_in_common(a: Checkpoint, b: Checkpoint) -> str:
    advice = ""
    if key := likely_key(a.names, b.names):
        advice = f"; try --key {key} --key ''"
    elif key := likely_key(b.names, a.names):
        advice = f"; try --key '' --key {key}"
    for adapter, other in ((a, b), (b, a)):
        if is_adapter(adapter.names) and not advice:
            advice = f"; {adapter.label} is a PEFT adapter, of which {other.label} has no weights"
    return (
        f"{a.label} and {b.label} have no tensor in common: "
        f"one starts with {a.names[0]}, the other with {b.names[0]}{advice}"
    )
