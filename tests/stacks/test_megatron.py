"""The real megatron-core on four CPU ranks. The jobs are in megatron_jobs.py."""

import re

import pytest

from tests.compute.harm import assert_unharmed
from tests.progress.models import NOT_TRAINING, assert_no_page, assert_warned
from tests.renaming import assert_stood_down
from tests.stacks.harness import (
    FAULTY_STEP,
    STEPS,
    assert_dated,
    assert_found,
    assert_quiet,
    outcomes,
)

pytestmark = pytest.mark.stacks

OPTIMIZERS = ["fp32", "bf16", "distributed", "distributed bf16", "overlap"]
MUON = [f"muon {layout}{how}" for layout in ("padded", "compact") for how in ("", ", overlap")]
MUON.append("muon experts")
LAYOUTS = ["sinks", "experts", "expert bias", "pipeline", "pipeline, distributed"]
LAYOUTS += [
    "split norms",
    "expert buffers",
    "interleaved",
    "by hand",
    "by hand, overlap",
    "by both",
]


@pytest.fixture(scope="module")
def found():
    return outcomes("megatron_jobs", 4)


@pytest.mark.parametrize("name", [*OPTIMIZERS, *MUON, *LAYOUTS])
def test_a_healthy_job_is_compared_in_full_once_for_each_update(found, name):
    assert_quiet(found[f"healthy {name}"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_norms_whose_gradients_no_tensor_parallel_rank_sums_are_named(found, name):
    assert_found(outcome := found[f"norm {name}"], "gradients_not_reduced", step=1)
    assert all("_layernorm." in finding.name for finding in outcome.first.findings)


@pytest.mark.parametrize(
    "name",
    [
        *(f"rate {each}" for each in (*OPTIMIZERS, *MUON)),
        "rate on four",
        "rate by hand",
        "under_a_callback",
    ],
)
def test_another_learning_rate_is_one_incident_however_far_it_spreads(found, name):
    assert_found(found[name], "hyperparameters")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_learning_rate_that_differed_between_two_checks_is_dated(found, name):
    assert_dated(found[f"passing rate {name}"], "hyperparameters")
    assert len(found[f"healthy to the end {name}"].log) == 2


def test_so_are_gradients_that_one_rank_changed(found):
    assert_dated(found["passing gradients"], "gradients_modified")


def test_cleared_state_of_a_partition_is_found_in_its_step(found):
    assert_found(found["state distributed"], "optimizer_state")


def test_the_step_count_of_an_empty_group_raises_no_alarm(found):
    assert_quiet(outcome := found["fused_step_counts"])
    assert {empty[1] for empty in outcome.value} == {False, True}


@pytest.mark.parametrize(
    ("name", "ending", "others"),
    [
        ("master", "fc1.weight.master", (3,)),
        ("context", "fc1.weight", (0, 2, 3)),
        ("expert", "fc1.weight", (3,)),
    ],
)
def test_a_flipped_bit_is_located_among_the_right_replicas(found, name, ending, others):
    assert_found(found[name], "single_element")
    (finding,) = found[name].first.findings
    assert finding.name.endswith(ending) and set(map(tuple, finding.cohorts)) == {(1,), others}


@pytest.mark.parametrize("name", ["embeddings", "embeddings, distributed"])
def test_embeddings_are_compared_across_stages(found, name):
    assert_found(found[name], "gradients_not_reduced", step=1)
    assert "stages that share embedding.word_embeddings.weight" in found[name].text


@pytest.mark.parametrize("name", ["bf16", "distributed bf16"])
def test_a_duplicated_layer_that_is_marked_as_split_can_be_declared(found, name):
    assert_quiet(found[f"healthy duplicated {name}"])
    report = found[f"duplicated {name}"].first
    assert report.step == FAULTY_STEP
    assert all("position_embeddings.weight" in finding.name for finding in report.findings)
    assert set(map(tuple, report.findings[0].cohorts)) == {(0, 2), (1, 3)}


def test_a_missing_reduction_is_named_although_the_loss_is_reduced(found):
    assert_found(found["unreduced"], "gradients_not_reduced", step=1)
    assert "finalize_model_grads(model_chunks)" in found["unreduced"].text


@pytest.mark.parametrize("name", ["bf16", "distributed bf16", "overlap"])
def test_after_raising_and_resync_the_replicas_stay_in_sync(found, name):
    raised, repaired, last = found[f"resync {name}"].value
    assert (raised.step, repaired.status, last.status) == (1, "in_sync", "in_sync")
    assert last.step == 4 + (name == "overlap")  # There the second step raises, after its update.


@pytest.mark.parametrize(
    "name", ["overlap", "padded", "compact", "padded, in flight", "compact, in flight"]
)
def test_blocking_checks_finish_a_pending_gather_and_change_no_result(found, name):
    assert found[f"blocking {name}"].value == (True, {"in_sync"})


def test_a_check_before_the_first_step_gathers_nothing(found):
    assert found["check_before_training"].value == ("diverged", True)


def test_a_check_within_the_data_parallel_group_finishes_the_gather(found):
    assert found["check_within_a_group"].value == "in_sync"


def test_flags_that_a_cuda_graph_leaves_set_are_not_trusted(found):
    assert found["replayed"].value == "in_sync" and not found["replayed"].first


def test_a_frozen_stage_defers_its_checks_with_the_others(found):
    assert_quiet(found["frozen_stage"])


def test_all_ranks_refuse_to_resync_if_one_must(found):
    assert "does not support optimizer_cpu_offload" in found["refusal_on_one_stage"].value


@pytest.mark.parametrize("name", ["bf16", "distributed bf16", "overlap"])
def test_an_untested_version_is_compared_in_full(found, name):
    assert_quiet(found[f"healthy newer {name}"])
    assert_found(found[f"rate newer {name}"], "hyperparameters")


def test_so_are_its_experts_and_its_tensor_parallel_replicas(found):
    assert_quiet(found["healthy newer experts"])
    assert_found(found["norm newer"], "gradients_not_reduced", step=1)


@pytest.mark.parametrize(
    "name",
    [
        "ddp_config",
        "_get_model_param_range_map",
        "chained_optimizers",
        "dp_cp_params_list",
        "tensor_model_parallel",
        "allreduce",
        "use_forward_hook",
        "param_gather_handle",
    ],
)
def test_a_missing_attribute_is_named_and_the_weights_leave_the_coverage(found, name):
    assert_stood_down(found[f"without {name}"], "megatron-core 0.99.0rc1", name)


def test_weights_that_no_optimizer_gathers_are_compared_without_their_masters(found):
    assert_stood_down(found["without float16_groups"], "'float16_groups'", coverage=1.0)


@pytest.mark.parametrize("order", ["wrapped first", "attached first"])
def test_a_graphed_optimizer_is_checked(found, order):
    assert_quiet(found[f"healthy graphed, {order}"])
    overlapped = found[f"healthy graphed overlap, {order}"].reports
    assert len(overlapped) >= STEPS and all(report.healthy for report in overlapped)
    assert_found(found[f"rate graphed, {order}"], "hyperparameters")


def test_transformer_engines_duplicated_layers_are_compared_and_listed_as_whole(found):
    assert_quiet(healthy := found["healthy falsely marked"])
    assert healthy.value.shape("embedding.position_embeddings.weight") == (8, 32)
    report = found["falsely marked"].first
    assert (report.step, report.cause) == (FAULTY_STEP, "gradients_not_reduced")
    assert set(map(tuple, report.findings[0].cohorts)) == {(0,), (1,)}


def test_the_launcher_attaches_to_all_chunks(found):
    for reports in found["launched"].value:
        assert [report.status for report in reports[:4]] == ["in_sync"] * 3 + ["diverged"]
        assert (reports[3].cause, reports[2].coverage) == ("hyperparameters", 1.0)


@pytest.mark.parametrize("name", ["overlap", "fused"])
def test_a_ranks_own_gradients_are_seen(found, name):
    assert_warned(found[f"same batch {name}"], "same_batch", "(and those of 1 more group)")
    text = found[f"nan source {name}"].text
    assert re.search(r"seen on ranks 2, 3 \S+ in the local gradient of step 3", text), text
    assert_quiet(found["healthy fused"])


@pytest.mark.parametrize("name", ["fp32", "distributed bf16"])
def test_parameters_that_do_not_train(found, name):
    assert_warned(found[f"no gradient {name}"], NOT_TRAINING, "mlp.linear_fc1.", "only zeros")
    assert_no_page(found[f"slow norms {name}"])


@pytest.mark.parametrize("name", ["bf16", "distributed bf16"])
def test_weights_that_the_first_step_will_discard(found, name):
    assert_warned(outcome := found[f"stale {name}"], "stale_master_weights", "linear_fc1.weight")
    assert outcome.value.warning_codes == ("stale_master_weights",)
    assert_no_page(found[f"reloaded {name}"])
    assert not found[f"reloaded {name}"].value.warnings


@pytest.mark.parametrize("name", ["fp32", "overlap"])
def test_repeating_its_operators_and_its_update_changes_nothing(found, name):
    assert_unharmed(found[f"repeated {name}"], "aten::mm")
