"""A check lists the model in Python only if the extension says that it has changed."""

from unittest import mock

import torch
from torch import nn

from ddpwatch.compat.optimizers import OptimizerView
from ddpwatch.compat.world import current_world
from ddpwatch.layout import LayoutTracker
from ddpwatch.layout.overrides import LayoutOverrides
from ddpwatch.layout.tensors import TensorEnumerator
from tests.ranks import run_ranks


def rename(model):
    model["d"] = model.pop("b")


def swap(model):
    model.a.weight, model.b.weight = model.b.weight, model.a.weight


CHANGES = {
    "new storage": lambda model: setattr(model.a.weight, "data", torch.full([4, 4], 7.0)),
    "new parameter": lambda model: setattr(model.a, "bias", nn.Parameter(torch.ones(4))),
    "no parameter": lambda model: setattr(model.a, "bias", None),
    "shape": lambda model: setattr(model.a.weight, "data", model.a.weight.data.view(2, 8)),
    "dtype": lambda model: model.b.bfloat16(),
    "frozen": lambda model: model.a.weight.requires_grad_(False),
    "buffer": lambda model: model.a.register_buffer("scale", torch.ones(2)),
    "new buffer": lambda model: setattr(model.c, "running_mean", torch.full([4], 3.0)),
    "layer": lambda model: model.update({"d": nn.Linear(2, 2)}),
    "lazy layer": lambda model: model.update({"d": nn.LazyLinear(2)}),
    "shared layer": lambda model: model.update({"d": model.a}),
    "cycle": lambda model: model.a.add_module("parent", model),
    "tie": lambda model: setattr(model.b, "weight", model.a.weight),
    "rename": rename,
    "swap": swap,
}


def describe(tracker):
    live = tracker.live(OptimizerView({}))
    return live.layout.entries, live.layout.skipped_tensors, list(map(id, live.tensors))


def after_each_change(rank):
    found = {}
    for name, change in CHANGES.items():
        model = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.BatchNorm1d(4)})
        old, new = (LayoutTracker(model, current_world(), LayoutOverrides()) for _ in range(2))
        before = describe(old)
        with mock.patch.object(TensorEnumerator, "refs", side_effect=AssertionError):
            assert describe(old) == before
        change(model)
        found[name] = describe(old) == describe(old) == describe(new)
    return found


def test_each_change_gives_what_a_new_tracker_finds():
    assert run_ranks(after_each_change, 2)[0].value == dict.fromkeys(CHANGES, True)
