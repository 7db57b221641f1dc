"""Reads the folder that DeepSpeed's `save_checkpoint` writes, at any ZeRO stage.

Below stage 3, a model file holds the weights. At stage 3 it holds empty placeholders, and the
weights are the fp32 partitions in the ranks' optimizer files.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ddpwatch.checkpoints.containers import find_tensors
from ddpwatch.checkpoints.errors import Unusable, prefix_errors
from ddpwatch.checkpoints.files import Region
from ddpwatch.checkpoints.inert_pickle import InertObject, sizes
from ddpwatch.checkpoints.stored import KeyedTensor, StoredTensor, Strided, end_to_end
from ddpwatch.checkpoints.torch_save import parse_zip, pickled_tensor, read_zip
from ddpwatch.core.text import MASTER_ENTRY

_MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER_FILE = re.compile(r"(?:\w+_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
_EXPERT_FILE = re.compile(r"(?:layer_(\d+)_)?expert_(\d+)_mp_rank_(\d+)_model_states\.pt")
_LAYER_FILE = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")
_EXPERT = ".deepspeed_experts."

_Tensors = dict[str, StoredTensor]
_Shapes = dict[str, tuple[int, ...]]


class _SavedDict:
    """One of DeepSpeed's files, with the plain values that describe its tensors."""

    def __init__(self, path: Path) -> None:
        with prefix_errors(path):
            value, self._storages = parse_zip(Region.of_file(path))
            self.values = _items(value)

    def tensors(self, value: object) -> _Tensors:
        found = find_tensors(value, lambda each: pickled_tensor(each, self._storages))
        return {entry.dotted: entry.tensor for entry in found if entry.tensor}


class _Fragment(NamedTuple):
    """A parameter's elements in one of a rank's flat groups."""

    name: str
    group: int
    start: int
    numel: int


class _Place(NamedTuple):
    """Which part of a parameter a rank has. Parts follow each other in the order of these."""

    block: int
    """Under AutoEP, which of the equal blocks of stacked experts the part is from."""
    rank: int
    ranks: int
    """How many ranks divide the block."""


def is_partitioned(names: Sequence[str]) -> bool:
    """Tells whether these are DeepSpeed's files, beyond the single one written without ZeRO."""
    kinds = (_MODEL_FILE, _OPTIMIZER_FILE, _EXPERT_FILE, _LAYER_FILE)
    found = [name for name in names if any(kind.fullmatch(name) for kind in kinds)]
    return len(found) > 1 or any("zero_pp_rank" in name for name in found)


def read_deepspeed(folder: Path) -> list[KeyedTensor]:
    models, layers = _numbered(folder, _MODEL_FILE), _numbered(folder, _LAYER_FILE)
    if not models:
        raise Unusable("a DeepSpeed checkpoint without its model_states.pt file")
    if any(numbers[1] for numbers in layers or models):
        raise Unusable(
            "a DeepSpeed checkpoint of a tensor-parallel model, which does not say where each "
            "rank's part belongs; name one rank's model_states.pt file"
        )
    model = _SavedDict(next(iter(models.values())))
    weights = model.tensors(model.values.get("module"))
    for path in _numbered(folder, _EXPERT_FILE).values():
        weights |= _tensors_in(path, "")
    for name, record in _stacked_experts(model).items():
        if f"{name}.0" in weights:  # Below stage 3, each expert is saved as a tensor of its own.
            experts = [weights.pop(f"{name}.{n}") for n in range(record["num_experts"])]
            weights[name] = end_to_end((len(experts), *experts[0].spec.shape), experts)
    for (layer, _), path in layers.items():
        weights |= _tensors_in(path, f"{layer}.")
    state = {} if layers else _optimizer_state(folder, model, list(models.values()))
    # Without mixed precision, the master weights are the weights themselves.
    plain = [n for n in state.keys() & weights.keys() if weights[n].spec.dtype == "float32"]
    if "zero_pp_rank" in next(iter(models.values())).name:
        if state:  # The file lists no tie for a module's second path, so placeholders would remain.
            empty = {n for n, t in weights.items() if isinstance(t, Strided) and t.shape == (0,)}
            empty.difference_update(model.values.get("buffer_names") or ())
            weights = {name: tensor for name, tensor in weights.items() if name not in empty}
        weights |= _partitioned_weights(state, model, list(models.values()))
    for name in plain:
        del state[name][MASTER_ENTRY]
    return [
        *(KeyedTensor(("module", name), tensor) for name, tensor in weights.items()),
        *(
            KeyedTensor(("optimizer", "state", name, entry), tensor)
            for name, entries in state.items()
            for entry, tensor in entries.items()
        ),
    ]


def _numbered(folder: Path, pattern: re.Pattern[str]) -> dict[tuple[int, ...], Path]:
    """Returns the files that match, sorted by the numbers in their names."""
    matches = filter(None, (pattern.fullmatch(path.name) for path in folder.iterdir()))
    return dict(sorted((tuple(int(n or 0) for n in m.groups()), folder / m[0]) for m in matches))


def _items(value: Any) -> dict[Any, Any]:
    return dict(value.pairs if isinstance(value, InertObject) else value or {})


def _tensors_in(path: Path, prefix: str) -> _Tensors:
    with prefix_errors(path):
        return {prefix + e.dotted: e.tensor for e in read_zip(Region.of_file(path)) if e.tensor}


def _shapes(group: Any) -> _Shapes:
    return {name: sizes(shape) for name, shape in _items(group).items()}


def _merged(groups: Sequence[_Shapes]) -> _Shapes:
    return {name: shape for group in groups for name, shape in group.items()}


def _stacked_experts(model: _SavedDict) -> dict[str, dict[str, Any]]:
    """Returns AutoEP's record of its layer for each parameter that holds a rank's experts."""
    layers = map(_items, model.values.get("ds_autoep_layers") or ())
    return {f"{each['expert_key_prefix']}.w{n}": each for each in layers for n in (1, 2, 3)}


def _optimizer_state(
    folder: Path, model: _SavedDict, model_files: Sequence[Path]
) -> dict[str, _Tensors]:
    """Returns the optimizer's state and the master weights, by parameter and by state key."""
    files = _numbered(folder, _OPTIMIZER_FILE)
    groups = list(map(_shapes, model.values.get("param_shapes") or ()))
    shapes, begins = _merged(groups), Counter[int]()
    experts = _stacked_experts(model)
    parts: dict[str, dict[str, dict[_Place, StoredTensor]]] = defaultdict(lambda: defaultdict(dict))
    for rank, file in enumerate(map(_SavedDict, files.values())):
        saved = _items(file.values["optimizer_state_dict"])
        count = saved["partition_count"]
        if (ranks := max(count) if isinstance(count, list) else count) != len(files):
            if "fp32_flat_groups" not in saved:
                return {}  # The weights are in the model's file, and can still be compared.
            raise Unusable(f"{ranks} ranks saved it, but it has {len(files)} optim_states.pt files")
        places = dict.fromkeys(shapes, _Place(0, rank, ranks))
        if experts and "fp32_flat_groups" in saved:
            places |= _places_of_experts(model_files, rank, ranks)
        else:  # Only stage 3 records which experts a rank had. Each counts its own from 0.
            places = {n: p for n, p in places.items() if n not in experts and _EXPERT not in n}
        for name, entry, part in _parts_of_rank(file, saved, groups, places, begins):
            parts[name][entry][places[name]] = part
    for name in experts.keys() & shapes.keys():
        shapes[name] = (experts[name]["num_experts"], *shapes[name][1:])
    return {
        name: {entry: _joined(shapes[name], each) for entry, each in entries.items()}
        for name, entries in parts.items()
    }


def _places_of_experts(model_files: Sequence[Path], rank: int, ranks: int) -> dict[str, _Place]:
    if len(model_files) != ranks:
        raise Unusable(
            f"{ranks} ranks saved it, but it has {len(model_files)} model_states.pt files"
        )
    keys = "ep_rank", "expert_data_parallel_rank", "expert_data_parallel_world_size"
    layers = _stacked_experts(_SavedDict(model_files[rank]))
    return {name: _Place(*(layer[key] for key in keys)) for name, layer in layers.items()}


def _joined(shape: tuple[int, ...], placed: Mapping[_Place, StoredTensor]) -> StoredTensor:
    """Joins the ranks' parts. A scalar, such as the step count, is the same on every rank."""
    parts = [placed[place] for place in sorted(placed)]
    return end_to_end(shape, parts) if parts[0].spec.shape else end_to_end((), parts[:1])


def _parts_of_rank(
    file: _SavedDict,
    saved: Mapping[str, Any],
    groups: Sequence[_Shapes],
    places: Mapping[str, _Place],
    begins: Counter[int],
) -> Iterator[tuple[str, str, StoredTensor]]:
    """Yields the parameter, the state key and the values of each part that a rank saved.

    It leaves out the parameters that `places` lacks. `begins` counts the elements of each group
    that the ranks before this one have.
    """
    if "fp32_flat_groups" in saved:
        masters = list(file.tensors(saved["fp32_flat_groups"]).values())
        fragments = _fragments_at_stage_3(_merged(groups), masters, places)
        inner = saved.get("optimizer_state_dict")
    else:
        masters = list(file.tensors(saved["single_partition_of_fp32_groups"]).values())
        fragments = _fragments_below_stage_3(
            groups, saved.get("param_alignment_paddings"), masters, begins
        )
        inner = saved.get("base_optimizer_state")
    states = _items(inner.get("state")) if isinstance(inner, dict) else {}
    entries = [{MASTER_ENTRY: m} | file.tensors(states.get(n)) for n, m in enumerate(masters)]
    for name, group, start, numel in fragments:
        for entry, flat in entries[group].items() if name in places else ():
            if isinstance(flat, Strided) and len(flat.shape) < 2:
                yield name, entry, flat.narrow(0, start, numel) if flat.shape else flat


def _fragments_below_stage_3(
    groups: Sequence[_Shapes], paddings: Any, flats: Sequence[StoredTensor], begins: Counter[int]
) -> Iterator[_Fragment]:
    """Locates a rank's parameters below stage 3, where the ranks split each flattened group.

    The files' `param_slice_mappings` would say the same, but are wrong with round_robin_gradients.
    """
    for group, (shapes, flat) in enumerate(zip(groups, flats, strict=True)):
        start = -begins[group]
        begins[group] += flat.spec.numel
        for position, (name, shape) in enumerate(shapes.items()):
            first, end = max(start, 0), min(start + math.prod(shape), flat.spec.numel)
            if first < end:
                yield _Fragment(name, group, first, end - first)
            start += math.prod(shape) + (paddings[group][position] if paddings else 0)


def _fragments_at_stage_3(
    shapes: _Shapes, flats: Sequence[StoredTensor], places: Mapping[str, _Place]
) -> Iterator[_Fragment]:
    """Locates a rank's parameters at stage 3, where it has an equal, padded part of each."""
    partitions = {
        name: -(-math.prod(shape) // places[name].ranks) for name, shape in shapes.items()
    }
    if sum(partitions.values()) != sum(flat.spec.numel for flat in flats):
        if not all(flat.spec.numel for flat in flats):
            raise Unusable("its weights are in the files that DeepSpeed swaps to NVMe")
        raise Unusable("its ZeRO-3 partitions do not fit the shapes of its parameters")
    group = start = 0
    for name, size in partitions.items():
        while size and start == flats[group].spec.numel:
            group, start = group + 1, 0
        yield _Fragment(name, group, start, _unpadded(shapes[name], size, places[name].rank))
        start += size


def _unpadded(shape: tuple[int, ...], partition: int, rank: int) -> int:
    return max(0, min(partition, math.prod(shape) - rank * partition))


def _partitioned_weights(
    state: Mapping[str, _Tensors], model: _SavedDict, files: Sequence[Path]
) -> _Tensors:
    """Returns the weights of a ZeRO-3 checkpoint: trained, frozen and tied ones."""
    if not state and model.values.get("param_shapes"):
        raise Unusable(
            "a ZeRO-3 checkpoint without the optim_states.pt files that hold its weights"
        )
    weights = {name: entries[MASTER_ENTRY] for name, entries in state.items()}
    frozen = _shapes(model.values.get("frozen_param_shapes"))
    ranks = (_SavedDict(path) for path in files if frozen)
    fragments: list[Any] = [rank.tensors(rank.values["frozen_param_fragments"]) for rank in ranks]
    for name, shape in frozen.items():
        parts = [each[name] for each in fragments]
        cut = [p.narrow(0, 0, _unpadded(shape, p.spec.numel, n)) for n, p in enumerate(parts)]
        weights[name] = end_to_end(shape, cut)
    tied = _items(model.values.get("shared_params"))
    return weights | {name: weights[twin] for name, twin in tied.items() if twin in weights}
