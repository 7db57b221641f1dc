"""PEFT saves an adapter without the adapter's name, which the model's own names include."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

_BASE = "base_model.model."
_PROMPT = "prompt_embeddings"


@dataclass(frozen=True)
class SavedAdapter:
    """One of a model's adapters, as a file holds it."""

    name: str
    names: dict[str, str]
    """By the file's name for a tensor, the model's."""

    def leaves_out(self, name: str) -> bool:
        """Whether this tensor of the model is the base model's, or another adapter's."""
        return self.name not in name.split(".")


def saved_adapter(saved: Collection[str], own: Collection[str], folder: str) -> SavedAdapter | None:
    """PEFT saves each adapter but the default one into a `folder` of the adapter's name."""
    keys = {k.removeprefix(_BASE): k for k in saved if k.startswith(_BASE) or k == _PROMPT}
    # Transformers' own `add_adapter` puts no prefix on the model.
    inner = {name: name.partition(_BASE)[2] or name for name in own} if keys else {}
    same = {keys.pop(short): name for name, short in inner.items() if short in keys}
    adapters: dict[str, dict[str, str]] = defaultdict(dict)
    for name, short in inner.items():
        for adapter, key in _spellings(short.split(".")):
            if key in keys:
                adapters[adapter][keys[key]] = name
    only = next(iter(adapters)) if len(adapters) == 1 else ""
    chosen = next((name for name in (folder, "default", only) if name in adapters), None)
    return None if chosen is None else SavedAdapter(chosen, same | adapters[chosen])


def is_adapter(saved: Collection[str]) -> bool:
    return all(name.startswith(_BASE) or name == _PROMPT for name in saved)


def _spellings(parts: list[str]) -> Iterator[tuple[str, str]]:
    """Each component that may be an adapter's name, with the key that PEFT would then save."""
    if parts[0] == "prompt_encoder" and parts[2:] == ["embedding", "weight"]:
        yield parts[1], _PROMPT
    elif "modules_to_save" in parts[:-2]:
        at = parts.index("modules_to_save")
        yield parts[at + 1], ".".join(parts[:at] + parts[at + 2 :])
    elif parts[-3:-2] == ["lora_magnitude_vector"]:
        yield parts[-2], ".".join(parts[:-2])
    elif len(parts) > 2 and parts[-2] not in ("base_layer", "original_module"):
        yield parts[-2], ".".join(parts[:-2] + parts[-1:])
        yield parts[-1], ".".join(parts[:-1])
