"""The real TRL, PEFT and accelerate on two CPU ranks. The jobs are in trl_jobs.py."""

import pytest

from tests.stacks.harness import STEPS, assert_found, assert_quiet, outcomes

pytestmark = pytest.mark.stacks

REFERENCE = "ddpwatch: also watching the trainer's ref_model"


@pytest.fixture(scope="module")
def found():
    return outcomes("trl_jobs", 2)


@pytest.mark.parametrize(
    "name", ["lora", "dpo", "moving reference", "zero-2", "zero-3", "dpo under fsdp2"]
)
def test_a_healthy_fit_is_compared_in_full_once_for_each_update(found, name):
    outcome = found[f"healthy {name}"]
    periodic = [(r.step, r.status) for r in outcome.reports[1:-1]]
    assert periodic == [(step, "in_sync") for step in range(1, STEPS + 1)]
    said = {text.rpartition(" ")[2] for r in outcome.reports[1:-1] for text in r.warnings}
    assert said == ({"[frozen_weights_changed]"} if name == "moving reference" else set())
    # TRL gathers the output layers by hand, outside ZeRO-3's hooks.
    left_out = [name for each in outcome.reports[-2].uncompared for name in each.examples]
    heads = ["lm_head.weight", "ref_model.lm_head.weight"] * (name == "zero-3")
    assert [each for each in left_out if "inv_freq" not in each] == heads
    assert not outcome.first and (REFERENCE in outcome.log) == (name != "lora")


def test_a_flip_in_the_frozen_base_of_lora_is_located(found):
    assert_found(found["frozen base"], "single_element")


@pytest.mark.parametrize(
    ("name", "prefix"), [("other reference", "ref_model."), ("other_reward", "reward_funcs_1.")]
)
def test_a_model_that_one_rank_loaded_differently_is_reported(found, name, prefix):
    assert_found(found[name], "initial_state", step=0)
    assert all(finding.name.startswith(prefix) for finding in found[name].first.findings)


@pytest.mark.parametrize("name", ["flipped reference", "reference zero-2"])
def test_a_flip_in_the_reference_model_is_located(found, name):
    assert_found(found[name], "single_element")
    assert "ref_model.model.layers.0.mlp.up_proj.weight[0, 5]" in found[name].text


def test_the_reference_model_can_be_ignored(found):
    assert {report.status for report in found["ignored reference"].reports} == {"in_sync"}


def test_accelerate_with_fsdp2_is_quiet(found):
    assert_quiet(found["healthy fsdp2"])


@pytest.mark.parametrize("name", ["fsdp2", "zero-2"])
def test_another_learning_rate_is_found(found, name):
    assert_found(found[f"rate {name}"], "hyperparameters")


@pytest.mark.parametrize("name", ["resumed fsdp2", "resumed zero-2", "resumed zero-3"])
def test_a_sharded_trainer_resumes_from_its_last_good_checkpoint(found, name):
    assert found[name].value == f"{name}/checkpoint-3", found[name].text
    assert f"every rank holds {name}/checkpoint-2" in found[name].text
    assert "leave out" not in found[name].text and "no file holds" not in found[name].text
