"""Compares an optimizer's hyperparameters with those that a manifest has recorded."""

import math
from collections.abc import Sequence

from ddpwatch.core.report import Kind
from ddpwatch.core.text import printable
from ddpwatch.layout.model_tensors import matches
from ddpwatch.verification.pairing import Paired
from ddpwatch.verification.records import Mismatch, MismatchKind
from ddpwatch.verification.reference import Reference

_TOLERANCE = 1e-6
"""A learning rate may have passed through a float32 tensor."""


def changed_hyperparameters(
    pairs: Sequence[Paired], reference: Reference, ignore: Sequence[str]
) -> list[Mismatch]:
    """They are matched by parameter, since the groups change with the layout."""
    changed: dict[str, Mismatch] = {}
    for paired in (each for each in pairs if each.tensor.hyperparameters and not each.set_aside):
        saved = reference.hyperparameters(next(iter(paired.keys.values())))
        for key, now in paired.tensor.hyperparameters.items():
            same = math.isclose(saved.get(key, now), now, rel_tol=_TOLERANCE)
            if not same and not any(matches([key], pattern) for pattern in ignore):
                name, owner = f"optimizer.{key}", printable(paired.tensor.names[0])
                words = f"{key} was {saved[key]:.7g} and is now {now:.7g} in the group of {owner}"
                changed.setdefault(
                    name, Mismatch(name, Kind.HYPERPARAMETER, MismatchKind.VALUES, words)
                )
    return list(changed.values())
