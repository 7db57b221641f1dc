"""`manifest`, and `verify` against one, without a process group."""

import copy
import json
import random

import pytest
import torch
from torch import nn

import ddpwatch
from ddpwatch import Cause, Kind, LocalShard, Report, Status
from ddpwatch.core.boxes import Box
from tests.fingerprints.cuts import random_cut, random_tensor
from tests.verification.models import NAMES, TOKENS, Net, assert_holds, nudged, wrong_ranks
from tests.verification.test_one_process import text


def trained(steps=2, **options):
    model = Net(**options)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(TOKENS).square().mean().backward()
        optimizer.step()
    return model, optimizer


def cut(tensor, boxes):
    return [LocalShard(tensor[box.slices], box.offset, tensor.shape) for box in boxes]


def test_it_lists_what_a_state_dict_does():
    model = Net(tied=True)
    found = ddpwatch.manifest(model)
    assert list(found) == sorted(NAMES)
    for name, tensor in model.state_dict().items():
        assert found[name] == ddpwatch.fingerprint([tensor])[0]
        assert (found.shape(name), found.dtype(name)) == (tensor.shape, tensor.dtype)
    prefixed = {f"module.{name}": value for name, value in model.state_dict().items()}
    forms = (model.state_dict(), model.state_dict().items(), prefixed, [model])
    assert all(ddpwatch.manifest(form) == found for form in forms)
    assert ddpwatch.manifest(Net(seed=1, tied=True)) != found


def test_the_shape_and_the_dtype_count():
    zeros = torch.zeros(2, 3)
    forms = [zeros, zeros.view(3, 2), zeros.view(torch.int32)]
    a, *others = (ddpwatch.manifest({"w": form}) for form in forms)
    assert all(a != other and a["w"] == other["w"] for other in others)
    assert all(ddpwatch.verify({"w": form}, a).status == "diverged" for form in forms[1:])


def test_tensors_of_every_kind():
    tensors = {
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 2),
        "mask": torch.arange(5) < 2,
        "complex": torch.randn(3, dtype=torch.complex64).conj(),
        "transposed": torch.randn(3, 5).T,
        "sparse": torch.eye(3).to_sparse(),
        "nan": torch.tensor([1.0, torch.nan]),
    }
    found = ddpwatch.manifest(tensors | {"epoch": 3, "_extra_state": None})
    assert dict(found) == dict(zip(tensors, ddpwatch.fingerprint(tensors.values()), strict=True))
    assert_holds(ddpwatch.verify(tensors, ddpwatch.Manifest.from_dict(found.to_dict())))


@pytest.mark.parametrize("seed", range(40))
def test_any_cut_gives_the_whole_tensors_hash(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tensor = random_tensor(rng)
    pieces = cut(tensor, random_cut(rng, Box.all_of(tensor.shape)))
    rng.shuffle(pieces)
    assert ddpwatch.manifest({"w": pieces})["w"] == ddpwatch.fingerprint([tensor])[0]
    if tensor.dtype in (torch.float32, torch.float64) and tensor.isfinite().all():
        cast = ddpwatch.manifest({"w": pieces}, dtype=torch.bfloat16)
        assert cast["w"] == ddpwatch.fingerprint([tensor.bfloat16()])[0]


@pytest.mark.parametrize("seed", range(20))
def test_no_cut_with_a_piece_dropped_or_moved_passes(seed):
    rng, tensor = random.Random(seed), torch.randn(5, 6, 7)
    first, *rest = boxes = random_cut(rng, Box.all_of(tensor.shape).along(0, 0, 2))
    rest += random_cut(rng, Box.all_of(tensor.shape).along(0, 2, 3))
    with pytest.raises(ValueError, match="w: its pieces leave a gap") as caught:
        ddpwatch.manifest({"w": cut(tensor, rest)})
    index = json.loads(str(caught.value).partition("has element ")[2].partition(".")[0])
    assert boxes[0].intersection(Box(tuple(index), (1, 1, 1))).numel
    moved = LocalShard(tensor[first.slices], (first.offset[0] + 1, *first.offset[1:]), tensor.shape)
    with pytest.raises(ValueError, match="w: its pieces overlap"):
        ddpwatch.manifest({"w": [moved, *cut(tensor, rest)]})


def test_the_short_forms_of_a_local_shard():
    stack = torch.randn(3, 4, 5)
    experts = [LocalShard(expert, n, stack.shape) for n, expert in enumerate(stack)]
    nothing = LocalShard(torch.empty(0), 3, stack.shape)
    assert ddpwatch.manifest({"w": [*experts, nothing]}) == ddpwatch.manifest({"w": stack})


def test_a_cast_leaves_integers_and_optimizer_state_alone():
    model, optimizer = trained()
    model.register_buffer("count", torch.tensor(3))
    found = ddpwatch.manifest(model, optimizer, dtype=torch.bfloat16)
    state = "optimizer.state.head.weight.exp_avg"
    assert found[state] == ddpwatch.fingerprint([optimizer.state[model.head.weight]["exp_avg"]])[0]
    assert ddpwatch.manifest(model, dtype=torch.bfloat16) == ddpwatch.manifest(model.bfloat16())


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        (["model.pt"], {}, TypeError, "must be a torch.nn.Module, not str"),
        ([[torch.ones(2)]], {}, TypeError, "with their names"),
        ([{"w": torch.ones(2).numpy()}], {}, TypeError, "w is a ndarray"),
        ([{}], {}, ValueError, "no tensor"),
        ([Net(), torch.bfloat16], {}, TypeError, "optimizer must be an optimizer"),
        ([Net()], {"dtype": torch.int8}, TypeError, "floating-point dtype"),
        ([Net().to("meta")], {}, ValueError, "block.0.bias: it is on the meta device"),
        ([nn.LazyLinear(2)], {}, ValueError, "lazy module"),
        ([{"fc.weight": torch.empty(0)}], {}, ValueError, "fc.weight: it is an empty placeholder"),
        ([{"w": LocalShard(torch.ones(2), 3, [4])}], {}, ValueError, "of w does not fit"),
        ([{"w": LocalShard(torch.ones(2, 2), [0], [4, 2])}], {}, ValueError, "of w does not fit"),
        ([{"w": LocalShard(torch.ones(2), -2, [4])}], {}, ValueError, "offset must be integers"),
        ([{"w": LocalShard(torch.ones(2), 0, [4.0])}], {}, ValueError, "shape must be integers"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, error, words):
    with pytest.raises(error, match=words):
        ddpwatch.manifest(*arguments, **options)


def test_a_difference_has_its_drift_and_its_element():
    state = Net().state_dict()
    changed = nudged(state, "embed.weight", (9, 4))
    report = ddpwatch.verify(changed, ddpwatch.manifest(state))
    (finding,) = report.findings
    assert (finding.name, finding.index) == ("embed.weight", (9, 4))
    assert finding.drift == pytest.approx(1 / float(state["embed.weight"].norm()), rel=0.4)
    assert report.cause is Cause.SINGLE_ELEMENT
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report
    changed["embed.weight"][9, 4] = torch.nan
    report = ddpwatch.verify(changed, ddpwatch.manifest(state))
    assert (report.findings[0].values, report.non_finite) == (("NaN or Inf",), ("embed.weight",))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a, b: b, "a holds the values of b"),
        (lambda a, b: a.roll(8, 0), "in another order, in a"),
        (lambda a, b: a.T, "in another order, in a"),
        (lambda a, b: a.roll(1, 1), "in another order, in a"),
        (lambda a, b: -a, "does not hold"),
        (lambda a, b: 2 * a, "does not hold"),
        (lambda a, b: 0 * a.abs(), "does not hold"),
        (lambda a, b: a + b, "does not hold"),
    ],
)
def test_swapped_and_reordered_tensors_are_told_from_others(change, words):
    a, b = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0))
    saved = {"a": a, "b": b, "zeros": torch.zeros(16, 16)}
    report = ddpwatch.verify(saved | {"a": change(a, b).clone()}, ddpwatch.manifest(saved))
    assert words in text(report) and list(wrong_ranks(report)) == ["a"]


def test_a_tensor_that_either_side_lacks_fails_unless_ignored():
    whole = Net().state_dict()
    part = {name: tensor for name, tensor in whole.items() if name != "gate.bias"}
    for held, saved, side in ((part, whole, "model"), (whole, part, "manifest")):
        report = ddpwatch.verify(held, ddpwatch.manifest(saved))
        assert report.status is Status.DIVERGED and list(wrong_ranks(report)) == ["gate.bias"]
        assert f"missing from the {side}: gate.bias" in text(report)
        assert_holds(ddpwatch.verify(held, ddpwatch.manifest(saved), ignore="gate.b*"))
    without = ddpwatch.manifest(whole, ignore=["gate.bias"])
    assert without.ignored == ("gate.bias",) and without == ddpwatch.manifest(part)
    assert_holds(ddpwatch.verify(nudged(whole, "gate.bias", 0), without))


def test_one_name_of_a_tied_weight_is_enough_but_an_equal_weight_is_no_tie():
    model = Net(tied=True)
    untied = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert_holds(
        ddpwatch.verify(model.named_parameters(), ddpwatch.manifest(model), ignore="shift")
    )
    assert_holds(ddpwatch.verify(untied, ddpwatch.manifest(model)))
    assert_holds(ddpwatch.verify(model, ddpwatch.manifest(untied)))
    report = ddpwatch.verify(model.named_parameters(), ddpwatch.manifest(untied), ignore="shift")
    assert list(wrong_ranks(report)) == ["head.weight"]


def test_a_gap_in_the_pieces_fails():
    whole = torch.randn(4, 3)
    report = ddpwatch.verify(
        {"w": LocalShard(whole[:2], 0, (4, 3))}, ddpwatch.manifest({"w": whole})
    )
    assert report.status is Status.DIVERGED and "no rank has element [2, 0]" in text(report)


def test_other_precisions():
    wide, narrow = ddpwatch.manifest(Net()), ddpwatch.manifest(Net(), dtype=torch.bfloat16)
    assert_holds(ddpwatch.verify(Net().bfloat16(), narrow))
    report = ddpwatch.verify(Net(), narrow)
    assert report.status is Status.IN_SYNC and "only after rounding" in text(report)
    report = ddpwatch.verify(Net().bfloat16(), wide)
    assert report.status is Status.INCONCLUSIVE and "dtype=torch.bfloat16" in text(report)
    assert ddpwatch.verify(Net(seed=1).bfloat16(), wide).status is Status.DIVERGED
    assert ddpwatch.verify(Net().bfloat16().float(), wide).status is Status.DIVERGED


@pytest.fixture(params=["manifest", "file"])
def saved(request, tmp_path):
    model, optimizer = trained()
    if request.param == "manifest":
        return ddpwatch.manifest(model, optimizer)
    torch.save({"model": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "all.pt")
    return tmp_path / "all.pt"


def test_optimizer_state_is_compared_only_when_it_is_given(saved):
    model, optimizer = trained()
    report = ddpwatch.verify(model, saved, optimizer=optimizer)
    assert_holds(report)
    assert report.compared_tensors == len(NAMES) + 3 * len(optimizer.state)
    assert report.optimizer_compared and "not compared" not in text(report)
    optimizer.state.clear()
    assert_holds(report := ddpwatch.verify(model, saved))
    assert "The optimizer was not compared" in text(report)


def test_optimizer_state_that_was_not_restored(saved):
    model, optimizer = trained()
    optimizer.state[model.head.weight]["exp_avg_sq"].zero_()
    del optimizer.state[model.gate.bias]
    report = ddpwatch.verify(model, saved, optimizer=optimizer)
    assert (report.status, report.cause) == (Status.DIVERGED, Cause.OPTIMIZER_STATE)
    assert {finding.kind for finding in report.findings} == {Kind.OPTIMIZER_STATE}
    wrong = {name.removeprefix("optimizer.state.") for name in wrong_ranks(report)}
    lost = {f"gate.bias.{slot}" for slot in ("step", "exp_avg", "exp_avg_sq")}
    assert wrong == lost | {"head.weight.exp_avg_sq"}
    assert "not restored" in text(report)
    assert_holds(ddpwatch.verify(model, saved, optimizer=optimizer, ignore=["gate.bias", "*_sq"]))


def test_a_trainers_prefix_carries_over_to_optimizer_state(saved):
    model, optimizer = trained()
    assert_holds(ddpwatch.verify(nn.ModuleDict({"model": model}), saved, optimizer=optimizer))
    held = ddpwatch.manifest({"model": model}, optimizer)
    assert_holds(ddpwatch.verify(model, held, optimizer=optimizer))


def test_state_that_the_reference_lacks():
    model, optimizer = trained()
    report = ddpwatch.verify(model, ddpwatch.manifest(model), optimizer=optimizer)
    assert report.status is Status.DIVERGED and "missing from the manifest" in text(report)
    report = ddpwatch.verify(model, copy.deepcopy(model.state_dict()), optimizer=optimizer)
    assert report.status is Status.INCONCLUSIVE and "NO OPTIMIZER STATE" in text(report)


def test_the_state_of_a_parameter_outside_the_model_is_not_dropped():
    model, optimizer = trained()
    with pytest.raises(ValueError, match="its parameter is not in the model"):
        ddpwatch.manifest(model.block, optimizer)


def test_several_optimizers_and_a_state_dict():
    model, optimizer = trained()
    halves = [torch.optim.Adam(p) for p in ([*model.parameters()][:3], [*model.parameters()][3:])]
    for half in halves:
        half.state.update((p, optimizer.state[p]) for p in half.param_groups[0]["params"])
    assert ddpwatch.manifest(model.state_dict(), halves) == ddpwatch.manifest(model, optimizer)


def test_strict_makes_a_lacking_tensor_a_failure_and_the_share_leads():
    state = Net().state_dict()
    lacking = {name: tensor for name, tensor in state.items() if name != "head.weight"}
    share = 1 - state["head.weight"].nbytes / sum(tensor.nbytes for tensor in state.values())
    report = ddpwatch.verify(Net(), lacking)
    assert report.coverage == pytest.approx(share)
    assert str(report).startswith("ddpwatch: 75.2% compared (8 tensors")
    for saved, name in ((lacking, "head.weight"), (state | {"more": torch.ones(2)}, "more")):
        report = ddpwatch.verify(Net(), saved, strict=True)
        assert report.status is Status.DIVERGED and list(wrong_ranks(report)) == [name]
        assert_holds(ddpwatch.verify(Net(), saved, strict=True, ignore=[name]))
    assert "After a save, the file may be at fault" in text(ddpwatch.verify(Net(seed=1), state))


def test_weights_that_were_saved_in_another_form_do_not_pass():
    state = Net().state_dict()
    state["fused"] = torch.cat([state.pop("embed.weight"), state.pop("head.weight")])
    report = ddpwatch.verify(Net(), state)
    assert report.status is Status.INCONCLUSIVE and "may have been renamed" in text(report)


def test_pieces_against_a_checkpoint():
    whole = torch.randn(4, 6)
    pieces = {"w": cut(whole.clone(), [Box((0, 0), (4, 2)), Box((0, 2), (4, 4))])}
    assert_holds(ddpwatch.verify(pieces, {"w": whole}))
    assert ddpwatch.verify(pieces, nudged({"w": whole}, "w", (3, 4))).findings[0].index == (3, 4)
