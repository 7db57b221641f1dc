"""`manifest`, and the collective that adds up the ranks' pieces into whole tensors."""

import contextlib
import gc
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddpwatch.checkpoints.manifest import Extras, Fingerprinted, Manifest
from ddpwatch.checkpoints.selection import Positions
from ddpwatch.checkpoints.stored import Spec
from ddpwatch.compat.world import current_world, members_of
from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.core.options import UNSET, resolve, timeout_from_environment
from ddpwatch.core.report import Kind
from ddpwatch.core.text import counted, is_state, listed, printable
from ddpwatch.fingerprints import raise_if_gpu_failed
from ddpwatch.layout import checked_group
from ddpwatch.layout.model_tensors import ModelTensor, Subject, held_tensors, unwrapped
from ddpwatch.layout.optimizer_state import with_state
from ddpwatch.manifests import wire
from ddpwatch.manifests.assembly import (
    Contribution,
    HeldForm,
    WholeForm,
    WholeTensor,
    assemble,
    with_lacking,
)
from ddpwatch.manifests.contributions import ToRead, contributions
from ddpwatch.manifests.merging import as_merged
from ddpwatch.transport.collectives import CollectiveTransport, open_transport
from ddpwatch.transport.roll_call import roll_call
from ddpwatch.transport.together import Gathered, RankFailedError, failing, together

_EXPLAINED = 3
_IGNORED = HeldForm(ignored=True)


class Wholes(NamedTuple):
    """All of a job's tensors, with those that have a problem."""

    tensors: dict[str, WholeTensor]
    positions: Positions
    """The parameters that the numbers in this rank's optimizers' state dicts stand for."""


def manifest(
    model: Subject,
    optimizer: Any = None,
    *,
    dtype: torch.dtype | None = None,
    ignore: Iterable[str] = UNSET,
    group: "dist.ProcessGroup | None" = None,
    merged: bool = False,
) -> Manifest:
    """Fingerprints each whole tensor, however it is sharded. Every rank of `group` must call it.

    With `dtype`, floating-point weights are read as if cast to it. With `merged`, a PEFT model is
    described as its base model with the adapters merged in. If replicas disagree, or pieces overlap
    or leave a gap, all ranks raise ValueError. docs/manifests.md has recipes.
    """
    wholes = fingerprint_wholes(model, optimizer, dtype, ignore, group, merged=merged)
    if broken := [whole for whole in wholes.tensors.values() if whole.problem]:
        raise ValueError(
            f"ddpwatch: cannot make a manifest of {problems(broken)}. If the ranks hold different "
            "parts of a tensor, say where each lies with LocalShard. If it is rank-local on "
            "purpose, as BatchNorm's statistics may be, name it in ignore="
        )
    if not (made := as_manifest(wholes)):
        raise ValueError("ddpwatch: there is no tensor to make a manifest of")
    return made


def fingerprint_wholes(
    subject: Subject,
    optimizer: Any,
    dtype: torch.dtype | None,
    ignore: Iterable[str],
    group: dist.ProcessGroup | None,
    *,
    merged: bool = False,
) -> Wholes:
    """A collective. Like `manifest`, but it also returns the tensors that have a problem."""
    world, group = current_world(), checked_group(group)

    def read() -> Wholes:
        """A function of its own, so that its objects are freed before the collector resumes."""
        devices: list[torch.device] = []
        try:
            with torch.no_grad():
                held = with_state(held_tensors(subject, members_of(group)), optimizer)
                devices = list(dict.fromkeys(tensor.data.device for tensor in held.tensors))
                cast, patterns = _checked_dtype(dtype), resolve({"ignore": ignore}).ignore
                batches = as_merged(subject, held) if merged else [held.tensors]
                with raise_if_gpu_failed(devices):
                    own = [each for batch in batches for each in _read(batch, cast, patterns)]
        except Exception as error:
            return Wholes(whole_tensors(open_transport(world, group, devices), failing(error)), ())
        tensors = whole_tensors(open_transport(world, group, devices), lambda: own)
        return Wholes(tensors, held.positions)

    with (
        roll_call("ddpwatch.manifest()", world, group, timeout_from_environment()),
        contextlib.nullcontext() if merged else _collector_paused(),  # PEFT may leave cycles.
    ):
        return read()


def as_manifest(wholes: Wholes) -> Manifest:
    """Returns the manifest. A tensor that has a problem is left out, as an ignored one is."""
    tensors: dict[str, Fingerprinted] = {}
    described: dict[tuple[WholeForm, bool], tuple[Spec, dict[str, float]]] = {}
    for name, _, form, fingerprints in wholes.tensors.values():
        if not (form.problem or form.ignored):
            found = Fingerprint.from_bytes(fingerprints[0])
            if (key := (form, found.sparse)) not in described:
                settings = {each.name: each.value for each in form.hyperparameters}
                described[key] = Spec(form.dtype, form.shape, found.sparse), settings
            spec, settings = described[key]
            tensors[name] = Fingerprinted(spec, found, name, settings)
    for name, tie, _, _ in wholes.tensors.values():
        # Ranks may tie tensors differently, as the stages of a pipeline do.
        twin = tensors.get(tie)
        if twin and wholes.tensors[tie].tie == tie and replace(twin, tie=name) == tensors.get(name):
            tensors[name] = twin
    return Manifest(tensors, wholes.tensors, extras=Extras(tuple(map(tuple, wholes.positions))))


def problems(broken: Sequence[WholeTensor]) -> str:
    """Counts the tensors that have a problem, and explains the first few."""
    broken = sorted(broken, key=lambda whole: (is_state(whole.name), whole.name))
    reasons = [f"{printable(w.name)}: {printable(w.problem, 400)}" for w in broken[:_EXPLAINED]]
    rest = [whole.name for whole in broken[_EXPLAINED:]]
    also = f"; also {listed(rest)}" if rest else ""
    return f"{counted(len(broken), 'tensor')}. {'; '.join(reasons)}{also}"


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Keeps the garbage collector from searching the job's whole heap during the block.

    A few short-lived objects for each tensor would set off a search that takes longer than the
    manifest. They form no cycles, so it would free none of them.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _checked_dtype(dtype: object) -> torch.dtype | None:
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        return dtype
    raise TypeError(
        f"ddpwatch: dtype must be a floating-point dtype, such as torch.bfloat16; got {dtype!r:.80}"
    )


def _read(
    held: Sequence[ModelTensor], dtype: torch.dtype | None, ignore: Sequence[str]
) -> list[Contribution]:
    requests, ignored = [], []
    for tensor in held:
        for each in unwrapped(tensor, saved_whole=False) if tensor.persistent else ():
            if ignore and any(tensor.matches(p) or each.matches(p) for p in ignore):
                ignored += [Contribution(name, "", _IGNORED, ()) for name in each.names]
            else:
                # Neither optimizer state nor the scales of a quantized weight follow a cast.
                casts = (
                    dtype and each.kind is not Kind.OPTIMIZER_STATE and each.names == tensor.names
                )
                requests.append(ToRead(each, each.names, dtype if casts else None))
    return contributions(requests) + ignored


def whole_tensors(
    transport: CollectiveTransport, contribute: Callable[[], Sequence[Contribution]]
) -> dict[str, WholeTensor]:
    """A collective. Returns every tensor of which some rank contributes a piece, by name.

    If a rank fails, it raises its own error, and the others a ValueError that names it.
    """
    if len(transport.ranks) == 1:
        wholes = assemble({transport.rank: contribute()})
    else:
        try:
            wholes = _assemble_in_rounds(transport, contribute)
        except RankFailedError as error:
            raise ValueError(f"ddpwatch: cannot fingerprint the whole tensors: {error}") from error
    return with_lacking({whole.name: whole for whole in wholes})


def _assemble_in_rounds(
    transport: CollectiveTransport, contribute: Callable[[], Sequence[Contribution]]
) -> list[WholeTensor]:
    """Splits the tensors into rounds by name, so that no rank has to hold every rank's sums."""
    own: list[Contribution] = []

    def measure() -> bytes:
        own.extend(contribute())
        return b"%d" % sum(len(each.name) + sum(map(len, each.sums)) for each in own)

    def count_rounds(sizes: Gathered) -> bytes:
        # A gather pads what each rank sends to the longest.
        longest, ranks = max(map(int, sizes.results.values())), len(transport.ranks)
        return b"%d" % (longest * ranks // round_bytes(ranks) + 1)

    def assemble_own_rounds() -> bytes:
        wholes: list[WholeTensor] = []
        for messages in _exchange_rounds(transport, own, count):
            given = (wire.unpack(Contribution, message) for message in messages)
            wholes += assemble(dict(zip(transport.ranks, given, strict=True)))
        return wire.pack(wholes)

    def concatenate(gathered: Gathered) -> bytes:
        return b"".join(gathered.results.values())

    count = int(together(transport, measure, count_rounds))
    return wire.unpack(WholeTensor, together(transport, assemble_own_rounds, concatenate))


def round_bytes(ranks: int) -> int:
    """Returns about how many bytes of sums one gather brings together.

    That grows in a large job, or there would be about one round for each rank.
    """
    return max(1 << 20, 4096 * ranks)


def _exchange_rounds(
    transport: CollectiveTransport, own: Sequence[Contribution], count: int
) -> list[list[bytes]]:
    """Gathers each round on one rank, in turn. Returns the rounds that this rank received."""
    messages, received = [b""] * count, []
    try:
        rounds: list[list[Contribution]] = [[] for _ in range(count)]
        for each in own:
            rounds[zlib.crc32(each.name.encode(errors="replace")) % count].append(each)
        messages = [wire.pack(each) for each in rounds]
    finally:  # The other ranks make these gathers even if this one has failed.
        for number, message in enumerate(messages):
            receiver = transport.ranks[number % len(transport.ranks)]
            gathered = transport.gather(message, receiver)
            if receiver == transport.rank:
                received.append(gathered)
    return received
