"""Tells whether a checkpoint's files still hold the tensors that its manifest lists.

A loop may spread its tensors over any files and under any names. So, unlike `diff`, this looks for
each of the manifest's fingerprints among those of all tensors in all files.
"""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ddpwatch.checkpoints.errors import CheckpointError, Unusable, prefix_errors
from ddpwatch.checkpoints.files import Region
from ddpwatch.checkpoints.formats import read_all_files
from ddpwatch.checkpoints.manifest import Fingerprinted, Manifest, tensors_of
from ddpwatch.checkpoints.progress import ProgressBar
from ddpwatch.checkpoints.saves import SaveRecord, list_files
from ddpwatch.checkpoints.selection import select_model
from ddpwatch.checkpoints.stored import KeyedTensor, Spec, StoredTensor, Strided
from ddpwatch.core.fingerprint import Fingerprint, folded_parity
from ddpwatch.core.text import MASTER_ENTRY, is_state, listed, owner_of, state_name


@dataclass(frozen=True, eq=False)
class _Saved:
    """One tensor in one of the checkpoint's files."""

    file: Path
    name: str
    tensor: StoredTensor
    spec: Spec
    in_model: bool


def require_intact(
    checkpoint: Path, manifest: Manifest, record: SaveRecord, bar: ProgressBar
) -> list[str]:
    """Raises CheckpointError, with the reason, unless the checkpoint is intact.

    Returns the manifest's tensors that were not saved, as the frozen base of an adapter is not.
    """
    with prefix_errors(checkpoint):
        for file in record.files:
            if damage := file.damage(checkpoint):
                raise Unusable(damage)
        sizes = {name: size for name, (size, _) in list_files(checkpoint).items()}
        finished = checkpoint.is_file() or sizes == {f.name: f.size for f in record.files}
        return _Search(checkpoint, manifest, bar).run(finished=finished)


class _Search:
    """One pass over a checkpoint, which reads each tensor once."""

    def __init__(self, checkpoint: Path, manifest: Manifest, bar: ProgressBar) -> None:
        self._listed, self._ignored, self._bar = tensors_of(manifest), set(manifest.ignored), bar
        self._trained = {owner_of(name) for name in self._listed if is_state(name)}
        """An optimizer may hold frozen parameters too, but it has no state for them."""
        self._read: dict[Hashable, Fingerprint] = {}
        self._saved: list[_Saved] = []
        self._errors: list[CheckpointError] = []
        for file, entries in read_all_files(checkpoint):
            if isinstance(entries, CheckpointError):
                self._errors.append(entries)
            else:
                self._add(file, entries)

    def run(self, *, finished: bool) -> list[str]:
        """If the save had `finished` before the manifest was written, no file is yet to come."""
        wanted = {name: tensor for name, tensor in self._listed.items() if tensor.tie == name}
        missing, spare = self._match(wanted)
        if self._errors and (missing or not wanted):
            raise self._errors[0]
        if damaged := _with_other_values(missing, spare, str) or self._damaged_copies(spare):
            raise _damaged(damaged)
        absent, spare = self._not_converted(missing, spare)
        if damaged := _with_other_values(absent, spare, _last_name):
            raise _damaged(damaged)
        if unlisted := self._failing_checksums():
            raise Unusable(f"damaged: the file's own checksum fails for {listed(unlisted)}")
        if cast := [
            e.name
            for e in spare
            if e.name in absent
            and e.name in self._trained
            and absent[e.name].spec.shape == e.spec.shape
        ]:
            raise Unusable(f"it has {listed(cast)} in another dtype, so it cannot be verified")
        if not self._saved or 0 < len(absent) == len(wanted):
            raise Unusable("it holds none of the manifest's tensors; the save did not finish")
        if lost := [name for name in absent if self._is_needed(name, absent, finished=finished)]:
            raise Unusable(f"it lacks {listed(lost)}, or has pieces that do not add up to them")
        return list(absent)

    def _add(self, file: Path, entries: Sequence[KeyedTensor]) -> None:
        weights = {id(tensor): name for name, tensor in select_model(entries).tensors.items()}
        for entry in entries:
            if tensor := entry.tensor:
                name = weights.get(id(tensor), entry.dotted)
                try:
                    with prefix_errors(f"{file}: {name}"):
                        spec = tensor.spec
                    self._saved.append(_Saved(file, name, tensor, spec, id(tensor) in weights))
                except CheckpointError as error:
                    self._errors.append(error)

    def _fingerprint(self, saved: _Saved) -> Fingerprint:
        if (key := saved.tensor.identity) not in self._read:
            with self._bar.task(saved.spec.numel), prefix_errors(f"{saved.file}: {saved.name}"):
                self._read[key] = saved.tensor.read_fingerprint()
        return self._read[key]

    def _match(
        self, wanted: dict[str, Fingerprinted]
    ) -> tuple[dict[str, Fingerprinted], list[_Saved]]:
        """Returns the manifest's tensors that no file holds, and the files' other tensors."""
        sizes = {tensor.spec.numel for tensor in wanted.values()}
        likely = [each for each in self._saved if each.spec.numel in sizes]
        self._bar.expect(sum({e.tensor.identity: e.spec.numel for e in likely}.values()))
        found = Counter(map(self._fingerprint, likely))
        known = {tensor.fingerprint for tensor in wanted.values()}
        spare = [e for e in self._saved if self._read.get(e.tensor.identity) not in known]
        missing = {}
        for name, tensor in wanted.items():  # Each of several equal tensors needs its own.
            found[tensor.fingerprint] -= 1
            if found[tensor.fingerprint] < 0:
                missing[name] = tensor
        return missing, [each for each in spare if each.name not in self._ignored]

    def _damaged_copies(self, spare: Sequence[_Saved]) -> list[str]:
        """Finds damage that an equal tensor elsewhere hides, as in a second copy of the model.

        A file holds the model if most trained weights match, which those of an average do not.
        """
        equal: dict[Path, dict[str, bool]] = defaultdict(dict)
        unknown = set(spare)
        for each in self._saved:
            if each.in_model and (twin := self._listed.get(each.name)) and twin.spec == each.spec:
                equal[each.file][each.name] = each not in unknown
        # Ranks that each save the model may have their own buffers.
        somewhere = {name for names in equal.values() for name, same in names.items() if same}
        damaged = []
        for names in equal.values():
            telling = [names[name] for name in names.keys() & self._trained] or [*names.values()]
            if 2 * sum(telling) > len(telling):
                wrong = (name for name, same in names.items() if not same)
                damaged += [
                    name for name in wrong if name in self._trained or name not in somewhere
                ]
        return damaged

    def _failing_checksums(self) -> list[str]:
        """Tests what the manifest does not list, such as an EMA copy, where torch.save wrote it."""
        known = {tensor.fingerprint for tensor in self._listed.values()}
        regions = {
            each.tensor.blob: each.name
            for each in self._saved
            if self._read.get(each.tensor.identity) not in known
            if isinstance(each.tensor, Strided) and isinstance(each.tensor.blob, Region)
        }
        return [name for region, name in regions.items() if region.fails_checksum()]

    def _not_converted(
        self, missing: dict[str, Fingerprinted], spare: list[_Saved]
    ) -> tuple[dict[str, Fingerprinted], list[_Saved]]:
        """Drops from both sides what was split, fused or transposed on saving, as experts are.

        Their elements are compared by their XOR, which depends on neither order nor padding.
        """
        ours: dict[tuple[str, str], dict[str, Fingerprint]] = defaultdict(dict)
        for name, tensor in missing.items():
            entry = _last_name(name) if is_state(name) else ""
            ours[tensor.spec.dtype, entry][name] = tensor.fingerprint
        models = {each.file for each in self._saved if each.in_model and "weight" in each.name}
        absent = dict(missing)
        for (dtype, entry), wanted in ours.items():
            weights = (each for each in spare if each.in_model and each.file in models)
            pieces = (e for e in spare if _last_name(e.name) == entry) if entry else weights
            theirs = dict.fromkeys(each for each in pieces if each.spec.dtype == dtype)
            found = self._without_replicas(theirs)
            extra = sum(each.nbytes for each in found) - sum(
                each.nbytes for each in wanted.values()
            )
            parity = functools.reduce(operator.xor, (f.parity for f in (*found, *wanted.values())))
            if extra >= 0 and not folded_parity(parity, getattr(torch, dtype).itemsize):
                absent = {name: tensor for name, tensor in absent.items() if name not in wanted}
                spare = [each for each in spare if each not in theirs]
            elif extra == 0:
                raise _damaged(list(wanted))
        return absent, spare

    def _without_replicas(self, pieces: Collection[_Saved]) -> list[Fingerprint]:
        """Returns their fingerprints, but only once where several ranks saved the same file."""
        self._bar.expect(sum(e.spec.numel for e in pieces if e.tensor.identity not in self._read))
        by_file: dict[Path, list[Fingerprint]] = defaultdict(list)
        for each in pieces:
            by_file[each.file].append(self._fingerprint(each))
        return [each for prints in set(map(tuple, by_file.values())) for each in prints]

    def _is_needed(self, name: str, absent: dict[str, Fingerprinted], *, finished: bool) -> bool:
        """A trained weight is, unless its master weights were saved in its place, as by ZeRO-3."""
        if is_state(name):
            return not finished
        master = state_name(name, MASTER_ENTRY)
        return name in self._trained and (master in absent or master not in self._listed)


def _with_other_values(
    missing: dict[str, Fingerprinted], spare: Sequence[_Saved], part: Callable[[str], str]
) -> list[str]:
    """Lists the missing tensors that the files have with the same shape and `part` of the name."""
    forms = {(each.spec, part(each.name)) for each in spare}
    return [name for name, each in missing.items() if (each.spec, part(name)) in forms]


def _last_name(name: str) -> str:
    return name.rpartition(".")[2]


def _damaged(names: Sequence[str]) -> Unusable:
    return Unusable(f"damaged: other values than the manifest's in {listed(names)}")
