"""Which tensors of a file are the model, and what they are called."""

import argparse
import collections
import dataclasses
import enum
import pathlib

import pytest
import torch

from ddpwatch.checkpoints import open_checkpoint
from ddpwatch.checkpoints.pairing import trainer_prefix
from tests.checkpoints import samples
from tests.checkpoints.samples import assert_holds, optimizer_state, prefixed, weights

np = pytest.importorskip("numpy")


class Mode(enum.Enum):
    FAST = 1


class Config(dict):
    """Points back at its parent, as OmegaConf's nodes do."""

    def __init__(self, parent=None):
        self.parent = parent


@dataclasses.dataclass(slots=True)
class TrainState:
    model: dict
    step: int


def bookkeeping():
    config = Config()
    config["child"] = Config(parent=config)
    return {
        "epoch": 3,
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs"), mode=Mode.FAST),
        "config": config,
        "best": np.float64(0.5),
        "history": collections.defaultdict(list, loss=[0.3, 0.2]),
        "seen": {1, 2},
        "loss": torch.rand(()),
        "rng_state": torch.get_rng_state(),
        "optimizer": optimizer_state(),
    }


@pytest.mark.parametrize("write", [samples.save_zip, samples.save_legacy, samples.save_distributed])
@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict"])
def test_weights_nested_beside_anything_else(key, write, tmp_path):
    saved = bookkeeping() | {key: prefixed("_orig_mod.module.", weights())}
    assert_holds(write(saved, tmp_path / "saved"), weights())
    assert_holds(saved, weights())


def test_weights_inside_an_envelope_or_a_users_class(tmp_path):
    app = {"app": {"model": weights(), "optim": optimizer_state()}}
    assert_holds(samples.save_distributed(app, tmp_path / "app"), weights())
    assert_holds(samples.save_zip(TrainState(weights(), 3), tmp_path / "class"), weights())


def test_flat_weights_beside_nested_training_state(tmp_path):
    counters = {"train_state": {"step": torch.tensor(3)}, "dataloader": {"at": torch.tensor(9)}}
    saved = weights() | counters | {"optimizer": optimizer_state()}
    assert_holds(samples.save_distributed(saved, tmp_path / "saved"), weights())


def test_a_flat_state_dict_stays_whole_whatever_its_names():
    state = {name: torch.rand(2) for name in ("model.w", "optimizer.w", "rng_state", "state_dict")}
    assert_holds(state, state)


def test_names_that_collide_are_all_kept():
    one, two, three = torch.rand(3, 2)
    assert_holds({"module.w": one, "w": two}, {"module.w": one, "w": two})
    assert_holds({"a.b": one, "a": {"b": two}, 1: three}, {"a.b": one, "a.b#2": two, "1": three})


def test_a_bare_tensor_and_a_list_of_tensors(tmp_path):
    one, two = torch.rand(2, 2)
    assert_holds(samples.save_zip(one, tmp_path / "bare"), {"<tensor>": one})
    assert_holds(samples.save_zip([one, two], tmp_path / "list"), {"0": one, "1": two})


def test_training_state_is_left_out_and_said_to_be(diff):
    a, b = ({"model": weights(), "adam": optimizer_state(seed)} for seed in (0, 1))
    result = diff(a, b)
    assert result.code == 0
    assert "not compared: adam (18 tensors); see --all" in result.out
    assert "adam.state.0.exp_avg" in diff(a, b, "--all", "--json").differences


def test_files_with_only_optimizer_state_are_compared_as_such(diff):
    a, b = ({"optimizer": optimizer_state(seed)} for seed in (0, 1))
    assert (diff(a, a).code, diff(a, b).code) == (0, 1)
    assert diff(a["optimizer"], b["optimizer"]).code == 1


def test_a_second_model_is_compared_when_all_files_hold_it(diff):
    a, b = ({"model": weights(), "ema": weights(seed)} for seed in (1, 2))
    assert "ema.0.weight" in diff(a, b, "--json").differences
    result = diff(a, weights())
    assert result.code == 0
    assert "not compared in model_0.pt: ema (9 tensors)" in result.out


def test_generator_and_discriminator_are_both_compared(diff):
    a = {"G": weights(0), "D": weights(1), "opt_G": optimizer_state(0)}
    b = {"G": weights(0), "D": weights(2), "opt_G": optimizer_state(1)}
    assert {name[:2] for name in diff(a, b, "--json").differences} == {"D."}
    assert diff(a, b, "--key", "G").code == 0


def test_one_key_for_each_checkpoint(diff):
    saved = {"model": weights(0), "ema": prefixed("module.", weights(1))}
    assert diff(saved, weights(1), "--key", "ema", "--key", "").code == 0
    assert diff(saved, saved, "--key", "ema", "--key", "model").code == 1
    assert "no tensors under the key emma (it has model, ema)" in (
        diff(saved, saved, "--key", "emma").trouble
    )
    assert "once for each of the 2" in diff(saved, saved, *["--key", "ema"] * 3).trouble


def test_numpy_arrays_among_the_weights_are_named(diff):
    a, b = (weights() | {"mean": np.full(3, value)} for value in (0.0, 1.0))
    assert "not compared: mean (1 NumPy array)" in diff(a, b).out
    assert "holds no tensors, only NumPy arrays" in diff({"w": np.ones(2)}, b).trouble


def test_an_unreadable_tensor_beside_the_model_is_harmless():
    saved = {"model": weights(), "optimizer": {"slot": torch.empty(2, device="meta")}}
    assert_holds(saved, weights())
    assert [group.key for group in open_checkpoint(saved).selection.beside] == ["optimizer"]


@pytest.mark.parametrize(
    ("names", "wanted", "prefix"),
    [
        (["model.fc.w", "loss.w"], ["fc.w"], "model."),
        (["model.model.fc.w", "model.head.w"], ["model.fc.w", "head.w"], "model."),
        (["model.fc.w", "head.w"], ["model.fc.w", "head.w"], ""),
        (["teacher.fc.w"], ["fc.w"], ""),
        (["model.a", "model.b", "a"], ["a", "b"], ""),
    ],
)
def test_only_a_holders_prefix_is_dropped_and_never_into_a_collision(names, wanted, prefix):
    assert trainer_prefix(names, wanted) == prefix
