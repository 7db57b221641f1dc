import importlib.util

import pytest

from tests.trainers.outcomes import run_jobs

# Not imported here, which would cost this process the seconds that the ranks pay anyway.
pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["transformers", "accelerate"])),
    reason="no transformers or accelerate",
)


@pytest.fixture(scope="module")
def ranks():
    return run_jobs("tests.trainers.transformers_jobs")


@pytest.fixture(params=[0, 1])
def found(ranks, request):
    return ranks[request.param].value


@pytest.mark.parametrize("job", ["healthy", "second_training", "resumed", "recipe"])
def test_each_training_is_watched_afresh(found, job):
    found[job].assert_healthy(4)
    assert found[job].saved[:2] == ["checkpoint-2", "checkpoint-4"]


def test_after_a_resume_reports_have_the_trainers_step(found):
    assert found["resumed_steps"] == [(0, 4), (1, 5), (2, 6), (3, 7), (4, 8)]


def test_disabled_it_lets_a_diverged_job_save(found):
    assert found["disabled"] == ([], ["checkpoint-2", "checkpoint-4"])


def test_the_wrapper_is_found_around_the_bare_model(found):
    (report,) = found["bypass"].divergences
    assert (report.step, report.cause) == (1, "gradients_not_reduced")
    assert found["bypass"].saved == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.parametrize("strategy", ["steps", "epoch", "best"])
def test_raise_keeps_a_diverged_checkpoint_from_being_written(found, strategy):
    outcome = found[strategy]
    assert (outcome.raised.step, outcome.raised.last_good_step) == (4, 2)
    assert outcome.saved == ["checkpoint-2"]
    assert outcome.detached


def test_the_final_weights_are_checked_even_if_no_checkpoint_is_saved(found):
    assert found["no"].raised.step == 4
    assert found["no"].detached


def test_a_checkpoint_that_a_later_callback_asks_for_is_checked_afterwards(found):
    assert found["late"].raised.step == 3
    assert found["late"].saved == ["checkpoint-3"]


def test_an_optimizer_that_cannot_be_hooked_is_stepped_by_the_callback(found, ranks):
    (report,) = found["unhookable"].divergences
    assert (report.step, report.last_good_step) == (3, 2)
    assert sum("monitor.step()" in line and "Unhookable" in line for line in ranks[0].said) == 1


def test_attach_after_prepare_counts_updates_and_not_micro_batches(found):
    checks = [(report.step, report.status) for report in found["accelerate"]]
    assert checks == [(step, "in_sync") for step in (0, 1, 10, 20)]
    report = found["accelerate_bypass"][1]
    assert (report.step, report.cause) == (1, "gradients_not_reduced")


def test_a_llama_under_fully_shard_is_covered(found):
    (report,) = found["llama"][1:]
    assert (report.step, report.status, report.warnings) == (1, "in_sync", ())
    assert report.coverage >= 0.99


def test_a_swap_around_its_evaluation_is_caught_at_the_next_step(found):
    report = found["llama_swapped"][-1]
    assert (report.step, report.first_bad_step, report.cause) == (4, 4, "stale_gathered_weights")
    assert "lm_head.weight" in [finding.name for finding in report.findings]


def test_ddpwatch_run_needs_no_callback(ranks):
    after = ranks[0].output.split("run: found DistributedDataParallel(Model), trained by AdamW")[1]
    assert "DIVERGED at step 1 (in sync at step 0)" in after
    assert "reducer did not run" in after


def test_a_trainers_other_models_are_watched_once_each(found, ranks):
    (finding,) = found["reference"].findings
    assert (finding.name, finding.index) == ("ref_model.net.0.weight", (3, 4))
    assert "ddpwatch: also watching the trainer's ref_model, reward_funcs_2" in ranks[0].said


def test_a_healthy_job_logs_to_tensorboard_and_leaves_the_trainers_log_alone(ranks):
    (tags, history), (without, usual) = (ranks[0].value[job] for job in ("logged", "not_logged"))
    last = {tag: values[-1] for tag, values in tags.items() if tag not in without}
    expected = {
        "healthy": 1,
        "diverged": 0,
        "max_drift_ratio": 0,
        "coverage_ratio": 1,
        "safe_step": 4,
    }
    assert last == {f"train/ddpwatch/{name}": (4, value) for name, value in expected.items()}
    assert [step for step, _ in tags["train/loss"]] == [1, 2, 3, 4]
    assert list(map(set, history)) == list(map(set, usual))


@pytest.mark.parametrize(
    ("job", "step"), [("end", 4), ("save", 4), ("step", 3), ("best", 4), ("tokens", 4)]
)
def test_a_fault_reaches_tensorboard_though_the_job_ends_with_it(ranks, job, step):
    tags, _ = ranks[0].value[f"logged_{job}"]
    ((at, text),) = tags["train/ddpwatch/fault/text_summary"]
    assert text.startswith(f"    ddpwatch: replicas DIVERGED at step {step}")
    steps, values = zip(*tags["train/ddpwatch/healthy"], strict=True)
    assert at in (step, step + 1) and list(steps) == sorted(set(steps))
    assert (values[-1], tags["train/ddpwatch/diverged"][-1][1]) == (0, 1)


def test_counting_tokens_costs_no_manifest(ranks):
    assert ranks[0].value["manifests"] == 2


def test_a_subclass_that_logs_with_all_ranks_is_not_called_on_one(ranks):
    tags, _ = ranks[0].value["subclass"]
    assert tags["train/ddpwatch/healthy"][-1][1] == 1


def test_a_crashed_training_sends_nothing_once_the_next_has_begun(ranks):
    sent = [
        e for tags in ranks[0].value["after_crash"] for e in tags.get("train/ddpwatch/healthy", ())
    ]
    assert {value for _, value in sent} == {1}
