"""The recipes of docs/recovery.md, under their shell loop."""

import pytest

from tests.recovery import recipe

pytestmark = pytest.mark.stacks


@pytest.mark.extended
def test_a_requeued_trainer_ends_with_the_weights_of_an_undisturbed_run(tmp_path):
    log = recipe.assert_recovers(tmp_path, recipe.TRAINER, "trainer_job", "checkpoint")
    assert "DivergenceError: ddpwatch: replicas DIVERGED at step 6" in log


@pytest.mark.extended
def test_so_does_a_loop_under_fully_shard(tmp_path):
    log = recipe.assert_recovers(tmp_path, recipe.OWN_LOOP, "fsdp_job", "step")
    assert "DivergenceError: ddpwatch: NaN or Inf in" in log


def test_the_loop_does_not_start_again_over_checkpoints_without_a_verdict(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "step-2.pt").touch()
    done = recipe.run_loop(tmp_path)
    assert done.returncode == 2 and "out is not empty" in done.stdout
    assert not (tmp_path / "launches").exists()
