"""Manifests under DeepSpeed and Megatron, and DeepSpeed's folders. See manifest_jobs.py."""

import pytest

from tests.stacks.harness import outcomes
from tests.stacks.manifest_jobs import ON_DEEPSPEED, ON_MEGATRON
from tests.verification.models import assert_holds

pytestmark = pytest.mark.stacks

SET_UPS = [name for name in ON_DEEPSPEED if "-" in name]


@pytest.fixture(scope="module")
def deepspeed():
    return {name: each.value for name, each in outcomes("manifest_jobs", 2, "ON_DEEPSPEED").items()}


@pytest.fixture(scope="module")
def megatron():
    return {name: each.value for name, each in outcomes("manifest_jobs", 4, "ON_MEGATRON").items()}


@pytest.mark.parametrize("name", SET_UPS)
def test_the_manifest_is_that_of_what_deepspeed_gathers(deepspeed, name):
    assert deepspeed[name]["bare"] and (name.startswith("0") or deepspeed[name]["same"])


@pytest.mark.parametrize("name", SET_UPS)
def test_a_folder_holds_the_model_and_its_optimizer(deepspeed, name):
    assert_holds(deepspeed[name]["file"])
    assert deepspeed[name]["file"].coverage == 1
    assert deepspeed[name]["last good"] == f"{name}/global_step2"
    assert (deepspeed[name]["older"].status, deepspeed[name]["diff"]) == ("diverged", [1, 0])


@pytest.mark.parametrize("name", SET_UPS)
def test_a_resume_verifies_only_with_the_optimizers_state(deepspeed, name):
    assert_holds(deepspeed[name]["resumed"])
    assert deepspeed[name]["lr"] == 0.01
    assert deepspeed[name]["weights only"].cause == "optimizer_state"


def test_state_on_nvme_is_not_taken_for_empty_tensors(deepspeed):
    with_optimizer, weights = deepspeed["swapped_out"]
    assert with_optimizer.status == "inconclusive" and "NVMe" in with_optimizer.warnings[0]
    assert_holds(weights)


def test_placeholders_and_incomplete_folders_are_trouble(deepspeed):
    words = ["empty placeholder"] * 3 + ["it has 1 optim_states.pt", "without the optim_states.pt"]
    for (code, line), expected in zip(deepspeed["placeholders"], words, strict=True):
        assert code == 2 and expected in line


def test_experts_and_pipeline_layers_have_their_numbers_in_the_whole_model(deepspeed):
    names, report = deepspeed["experts"]
    assert "optimizer.state.mlp.deepspeed_moe.experts.deepspeed_experts.1.0.bias.exp_avg" in names
    assert_holds(report)
    names, report = deepspeed["pipeline"]
    assert names == [f"{layer}.{name}" for layer in range(4) for name in ("bias", "weight")]
    assert_holds(report)


@pytest.mark.parametrize("name", ON_MEGATRON)
def test_the_manifest_is_that_of_megatrons_sharded_state_dict(megatron, name):
    found = megatron[name]
    assert found["weights"] == found["expected"] and not found["same"]
    assert {"exp_avg", "exp_avg_sq"} <= found["state"] and found["masters"] < 0.01
    assert_holds(found["verified"])
    assert_holds(found["resumed"])
    assert found["last good"]
    assert found["own file"].status == "in_sync"
