"""`attach`, `check`, `verify` and `manifest` read a pattern of `ignore=` in the same way."""

import copy
import itertools

import pytest
import torch
from torch import nn

import ddpwatch
from ddpwatch.layout.overrides import matches
from tests.ranks import run_ranks
from tests.training import DDP

CASES = {
    **dict.fromkeys(
        itertools.product(["bare", "ddp"], ["probe.weight", "probe.*", "module.probe.*"]), True
    ),
    ("bare", "_orig_mod.module.probe.weight"): True,
    ("ddp", "*.probe.*"): True,
    ("ddp's state dict", "*.probe.*"): True,
    ("ddp's state dict", "probe.*"): True,
    ("bare", "*.probe.*"): False,
    ("bare", "module.other.*"): False,
    ("ddp", "other.*"): False,
    # None of these may grow into a pattern for the whole model.
    **dict.fromkeys(itertools.product(["bare", "ddp's state dict"], ["mod*", "*ule.*"]), False),
    **dict.fromkeys(
        itertools.product(["bare"], ["module.*", "*.module.*", "*.module.weight"]), False
    ),
}
"""Whether the pattern names the probe, by the form of the model and the pattern."""


def _model():
    torch.manual_seed(0)
    return nn.ModuleDict({"body": nn.Linear(3, 3), "probe": nn.Linear(3, 3, bias=False)})


def _what_is_ignored(rank):
    found = {}
    for form, pattern in CASES:
        model = _model()
        saved, given = copy.deepcopy(model.state_dict()), model if form == "bare" else DDP(model)
        model.probe.weight.data += 1
        monitor = ddpwatch.attach(given, ignore=[pattern])
        attached = monitor.check()
        monitor.detach()
        given = given.state_dict() if form == "ddp's state dict" else given
        checked = ddpwatch.check(given, ignore=[pattern])
        found[form, pattern] = {
            "attach": [name for each in attached.uncompared for name in each.examples],
            "check": [name for each in checked.uncompared for name in each.examples],
            "manifest": list(ddpwatch.manifest(given, ignore=[pattern]).ignored),
            "verify": ddpwatch.verify(given, saved, ignore=[pattern]).status,
        }
    return found


@pytest.fixture(scope="module")
def ignored():
    return run_ranks(_what_is_ignored, 2)[0].value


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_every_call_ignores_the_same_tensors(ignored, case):
    names, status = (["probe.weight"], "in_sync") if CASES[case] else ([], "diverged")
    assert ignored[case] == {"attach": names, "check": names, "manifest": names, "verify": status}


def test_a_pattern_for_a_wrapped_parameter_covers_its_optimizer_state():
    model = _model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    made = ddpwatch.manifest(nn.ModuleDict({"module": model}), optimizer, ignore=["*.probe.weight"])
    assert made.ignored == ("optimizer.state.probe.weight.momentum_buffer", "probe.weight")


def test_a_wildcard_does_not_match_inside_a_wrappers_name():
    assert not matches(["block._checkpoint_wrapped_module.attn.weight"], "*_module.*")
    assert matches(["block._checkpoint_wrapped_module.conv_module.weight"], "*_module.*")


def test_a_name_with_brackets_matches_itself():
    assert matches(["param_groups[0].params[2]"], "param_groups[0].params[2]")
