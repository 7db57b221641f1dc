"""Finds the models that a trainer's loss depends on, beside the one that it trains."""

from collections.abc import Iterator, Mapping

from torch import nn

from ddpwatch.compat import internals

_ATTRIBUTES = ("ref_model", "reward_model", "reward_funcs", "teacher_model", "teacher_models")
"""As TRL names them."""


def companions_of(trainer: object, model: nn.Module) -> dict[str, nn.Module]:
    """By the attribute's name, with the place or the key if it holds several."""
    seen, found = {id(module) for _, module in internals.named_modules(model)}, {}
    for name, module in _modules(getattr(trainer, "__dict__", {})):
        if id(module) not in seen and name not in internals.registries(model)[2]:
            seen.add(id(module))
            found[name] = module
    return found


def _modules(attributes: Mapping[str, object]) -> Iterator[tuple[str, nn.Module]]:
    for name in _ATTRIBUTES:
        value = attributes.get(name)
        items = enumerate(value) if isinstance(value, list | tuple) else [("", value)]
        for key, each in value.items() if isinstance(value, Mapping) else items:
            if isinstance(each, nn.Module):  # A reward may also be a plain function.
                yield f"{name}_{key}".removesuffix("_").replace(".", "_"), each
