"""Applies the rules by which Transformers' loader renames, splits and fuses saved tensors.

The rules are the library's own. It is never imported here: a job with such a model has done that.
"""

import copy
import functools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ddpwatch.checkpoints.manifest import Fingerprinted
from ddpwatch.checkpoints.stored import Computed, Spec, StoredTensor
from ddpwatch.compat import internals
from ddpwatch.core.log import log
from ddpwatch.core.text import bare_name
from ddpwatch.layout.model_tensors import models_in

_Tensors = dict[str, StoredTensor]
_Source = tuple[str, StoredTensor]
"""The pattern of a converter that a tensor's name has matched, and the tensor."""


class PretrainedLoader:
    """The rules of one `PreTrainedModel`, whose tensors' names begin with `path`."""

    def __init__(self, model: Any, path: str) -> None:
        self._model, self._path, self._base = model, path, f"{model.base_model_prefix}."

    @classmethod
    def of(cls, subject: object) -> "PretrainedLoader | None":
        """Returns None unless the subject holds exactly one such model: a file may be of either."""
        found = list(_pretrained_models(subject))
        return cls(*found[0]) if len(found) == 1 else None

    def as_loaded(self, saved: _Tensors, own: Collection[str]) -> Iterator[_Tensors]:
        """Yields the tensors under the rules that `from_pretrained` used, then the class's own."""
        try:
            yield self._read(saved, own, getattr(self._model, "_weight_conversions", None) or [])
            rules = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping
            yield self._read(saved, own, rules(self._model))
        except Exception as error:  # The tensors are then left over, which the report says.
            log.debug("ddpwatch: cannot follow Transformers' loader", exc_info=error)

    def discarded(self, keys: Collection[str]) -> set[str]:
        """Returns the keys that the class declares obsolete, such as GPT-2's attention masks."""
        info = SimpleNamespace(missing_keys=set(), unexpected_keys=set(keys))
        try:
            self._model._adjust_missing_and_unexpected_keys(info)
        except (AttributeError, TypeError) as error:
            log.debug("ddpwatch: cannot follow Transformers' loader", exc_info=error)
        return set(keys).difference(info.unexpected_keys)

    def other_heads(self, keys: Collection[str], saved: Collection[str]) -> list[str]:
        """Returns the keys of other tasks' heads, which `from_pretrained` skips by design."""
        if not self._model.name_or_path:
            return []
        modules = {bare_name(f"{path}.") for path, _ in internals.named_modules(self._model)}
        has_heads = any(key.startswith(self._base) for key in saved)
        return [
            key
            for key in keys
            if key.removeprefix(self._base).startswith("pooler.")
            or (has_heads and not key.startswith(self._base))
            # A tensor of a layer that the model has, or a further layer, means another config.
            if f"{key.rpartition('.')[0]}." not in modules
            and not any(map(str.isdecimal, key.split(".")))
        ]

    def _read(self, saved: _Tensors, own: Collection[str], rules: Sequence[Any]) -> _Tensors:
        rules = list(map(copy.copy, rules))  # They note which keys they have seen.
        converters = [rule for rule in rules if hasattr(rule, "operations")]
        renamings = [rule for rule in rules if not hasattr(rule, "operations")]
        read: _Tensors = {}
        sources: dict[tuple[Any, str], dict[str, _Source]] = defaultdict(dict)
        for key in sorted(saved, key=_in_numeric_order):
            tensor, name = saved[key], key.removeprefix(self._path)
            for rule in renamings:
                name = rule.rename_source_key(name)[0]
            for rule in () if isinstance(tensor, Fingerprinted) else converters:
                target, pattern = rule.rename_source_key(name)
                if pattern and (place := self._place(target, own)):
                    sources[rule, place][key] = pattern, tensor
                    break
            else:
                place = self._place(name, own) or self._place(key.removeprefix(self._path), own)
                read[place if place and place not in read else key] = tensor
        for (rule, place), parts in sources.items():
            read |= self._converted(rule, place, parts)
        return read

    def _place(self, name: str, own: Collection[str]) -> str | None:
        """Finds the model's name for a tensor, with or without the base model's prefix."""
        places = (self._path + n for n in (name, name.removeprefix(self._base), self._base + name))
        return next((place for place in places if place in own), None)

    def _converted(self, rule: Any, place: str, parts: Mapping[str, _Source]) -> _Tensors:
        """Converts on the meta device now, and converts the values when a result is read."""
        name = place.removeprefix(self._path)

        def convert(*, meta: bool) -> dict[str, Tensor]:
            converter = copy.deepcopy(rule)
            for key, (pattern, tensor) in parts.items():
                values = _on_meta(tensor.spec) if meta else tensor.load()
                converter.add_tensor(name, key, pattern, values)
            made = converter.convert(name, model=self._model, config=self._model.config)
            return {n: each[0] if isinstance(each, list) else each for n, each in made.items()}

        def load(result: str) -> Tensor:
            return convert(meta=False)[result]

        return {
            self._path + result: Computed(
                Spec.of(tensor.dtype, tensor.shape), functools.partial(load, result)
            )
            for result, tensor in convert(meta=True).items()
        }


def _pretrained_models(subject: object) -> Iterator[tuple[nn.Module, str]]:
    """Yields each outermost `PreTrainedModel`, with the start of its tensors' names."""
    kind = internals.loaded_class("transformers.modeling_utils", "PreTrainedModel")
    for model, path in models_in(subject) if kind else ():
        outer: list[str] = []
        for inner, module in internals.named_modules(model):
            start = f"{inner}." if inner else ""
            if isinstance(module, kind) and not start.startswith(tuple(outer)):
                outer.append(start)
                yield module, path + bare_name(start)


def _in_numeric_order(key: str) -> list[str]:
    """Returns a sort key under which expert 10 comes after expert 9."""
    return [part.zfill(20) if part.isdecimal() else part for part in key.split(".")]


def _on_meta(spec: Spec) -> Tensor:
    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")
