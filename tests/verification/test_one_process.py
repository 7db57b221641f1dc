"""`verify` without a process group."""

import argparse
import copy
import json
import weakref

import pytest
import torch
from torch import nn

import ddpwatch
from ddpwatch import Cause, CheckpointError, Kind, Report, Status
from ddpwatch.checkpoints.stored import Strided
from tests.verification.models import NAMES, Net, assert_holds, nudged, wrong_ranks


@pytest.fixture
def state():
    return Net().state_dict()


@pytest.fixture
def path(tmp_path, state):
    torch.save(state, tmp_path / "model.pt")
    return tmp_path / "model.pt"


def text(report):
    return " ".join(str(report).split())


def test_a_loaded_model_holds_the_file(path):
    model = Net(seed=1)
    model.load_state_dict(torch.load(path))
    report = ddpwatch.verify(model, path)
    assert_holds(report)
    assert report.checkpoint == str(path)
    assert report.compared_tensors == len(NAMES)
    assert report.compared_bytes == sum(t.nbytes for t in model.state_dict().values())
    assert [(u.reason, u.examples) for u in report.uncompared] == [
        ("non-persistent buffer", ("cache",))
    ]
    assert str(report).splitlines() == [
        f"ddpwatch: 100% compared (9 tensors, 1.2 KiB): the model holds {path}",
        "  note    The optimizer was not compared. Pass optimizer=, and a file with its state.",
    ]


def test_a_load_that_matched_no_key_is_found_with_exact_drifts(state):
    model = Net(seed=1)
    prefixed = {f"module.{name}": value for name, value in state.items()}
    model.load_state_dict(prefixed, strict=False)
    report = ddpwatch.verify(model, prefixed)
    assert (report.status, report.cause) == (Status.DIVERGED, Cause.INITIAL_STATE)
    assert wrong_ranks(report) == {name: [0] for name in NAMES}
    assert (report.diverged_tensors, report.diverged_ranks) == (len(NAMES), 1)
    for finding in report.findings:
        saved, held = state[finding.name], model.state_dict()[finding.name]
        assert finding.drift == pytest.approx(float((held - saved).norm() / saved.norm()), rel=1e-5)
    assert report.max_drift == report.findings[0].drift
    assert "strict=True" in text(report)
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report


def test_one_flipped_bit_is_located(path):
    model = Net()
    model.embed.weight.data.view(torch.int32)[9, 4] ^= 1
    report = ddpwatch.verify(model, path)
    assert [(f.name, f.index) for f in report.findings] == [("embed.weight", (9, 4))]
    assert report.cause is Cause.SINGLE_ELEMENT


def test_buffers_are_compared_running_statistics_included():
    model = nn.BatchNorm1d(3)
    saved = copy.deepcopy(model.state_dict())
    model(torch.randn(4, 3))
    report = ddpwatch.verify(model, saved)
    assert set(wrong_ranks(report)) == {"running_mean", "running_var", "num_batches_tracked"}
    assert {finding.kind for finding in report.findings} == {Kind.BUFFER}
    assert report.cause is Cause.BUFFER_DRIFT
    assert_holds(ddpwatch.verify(model, saved, ignore=["running_*", "num_batches_tracked"]))


@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16, torch.float16])
def test_a_cast_on_load_is_no_difference(saved, held):
    state, model = Net().to(saved).state_dict(), Net(seed=1).to(held)
    model.load_state_dict(state)
    assert_holds(ddpwatch.verify(model, state))
    report = ddpwatch.verify(model, nudged(state, "head.weight", (2, 3)))
    assert [(f.name, f.index) for f in report.findings] == [("head.weight", (2, 3))]


def test_lost_precision_is_named_on_either_side(state):
    report = ddpwatch.verify(Net().bfloat16().float(), state)
    assert "the model holds the checkpoint's values rounded to bfloat16" in text(report)
    report = ddpwatch.verify(Net(), Net().half().state_dict())
    assert report.status is Status.DIVERGED
    assert "the checkpoint holds the model's values rounded to float16" in text(report)


def test_nan_differs_from_a_number_but_not_from_another_nan(state):
    model = Net()
    model.head.weight.data[1, 2] = float("nan")
    (finding,) = ddpwatch.verify(model, state).findings
    assert (finding.drift, finding.index) == (None, (1, 2))
    assert finding.values == ("NaN or Inf in 1 differing element",)
    state["head.weight"][1, 2] = -float("nan")
    report = ddpwatch.verify(model, state)
    assert (report.status, report.non_finite) == (Status.IN_SYNC, ("head.weight",))


def test_a_shape_mismatch_is_a_finding_even_with_the_same_bytes(state):
    state["embed.weight"] = state["embed.weight"].reshape(7, 11)
    report = ddpwatch.verify(Net(), state)
    assert wrong_ranks(report) == {"embed.weight": [0]}
    assert "shape [11, 7] in the model, [7, 11] in the checkpoint" in text(report)


def test_memory_layout_does_not_matter():
    model = nn.Conv2d(3, 4, 2)
    saved = copy.deepcopy(model.state_dict())
    model.to(memory_format=torch.channels_last)
    assert_holds(ddpwatch.verify(model, saved))
    (finding,) = ddpwatch.verify(model, nudged(saved, "weight", (3, 1, 0, 1))).findings
    assert finding.index == (3, 1, 0, 1)


def test_sparse_scalar_empty_and_boolean_tensors():
    def build(value):
        model = nn.Module()
        model.register_buffer("sparse", (torch.eye(3) * value).to_sparse())
        model.register_buffer("scalar", torch.tensor(value))
        model.register_buffer("empty", torch.zeros(0, 2))
        model.register_buffer("mask", torch.arange(4) < value)
        return model

    assert_holds(ddpwatch.verify(build(1), build(1).state_dict()))
    report = ddpwatch.verify(build(1), build(2).state_dict())
    indices = {finding.name: finding.index for finding in report.findings}
    assert indices == {"sparse": None, "scalar": (), "mask": (1,)}


@pytest.mark.parametrize("omitted", ["head.weight", "embed.weight"])
def test_a_tied_weight_may_be_omitted(omitted):
    state = Net(tied=True).state_dict()
    del state[omitted]
    assert_holds(ddpwatch.verify(Net(tied=True), state))
    broken_tie = Net(tied=True)
    broken_tie.head.weight = nn.Parameter(broken_tie.head.weight.detach().clone())
    assert omitted in ddpwatch.verify(broken_tie, state).warnings[0]


def test_a_tied_model_cannot_hold_an_untied_checkpoint(state):
    model = Net(tied=True)
    model.load_state_dict(state)  # "All keys matched", and the head overwrites the embedding.
    assert wrong_ranks(ddpwatch.verify(model, state)) == {"embed.weight": [0]}


def test_a_shared_module_goes_by_each_of_its_names():
    model = nn.Sequential(*[nn.Linear(2, 2)] * 2)
    state = copy.deepcopy(model.state_dict())
    assert_holds(ddpwatch.verify(model, state))
    assert_holds(ddpwatch.verify(model, {k: v for k, v in state.items() if k.startswith("1.")}))


def test_a_submodule_called_module_keeps_its_name():
    model = nn.Linear(2, 2)
    model.module = nn.Linear(2, 2)
    state = copy.deepcopy(model.state_dict())
    assert_holds(ddpwatch.verify(model, state))
    report = ddpwatch.verify(model, nudged(state, "module.bias", 0))
    assert wrong_ranks(report) == {"module.bias": [0]}


def test_a_trainer_prefix_on_either_side(tmp_path, state):
    holder = nn.ModuleDict({"model": Net()})
    saved = {"state_dict": holder.state_dict(), "epoch": 3, "args": argparse.Namespace(lr=0.1)}
    torch.save(saved, tmp_path / "last.ckpt")
    assert_holds(ddpwatch.verify(Net(), tmp_path / "last.ckpt"))
    assert set(wrong_ranks(ddpwatch.verify(Net(seed=1), tmp_path / "last.ckpt"))) == NAMES
    assert_holds(ddpwatch.verify(holder, state))


def test_a_compiled_model_goes_by_its_bare_names(path):
    assert_holds(ddpwatch.verify(torch.compile(Net(), backend="eager"), path))
    report = ddpwatch.verify(torch.compile(Net(seed=1), backend="eager"), path)
    assert set(wrong_ranks(report)) == NAMES


def test_tensors_that_the_file_lacks_are_said_loudly(state):
    del state["head.weight"]
    report = ddpwatch.verify(Net(), state)
    assert report.status is Status.IN_SYNC
    assert "BUT note the checkpoint LACKS 1 tensor of the model" in text(report)
    lacking = next(u for u in report.uncompared if u.reason == "not in the checkpoint")
    assert (lacking.examples, lacking.nbytes) == (("head.weight",), 11 * 7 * 4)
    assert_holds(ddpwatch.verify(Net(), state, ignore=["head.*"]))


def test_tensors_that_the_model_lacks_are_said(state):
    report = ddpwatch.verify(Net(), {**state, "extra.weight": torch.ones(2)})
    assert report.warnings == (
        "the model has no place for 1 tensor of the checkpoint: extra.weight",
    )


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (nn.Sequential(nn.Conv1d(1, 1, 1)).requires_grad_(False), {}, 'under "block"'),
        (nn.ModuleDict({"backbone": Net(seed=1)}), {}, "Pass model.backbone"),
        (nn.ReLU(), {}, "has no parameter or buffer"),
        (Net(), {"ignore": ["*"]}, "ignore= leaves no tensor"),
    ],
)
def test_nothing_in_common_is_inconclusive(state, model, options, words):
    report = ddpwatch.verify(model, state, **options)
    assert (report.status, report.compared_tensors) == (Status.INCONCLUSIVE, 0)
    assert words in text(report)


def test_a_model_without_values_does_not_hold_the_file(path):
    with torch.device("meta"):
        report = ddpwatch.verify(Net(), path)
        assert_holds(ddpwatch.verify(load_by_assignment(path), path))
    assert set(wrong_ranks(report)) == NAMES
    assert "assign=True" in text(report)
    report = ddpwatch.verify(nn.LazyLinear(2), nn.Linear(2, 2).state_dict())
    assert set(wrong_ranks(report)) == {"weight", "bias"}


def load_by_assignment(path):
    model = Net()
    model.load_state_dict(torch.load(path), assign=True)
    return model


def test_a_tensor_that_cannot_be_read_is_inconclusive(path):
    model = Net()
    model.head.weight.untyped_storage().resize_(0)
    report = ddpwatch.verify(model, path)
    assert report.status is Status.INCONCLUSIVE
    assert "could not compare head.weight: its storage was freed" in text(report)


def test_a_state_dict_that_is_a_view_of_the_model_is_pointed_out():
    model = Net()
    assert "shares its memory with the model" in text(ddpwatch.verify(model, model.state_dict()))


def test_a_pattern_that_matches_nothing_is_pointed_out(path):
    report = ddpwatch.verify(Net(), path, ignore=["haed.*"])
    assert report.warnings == ('"haed.*" in ignore= matches no tensor',)


def test_one_tensor_of_the_file_is_in_memory_at_a_time(path, monkeypatch):
    loaded, alive, load = [], [], Strided.load

    def watched(self):
        alive.append(sum(storage() is not None for storage in loaded))
        tensor = load(self)
        loaded.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(Strided, "load", watched)
    assert ddpwatch.verify(Net(seed=1), path).diverged_tensors == len(NAMES)
    assert alive == [0] * len(NAMES)


def test_bad_input_names_its_cause(tmp_path, path):
    with pytest.raises(CheckpointError, match=r"absent\.pt"):
        ddpwatch.verify(Net(), tmp_path / "absent.pt")
    with pytest.raises(CheckpointError, match="holds no tensors"):
        ddpwatch.verify(Net(), {"epoch": 3})
    with pytest.raises(CheckpointError, match="expected a path or a state dict, not a Net"):
        ddpwatch.verify(Net(), Net())
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not str"):
        ddpwatch.verify(str(path), Net())
    with pytest.raises(TypeError, match="ignore must be glob patterns"):
        ddpwatch.verify(Net(), path, ignore=3)
    with pytest.raises(TypeError, match="group must be a process group"):
        ddpwatch.verify(Net(), path, group=[0])


class CopyingAsFromAGpu(torch.overrides.TorchFunctionMode):
    """torch's strided copy to the host resolves a lazy negation, and then applies it again."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.cpu and args[0].is_neg() and not args[0].is_contiguous():
            return -result
        return result


@pytest.mark.parametrize("lazy_side", ["model", "state dict"])
def test_a_lazily_negated_view_reaches_the_host_with_its_values(lazy_side):
    lazy = torch.complex(torch.zeros(100), torch.arange(1.0, 101)).conj().imag
    plain = lazy.resolve_neg()
    plain[7] += 1
    held, saved = (lazy, plain) if lazy_side == "model" else (plain, lazy)
    model = nn.Module()
    model.register_buffer("phase", held)
    with CopyingAsFromAGpu():
        (finding,) = ddpwatch.verify(model, {"phase": saved}).findings
    assert finding.index == (7,)


@pytest.mark.filterwarnings("ignore")
def test_the_packed_weights_of_quantized_layers_are_compared(tmp_path):
    def quantized(seed):
        model = Net()
        model.block = torch.ao.quantization.quantize_dynamic(Net(seed).block)
        return model

    torch.save(quantized(0).state_dict(), path := tmp_path / "int8.pt")
    for saved in (path, ddpwatch.manifest(quantized(0))):
        assert_holds(ddpwatch.verify(quantized(0), saved, strict=True))
        assert set(wrong_ranks(ddpwatch.verify(quantized(1), saved))) == {
            f"block.{layer}._packed_params._packed_params.{n}" for layer in (0, 2) for n in (0, 1)
        }
