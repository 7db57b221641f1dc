"""`manifest`. Whatever goes wrong on one rank, it still takes part, so that no other waits."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ddpwatch.checkpoints.manifest import Fingerprinted, Manifest
from ddpwatch.checkpoints.stored import Spec
from ddpwatch.compat.world import current_world, members_of
from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.core.options import UNSET, resolve, timeout_from_environment
from ddpwatch.core.report import Kind
from ddpwatch.core.state_names import is_state
from ddpwatch.core.text import counted, describe_error, listed, printable
from ddpwatch.fingerprints import blaming
from ddpwatch.layout import checked_group
from ddpwatch.layout.model_tensors import ModelTensor, unwrapped
from ddpwatch.layout.named_tensors import Subject, held_tensors
from ddpwatch.layout.optimizer_state import with_state
from ddpwatch.manifests.contributions import ToRead, contributions
from ddpwatch.manifests.records import Contribution, WholeTensor
from ddpwatch.manifests.rounds import RankFailedError, whole_tensors
from ddpwatch.transport.collectives import open_transport
from ddpwatch.transport.roll_call import roll_call

_EXPLAINED = 3


def manifest(
    model: Subject,
    optimizer: Any = None,
    *,
    dtype: torch.dtype | None = None,
    ignore: Iterable[str] = UNSET,
    group: "dist.ProcessGroup | None" = None,
) -> Manifest:
    """Fingerprints each whole tensor, however it is sharded. Every rank of `group` must call it.

    With `dtype`, floating-point weights are read as if cast to it. If replicas disagree, or pieces
    overlap or leave a gap, all ranks raise ValueError. docs/manifests.md has recipes.
    """
    wholes = fingerprint_wholes(model, optimizer, dtype, ignore, group)
    if broken := [whole for whole in wholes.values() if whole.problem]:
        raise ValueError(
            f"ddpwatch: cannot make a manifest of {problems(broken)}. If the ranks hold different "
            "parts of a tensor, say where each lies with LocalShard. If it is rank-local on "
            "purpose, as BatchNorm's statistics may be, name it in ignore="
        )
    return as_manifest(wholes)


def fingerprint_wholes(
    subject: Subject,
    optimizer: Any,
    dtype: torch.dtype | None,
    ignore: Iterable[str],
    group: dist.ProcessGroup | None,
) -> dict[str, WholeTensor]:
    world, group = current_world(), checked_group(group)
    with roll_call("ddpwatch.manifest()", world, group, timeout_from_environment()):
        devices: list[torch.device] = []
        try:
            with torch.no_grad():
                held = with_state(held_tensors(subject, members_of(group)), optimizer).tensors
                devices = list(dict.fromkeys(tensor.data.device for tensor in held))
                with blaming(devices):
                    own = _read(held, _checked(dtype), resolve({"ignore": ignore}).ignore)
        except Exception as error:
            with contextlib.suppress(RankFailedError):
                whole_tensors(open_transport(world, group, devices), [], describe_error(error))
            raise
        return whole_tensors(open_transport(world, group, devices), own)


def as_manifest(wholes: Mapping[str, WholeTensor]) -> Manifest:
    """A tensor that has a problem is left out, as an ignored one is."""
    sound = {name: w for name, w in wholes.items() if not w.problem and not w.ignored}
    if not sound:
        raise ValueError("ddpwatch: there is no tensor to make a manifest of")
    found = {name: Fingerprint.from_bytes(w.versions[0].fingerprint) for name, w in sound.items()}
    tensors: dict[str, Fingerprinted] = {}
    for name, whole in sound.items():
        spec = Spec(whole.dtype, whole.shape, found[name].sparse)
        settings = {each.name: each.value for each in whole.hyperparameters}
        tensors[name] = Fingerprinted(spec, found[name], name, settings)
    for name, whole in sound.items():
        # Ranks may tie tensors differently, as the stages of a pipeline do.
        twin = tensors.get(whole.tie)
        if twin and sound[whole.tie].tie == whole.tie and replace(twin, tie=name) == tensors[name]:
            tensors[name] = twin
    return Manifest(tensors, ignored=wholes)


def problems(broken: Sequence[WholeTensor]) -> str:
    broken = sorted(broken, key=lambda whole: (is_state(whole.name), whole.name))
    reasons = [f"{printable(w.name)}: {printable(w.problem, 400)}" for w in broken[:_EXPLAINED]]
    rest = [whole.name for whole in broken[_EXPLAINED:]]
    also = f"; also {listed(rest)}" if rest else ""
    return f"{counted(len(broken), 'tensor')}. {'; '.join(reasons)}{also}"


def _checked(dtype: object) -> torch.dtype | None:
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        return dtype
    raise TypeError(
        f"ddpwatch: dtype must be a floating-point dtype, such as torch.bfloat16; got {dtype!r:.80}"
    )


def _read(
    held: Sequence[ModelTensor], dtype: torch.dtype | None, ignore: Sequence[str]
) -> list[Contribution]:
    requests, ignored = [], []
    for tensor in (each for each in held if each.persistent):
        for each in unwrapped(tensor, saved_whole=False):
            if any(tensor.matches(pattern) or each.matches(pattern) for pattern in ignore):
                ignored += [Contribution(name, ignored=True) for name in each.names]
            else:
                # Neither optimizer state nor the scales of a quantized weight follow a cast.
                casts = each.kind is not Kind.OPTIMIZER_STATE and each.names == tensor.names
                requests.append(ToRead(each, each.names, dtype if casts else None))
    return contributions(requests) + ignored
