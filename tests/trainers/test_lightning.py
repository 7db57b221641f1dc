import importlib.util

import pytest

from tests import network
from tests.launch.test_script import python
from tests.trainers.outcomes import run_jobs

# Not imported here, which would cost this process the seconds that the ranks pay anyway.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="no lightning")


@pytest.fixture(scope="module")
def ranks():
    return run_jobs("tests.trainers.lightning_jobs")


@pytest.fixture(params=[0, 1])
def found(ranks, request):
    return ranks[request.param].value


def test_a_healthy_fit_saves_its_checkpoints_and_leaves_no_trace(found):
    found["healthy"].assert_healthy(4)
    assert found["healthy"].saved == ["step=2.ckpt", "step=4.ckpt"]
    assert found["left_clean"]
    assert found["copies"] == [[], []]


@pytest.mark.parametrize("job", ["second_fit", "resumed", "old_name", "recipe"])
def test_each_fit_is_watched_afresh(found, job):
    found[job].assert_healthy(4)


def test_a_callable_hears_the_cause_once_and_checkpoints_are_kept(found):
    (report,) = found["heard"]
    assert (report.step, report.cause) == (1, "gradients_modified")
    assert found["noise"].saved == ["step=2.ckpt", "step=4.ckpt"]


@pytest.mark.parametrize("job", ["flip", "flip_weights_only"])
def test_raise_keeps_a_diverged_checkpoint_from_being_written(found, job):
    outcome = found[job]
    assert (outcome.raised.step, outcome.raised.last_good_step) == (4, 2)
    assert "net.0.weight" in [finding.name for finding in outcome.raised.findings]
    assert outcome.saved == ["step=2.ckpt"]
    assert outcome.detached


def test_each_optimizer_explains_its_own_parameters(found):
    found["gan"].assert_healthy(4)
    assert [reports[-1].compared_tensors for reports in found["gan"].reports] == [4, 4]
    # Lightning counts the steps of both optimizers.
    seconds = [reports[1].global_step for reports in found["gan"].reports]
    assert [reports[1].step for reports in found["gan"].reports] == [1, 1] and set(seconds) == {
        1,
        2,
    }
    (report,) = found["noisy_gan"].divergences
    assert (report.cause, report.findings[0].name) == ("gradients_modified", "maker.0.weight")


def test_an_optimizer_that_cannot_be_hooked_is_stepped_by_the_callback(found, ranks):
    (report,) = found["unhookable"].divergences
    assert (report.step, report.last_good_step) == (3, 2)
    assert sum("Unhookable cannot be hooked" in line for line in ranks[0].said) == 1


def test_a_crash_dump_on_one_rank_is_written_without_waiting(found, ranks):
    assert found["crash"].saved == ["on_exception.ckpt", "step=2.ckpt"]
    assert found["crash"].detached
    assert not any("saved unchecked" in line for line in ranks[0].said)


def test_under_fully_shard_checkpoints_are_saved_after_a_check_of_the_shards(found, ranks):
    (reports,) = found["sharded"].reports
    assert [r.step for r in reports if r.status == "in_sync" and r.coverage == 1] == [1, 2, 4]
    assert not any(report.warning_codes or report.status == "diverged" for report in reports)
    assert found["sharded"].saved == ["step=2.ckpt", "step=4.ckpt"]
    assert any("the shards were checked for NaN and Inf" in line for line in ranks[0].said)


def test_stale_weights_raise_before_the_next_checkpoint(found):
    report = found["stale"].raised
    assert (report.cause, report.first_bad_global_step) == ("stale_gathered_weights", 4)
    assert found["stale"].saved == ["step=2.ckpt"]


def test_ddpwatch_run_needs_no_callback(ranks):
    after = ranks[0].output.split("run: found DistributedDataParallel(Model), trained by Adam")[1]
    assert "DIVERGED at step 1 (in sync at step 0)" in after
    assert "Gradients differed in this step, although the reducer ran" in after


SELF_LAUNCHING = """
import sys
from ddpwatch.lightning import DDPWatchCallback
from tests.trainers.lightning_jobs import Model, batches, trainer_for

if __name__ == "__main__":
    callback = DDPWatchCallback(on_divergence="raise", scrape_wait=0)
    trainer_for("saved", callback, strategy=sys.argv[1]).fit(Model("flip"), batches())
"""


@pytest.mark.extended
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_ranks_that_lightning_starts_by_itself(tmp_path, strategy):
    (tmp_path / "train.py").write_text(SELF_LAUNCHING)
    with network.private():
        launch = python("train.py", strategy, folder=tmp_path)
    assert launch.returncode != 0
    assert "DIVERGED at step 4 (first seen at step 3; in sync at step 2)" in launch.stderr
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["step=2.ckpt"]


def test_a_healthy_fit_logs_to_each_logger_though_one_is_broken(ranks):
    tags, table = ranks[0].value["logged"]
    assert {value for _, value in tags["ddpwatch/healthy"]} == {1}
    assert tags["ddpwatch/safe_step"][-1][1] == 4 and "ddpwatch/fault/text_summary" not in tags
    assert "ddpwatch/healthy" in table
    assert any("cannot log to Broken (OSError: the server is down)" in e for e in ranks[0].said)


@pytest.mark.parametrize("job", ["logged_raise", "logged_gan"])
def test_a_fault_reaches_tensorboard_once(ranks, job):
    tags, _ = ranks[0].value[job]
    ((_, text),) = tags["ddpwatch/fault/text_summary"]
    assert tags["ddpwatch/healthy"][-1][0] < 8, "Lightning logs by batches, and 4 make 8 steps"
    assert text.startswith("    ddpwatch: replicas DIVERGED at step ")
    assert (tags["ddpwatch/healthy"][-1][1], tags["ddpwatch/diverged"][-1][1]) == (0, 1)


def test_the_monitor_of_each_optimizer_records_the_saves(ranks):
    first, second = ranks[0].value["recorded_saves"]
    assert first == second != []
