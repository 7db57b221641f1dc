"""Training that goes wrong while the ranks agree, on real ranks. The jobs are in jobs.py."""

import re

import pytest

from tests.fsdp.jobs import Outcomes
from tests.progress.jobs import FSDP1_SET_UPS, JOBS, WRAPPERS, run
from tests.progress.models import NOT_TRAINING, Net, assert_no_page, assert_warned, codes_of

# Most of FSDP1's jobs are left to `make test-replayed`, to keep `make test` short.
_LATER = [key for key in JOBS if "FSDP1" in key or key[-1] in list(FSDP1_SET_UPS)[1:]]
FOUND = Outcomes("tests.progress.jobs", "JOBS", 2, _LATER, run)
DOWN = "blocks.*.down.weight, blocks.*.down.bias (such as blocks.0.down.weight; 27.9% of the model)"
NORMS = "blocks.*.norm.weight (such as blocks.0.norm.weight; 1.1% of the model)"
ADAPTERS = "blocks.*.lora_A.weight, blocks.*.lora_B.weight"
REASONS = {
    "no optimizer": (DOWN, "no watched optimizer holds them. Build"),
    "never_steps": (DOWN, "their optimizer has never stepped"),
    "reentrant": (ADAPTERS, "get no gradient", "use_reentrant=False"),
    "loaded_after_attach": (ADAPTERS, "get no gradient"),
    "never called": ("branches.0.weight", "28.4% of the model", "get no gradient"),
    "bf16": (NORMS, "at a learning rate of 0.0003", "rounds away"),
    "warmed up": (NORMS, "at a learning rate of 0.0003", "rounds away"),
    "partly_sharded": (DOWN,),
    "bf16 under SGD": (NORMS, "rounds away"),
    "few readings": (NORMS, "rounds away"),
    "replaced": ("branches.*.weight", "28.4% of", "holds 6 tensors that the model no longer has"),
    "resized": ("head.weight, head.bias (1.1%", "it holds 2 tensors that the model no longer has"),
}
QUIET = ("healthy", "ignored", "not reentrant", "rate 0", "sometimes", "mixed precision")
QUIET += ("unwatched_optimizer", "warming up", "merged_in_float32", "toggled", "own batch")
IN_DOUBT = ("idle experts", "idle branches", "pooler", "one unused")
IN_DOUBT += ("own_masters", "other optimizer", "cleared_on_purpose")
UNUSED_UNDER_DDP = ("never called", "DDP")


def case_of(key):
    return key if isinstance(key, str) else key[0]


def each_of(cases, *more):
    keys = [key for key in JOBS if case_of(key) in cases and key != UNUSED_UNDER_DDP]
    return pytest.mark.parametrize("key", FOUND.cases([*keys, *more]))


@each_of(REASONS)
def test_parameters_that_do_not_train_are_named_with_the_reason(key):
    assert_warned(outcome := FOUND[key][0], NOT_TRAINING, *REASONS[case_of(key)])
    assert len(outcome.log) == 3, outcome.text
    assert FOUND[key][1].reports[-1].warning_codes == (NOT_TRAINING,)


@each_of(QUIET)
def test_nothing_is_said_of_healthy_training(key):
    assert_no_page(FOUND[key][0])


@each_of(IN_DOUBT, UNUSED_UNDER_DDP)
def test_what_may_be_meant_gets_one_line_without_the_code(key):
    assert_no_page(outcome := FOUND[key][0], notes=1)
    assert sum(bool(report.warnings) for report in outcome.final_reports) == 1


def test_the_whole_message_comes_after_three_intervals_at_the_defaults():
    outcome = FOUND["at_the_defaults"][0]
    assert outcome.value == [300]
    assert outcome.log[1] == (
        f"ddpwatch: NOT TRAINING: {NORMS}. These parameters get gradients, but at a learning rate "
        "of 0.0003 each update is below the spacing of their dtype's values, and rounds away. Keep "
        "the weights in float32, and cast them for the passes with autocast or FSDP's mixed "
        "precision. If they are float32 already, raise the rate [parameters_not_training]"
    )
    assert outcome.log[2].startswith("ddpwatch: warnings in force: parameters_not_training; ")


def test_the_warning_ends_once_they_train():
    outcome = FOUND["added_later"][0]
    assert codes_of(outcome) == {NOT_TRAINING} and outcome.value == ()


def test_an_optimizer_with_a_removed_layer_gets_no_advice_about_averaging():
    outcome = FOUND["removed"][0]
    assert "If they have left the model, build the optimizer last" in outcome.text
    assert "averages" not in outcome.text and not codes_of(outcome)


@pytest.mark.parametrize("key", FOUND.cases([("eroded", name) for name in WRAPPERS]))
def test_frozen_weights_that_change_are_named_with_their_drift(key):
    outcome = FOUND[key][0]
    assert_warned(outcome, "frozen_weights_changed", "by step 5: blocks.*.up.weight", "26.7% of")
    drift, step = re.search(r"of (\S+) by step (\d+)", outcome.reports[-1].warnings[0]).groups()
    assert float(drift) == pytest.approx(1 - 0.99 ** (int(step) - 1), rel=0.05) and step == "20"
    assert outcome.log[-1].startswith("ddpwatch: in sync at step ")


def test_that_warning_ends_once_they_are_restored():
    steps = [report.step for report in FOUND["restored"][0].final_reports if report.warning_codes]
    assert steps == [5, 10]


def test_neither_a_divergence_nor_its_repair_counts_as_such_a_change():
    outcome = FOUND["flipped_and_repaired"][0]
    assert outcome.first and outcome.reports[-1].healthy and not codes_of(outcome)


def test_a_non_persistent_buffer_is_to_be_recomputed_and_not_loaded():
    (suspect,) = FOUND["unequal_cache"][0].first.suspects
    assert suspect.fix.startswith("Recompute inv_freq on every rank") and "load" not in suspect.fix


@each_of(["same batch"])
def test_fsdp1_shows_that_ranks_read_the_same_batches(key):
    assert_warned(FOUND[key][0], "same_batch")


@each_of(["NaN"])
def test_fsdp1_shows_where_nan_entered(key):
    outcome = FOUND[key][0]
    assert re.search(r"first seen on rank 1 \S+ in the local gradient of step 7", outcome.text)
    assert [each["rank"] for each in outcome.reports[-1].suspect_devices] == [1]


@pytest.mark.parametrize("key", FOUND.cases([("NaN", "no shards")]))
def test_the_message_counts_all_tensors_with_nan(key):
    assert f"and {len(list(Net().parameters())) - 3} more at step 10" in FOUND[key][0].text
