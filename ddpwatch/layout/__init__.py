"""Which tensors a model has, and which ranks must hold the same values of each."""

from ddpwatch.layout.entries import Entry, Layout, Link, Omission
from ddpwatch.layout.overrides import Declared, checked_group, declarations, require_module
from ddpwatch.layout.planner import Wishes
from ddpwatch.layout.tracker import Survey, Surveyor, Watchable

__all__ = [
    "Declared",
    "Entry",
    "Layout",
    "Link",
    "Omission",
    "Survey",
    "Surveyor",
    "Watchable",
    "Wishes",
    "checked_group",
    "declarations",
    "require_module",
]
