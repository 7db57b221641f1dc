"""Finds weights that a model declares to be one tensor, and that have become two."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.core.text import bare_name, listed
from ddpwatch.core.warnings import JobWarning, WarningCode

Tie = tuple[str, str]


def declared_ties(model: nn.Module, prefix: str = "") -> list[Tie]:
    """Returns the pairs of names that Transformers' or torchtitan's settings call tied."""
    ties: list[Tie] = []
    for path, module in internals.named_modules(model):
        if {"config", "enable_weight_tying"}.isdisjoint(vars(module)):
            continue
        start = prefix + f"{path}." * bool(path)
        # This calls the model's own methods, which may raise anything if it has no head.
        with contextlib.suppress(Exception):
            ties += [(bare_name(start + a), bare_name(start + b)) for a, b in _ties_of(module)]
    return list(dict.fromkeys(ties))


def _ties_of(model: Any) -> Iterable[Tie]:
    if vars(model).get("enable_weight_tying"):
        return [("lm_head.weight", "tok_embeddings.weight")]
    if (ties := vars(model).get("all_tied_weights_keys")) is not None:
        return ties.items() if model.config.tie_word_embeddings else ()
    # Transformers 4 lists no pairs. If a model has several towers, its own setting is a default.
    configs = model.config, model.config.get_text_config()
    if not (model._tied_weights_keys and all(config.tie_word_embeddings for config in configs)):
        return ()
    decoder = model.get_decoder() if model.config.is_encoder_decoder else model
    names = {id(module): f"{path}.weight" for path, module in internals.named_modules(model)}
    return [(names[id(model.get_output_embeddings())], names[id(decoder.get_input_embeddings())])]


def broken_ties(
    ties: Sequence[Tie], tensors: Iterable[tuple[Sequence[str], Hashable, Tensor]]
) -> Iterator[JobWarning]:
    """`tensors` has the names of each, a key that is equal for shared memory, and its data."""
    held = {name: (key, data) for names, key, data in (tensors if ties else ()) for name in names}
    broken = [
        f"{one} and {other}"
        for one, other in ties
        if one in held and other in held and held[one][0] != held[other][0]
        # A head that was cast or quantized has been untied on purpose.
        if len({(type(held[name][1]), held[name][1].dtype) for name in (one, other)}) == 1
    ]
    if broken:
        yield JobWarning(
            WarningCode.TIE_BROKEN,
            f"the model declares weights tied that are TWO TENSORS: {listed(broken, 2)}. They "
            "train apart, and a load that ties them again keeps only one. Call "
            "model.tie_weights() after to_empty() or a load with assign=True, and before you wrap "
            "the model. If they are meant to differ, set tie_word_embeddings=False",
        )
