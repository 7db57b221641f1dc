"""The step history on real ranks. The jobs are in jobs.py."""

import pytest

from tests.fsdp.jobs import Outcomes, outcomes
from tests.history.jobs import AT_THE_END, DATED, JOBS, ONSET

_WIRING = {
    "dated": ["rate", "rate in a tensor", "rate of one group", "bypass", "clip", "load", "clear"],
    "end": ["rate under fully_shard", "clip, and an export"],
    "healthy": ["send", "detached"],
}
_WIRING["dated"] += ["skip", "skips that even out", "by hand"]
_REPLAYED = [(kind, name) for kind, name in JOBS if name not in _WIRING.get(kind, [name])]
FOUND = Outcomes("tests.history.jobs", "JOBS", 3, _REPLAYED)


@pytest.fixture
def found():
    return FOUND


def each_of(kind):
    return pytest.mark.parametrize("key", FOUND.cases([key for key in JOBS if key[0] == kind]))


@pytest.mark.parametrize("replayed", [False, pytest.param(True, marks=pytest.mark.replayed)])
def test_only_the_planted_errors_are_counted(replayed):
    failed = [name for (_, name), ranks in FOUND.launch(replayed).items() if ranks[0].errors]
    assert failed == ([] if replayed else ["broken", "broken comparison", "broken ending"])


@each_of("dated")
def test_a_fault_between_two_checks_gets_its_step_and_its_cause(found, key):
    ranks, name = found[key], key[1]
    for outcome in ranks:
        assert outcome.first, ranks[0].text
        assert (outcome.first.cause, outcome.first.first_bad_step) == (DATED[name][0], ONSET)
    assert ranks[0].text.count("DIVERGED") == 1
    assert f"(first seen at step {ONSET}; in sync at step " in ranks[0].text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("rate", "lr differed in steps 14 to 16, at first: 0.01 on ranks 0, 2; 0.002 on rank 1."),
        ("rate in a tensor", "at first: 0.01 on ranks 0, 2; 0.002 on rank 1."),
        ("rate of one group", "param_groups[23].lr differed"),
        ("bypass", "not averaged in step 14: DDP's reducer did not run."),
        ("clip", "although the reducer ran: rank 1 against ranks 0, 2."),
        ("load", "and step 14, something changed 0.weight, 0.bias, 2.weight and 1 more on rank 0."),
        ("clear", "state was cleared or loaded on rank 1 before step 14."),
        ("skip", "Step 14 was made on ranks 0, 2, but skipped on rank 1."),
        ("skips that even out", "Step 14 was made on ranks 1, 2, but skipped on rank 0."),
        ("skip", "restart from a checkpoint of step 10 or earlier. Steps count from attach"),
        ("by hand", "onset after step 10 and by step 14"),
    ],
)
def test_the_message(found, name, words):
    assert words in found["dated", name][0].text


def test_the_step_is_exported_and_given_by_the_trainers_count(found):
    outcome = found["other", "resumed"][0]
    assert (outcome.first.first_bad_step, outcome.first.first_bad_global_step) == (14, 1014)
    assert "first seen at step 1014" in outcome.text and "steps 1014 to 1016" in outcome.text
    assert outcome.metrics["ddpwatch/first_bad_step"] == 1014
    assert found["healthy", "send"][0].metrics["ddpwatch/first_bad_step"] == -1


@pytest.mark.parametrize("name", ["unsampled", "off"])
def test_no_step_is_guessed(found, name):
    outcome = found["other", name][0]
    assert (outcome.first.cause, outcome.first.first_bad_step) == ("unknown", None)
    assert "onset after step 10 and by step 20" in outcome.text


@pytest.mark.parametrize("name", ["unrecorded", "unrecorded at the end"])
def test_a_new_optimizers_unrecorded_step_is_not_taken_for_a_skipped_one(found, name):
    report = found["other", name][0].divergence
    assert (report.cause, report.first_bad_step) == ("unknown", None)


@pytest.mark.parametrize("name", ["two faults", "reload and clear"])
def test_nor_is_one_given_if_an_earlier_fault_may_have_gone_unseen(found, name):
    assert found["other", name][0].first.first_bad_step is None


def test_gradients_that_differed_at_a_rate_of_0_are_not_taken_to_differ_by_design(found):
    first = found["other", "warm-up"][0].first
    assert (first.cause, first.first_bad_step) == ("gradients_not_reduced", 2)


def test_fewer_micro_batches_are_not_taken_for_a_missing_reduction(found):
    first = found["other", "short accumulation"][0].first
    assert (first.cause, first.first_bad_step) == ("unknown", ONSET)
    assert "gradients_modified" in [suspect.cause for suspect in first.suspects]


def test_under_join_the_first_bad_step_is_the_one_after_the_missed_ones(found):
    outcome = found["other", "Join with Adam"][0]
    assert (outcome.divergence.cause, outcome.divergence.first_bad_step) == ("skipped_step", 9)
    assert "Before step 9, rank 2 had made fewer steps under Join." in outcome.text


@each_of("end")
def test_a_fault_after_the_last_check_is_logged_at_the_end(found, key):
    outcome, name = found[key][0], key[1]
    report = outcome.divergence
    assert outcome.first is None and report.from_history and report.last_good_step == 10
    assert (report.cause, report.first_bad_step) == (AT_THE_END[name][0], ONSET)
    assert "bypass" in name or [outlier.rank for outlier in report.outliers] == [1]
    assert f"DIVERGED at step {report.step} (first seen at step {ONSET};" in outcome.text
    assert "the job's last, ended" in outcome.log[-1]


def test_rank_0_calls_back_for_it(found):
    assert [len(outcome.value) for outcome in found["other", "called back"]] == [1, 0, 0]


@each_of("healthy")
def test_a_healthy_job_gets_no_alarm_and_no_warning(found, key):
    outcome = found[key][0]
    assert not any(each.divergence for each in found[key])
    assert len(outcome.log) == 2 and outcome.log[1].startswith("ddpwatch: in sync"), outcome.text


def test_detaching_removes_the_hooks(found):
    assert found["healthy", "detached"][0].value == 0


@pytest.mark.parametrize("name", ["", " under fully_shard", " in a short job"])
def test_ranks_that_read_the_same_batches_are_told_once(found, name):
    outcome = found["other", f"same batch{name}"][0]
    assert outcome.text.count("[same_batch]") == 1 and "ranks 0-2 computed the same" in outcome.text
    assert outcome.reports[-1].status == "in_sync"
    assert outcome.metrics["ddpwatch/warning/same_batch"] == ("short" not in name)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        *((each, ONSET) for each in ("", " in a micro-batch", " after an overflow")),
        (" under fully_shard", ONSET),
        (" at a check", 20),
        (" at the end", 22),
        (" when resumed", 1000 + ONSET),
    ],
)
def test_the_rank_and_the_step_of_a_nan_are_named(found, name, step):
    outcome = found["other", f"NaN{name}"][0]
    (line,) = (each for each in outcome.log if each.endswith("[non_finite_source]"))
    assert "first seen on rank 1 (" in line and f"of step {step}." in line
    assert not outcome.divergence
    if "end" not in name:
        last = outcome.reports[-1]
        assert (last.warning_codes, last.non_finite_ranks) == (("non_finite_source",), (1,))


def test_a_fault_in_the_history_is_contained_and_ends_at_the_next_check(found):
    outcome = found["other", "broken"][0]
    assert "cannot record the step history" in outcome.text
    assert (outcome.first.cause, outcome.first.first_bad_step) == ("gradients_modified", 24)


def test_a_fault_in_its_comparison_does_not_cost_the_verdict(found):
    outcome = found["other", "broken comparison"][0]
    assert "cannot compare the step histories" in outcome.text
    assert (outcome.first.step, outcome.first.first_bad_step) == (20, None)


def test_a_failure_to_read_the_final_weights_is_logged_and_counted(found):
    outcome = found["other", "broken ending"][0]
    assert "cannot read the final weights (ValueError: planted)" in outcome.text
    assert "5 later steps went unchecked" in outcome.log[-1]


@pytest.fixture(scope="module")
def on_four():
    return {name: ranks[0] for name, ranks in outcomes("tests.history.jobs", "ON_FOUR", 4).items()}


@pytest.mark.parametrize(("name", "healthy", "safe"), [("HSDP", True, 30), ("TP", False, 10)])
def test_a_repair_counts_only_if_every_shard_has_a_replica(on_four, name, healthy, safe):
    outcome = on_four[f"{name}, repaired"]
    last = outcome.reports[-1]
    assert (last.step, last.status, last.healthy, last.safe_step) == (30, "in_sync", healthy, safe)
    assert outcome.log[-1].startswith("ddpwatch: in sync") == healthy


def test_two_kinds_of_parallelism(on_four):
    first = on_four["HSDP"].first
    assert (first.cause, first.first_bad_step) == ("gradients_modified", ONSET)
    assert len(on_four["TP"].log) == 2, on_four["TP"].text
    assert "ranks 0, 2 (and those of 1 more group) computed" in on_four["TP on one batch"].text
