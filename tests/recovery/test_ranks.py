"""Faults, saves, resumes and repairs on real ranks."""

import functools
import json
import os
import shutil
import socket
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

import ddpwatch
from ddpwatch import DivergenceError
from ddpwatch.checkpoints import saves
from ddpwatch.outputs.listing import listing
from tests import training
from tests.fsdp import jobs
from tests.recovery import recipe
from tests.training import flip, train, wrapped

pytestmark = pytest.mark.filterwarnings("ignore")

JOBS = {}
job = jobs.registering(JOBS)
NAN = float("nan")


@functools.cache
def _outcomes():
    return jobs.outcomes(__name__, "JOBS", 4, _in_own_folder)


def _in_own_folder(job):
    folder = f"job-{list(JOBS.values()).index(job)}"
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    try:
        return jobs.watched(job, every=2, report_dir="reports")
    finally:
        os.chdir("..")


def outcome(name, rank=0):
    found = _outcomes()[name]
    assert not any(each.errors for each in found), found[0].text
    return found[rank]


def values(name):
    return [outcome(name, rank).value for rank in range(4)]


def raised(call):
    try:
        call()
    except DivergenceError as error:
        return error
    return None


def save_from_rank_0(monitor, model, optimizer, path):
    with monitor.checkpoint(path):
        if dist.get_rank() == 0:
            os.makedirs("out", exist_ok=True)
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


def last_good():
    dist.barrier()
    found = ddpwatch.last_good_checkpoint("out")
    dist.barrier()
    return found and os.path.relpath(found)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


LAYOUTS = {
    "ddp": lambda: torch.nn.parallel.DistributedDataParallel(jobs.Net()),
    "fully_shard": jobs.fsdp2,
    "hsdp": lambda: jobs.fsdp2(mesh=jobs.mesh(2, 2)),
    "fsdp with tp": jobs.with_tp,
    "tp": jobs.with_tensor_parallelism,
}


def saving_and_resuming(name, rank, watch):
    def build(seed):
        torch.manual_seed(seed)
        model = LAYOUTS[name]()
        return model, torch.optim.AdamW(model.parameters(), foreach=False)

    model, optimizer = build(0)
    monitor, stream = watch(model, optimizer), {"tp": 0, "fsdp with tp": rank // 2}.get(name)
    with mock.patch.object(saves, "_END_BYTES", 0):
        for step in (1, 2):
            train(model, optimizer, [step], stream)
            with monitor.checkpoint(f"out/step-{step}"):
                dcp.save(state_of(model, optimizer), checkpoint_id=f"out/step-{step}")
        found = last_good()
    monitor.detach()
    model, optimizer = build(1)
    dcp.load(state := state_of(model, optimizer), checkpoint_id=found)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return found, watch(model, optimizer).verify_resume(found)


JOBS |= {name: functools.partial(saving_and_resuming, name) for name in LAYOUTS}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_healthy_save_is_good_and_resumes_under_each_layout(name):
    for found, report in values(name):
        assert (found, report.healthy, report.optimizer_compared) == ("out/step-2", True, True)
    assert "passed over" not in outcome(name).text and "no file holds" not in outcome(name).text


@job
def a_file_for_each_rank(rank, watch):
    model = jobs.fsdp2()
    monitor = watch(model, optimizer := training.adam(model))
    train(model, optimizer, 1)
    os.makedirs("out/a", exist_ok=True)
    with monitor.checkpoint("out/a"):
        torch.save(model.state_dict(), f"out/a/model_rank_{rank}.pt")
        torch.save(optimizer.state_dict(), f"out/a/optim_rank_{rank}.pt")
    return last_good()


@job
def gathered_by_fsdp1(rank, watch):
    model = jobs.fsdp1()
    monitor = watch(model, optimizer := training.adam(model))
    train(model, optimizer, 1)
    os.makedirs("out", exist_ok=True)
    with monitor.checkpoint("out/a"):
        state = model.state_dict(), type(model).optim_state_dict(model, optimizer)
        if rank == 0:
            torch.save(state, "out/a")
    return last_good()


@job
def partitioned_state(rank, watch):
    model, optimizer = wrapped(lambda m: ZeroRedundancyOptimizer(m.parameters(), torch.optim.Adam))
    monitor = watch(model, optimizer)
    train(model, optimizer, 1)
    optimizer.consolidate_state_dict()
    save_from_rank_0(monitor, model, optimizer, "out/a")
    return last_good()


@job
def stages_with_the_same_names(rank, watch):
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    torch.manual_seed(rank // 2)
    model, optimizer = wrapped(process_group=groups[rank // 2])
    monitor = watch(model, optimizer)
    train(model, optimizer, 1)
    os.makedirs("out/a", exist_ok=True)
    with monitor.checkpoint("out/a"):
        torch.save(model.state_dict(), f"out/a/{rank}.pt")
    assert monitor.verify_resume("out/a").status == "inconclusive"
    return last_good()


@job
def in_the_background(rank, watch):
    """The save's own collectives, on the default group, run while the manifest is made."""
    model = jobs.fsdp2()
    monitor = watch(model, optimizer := training.adam(model))
    for step in range(5):
        train(model, optimizer, [step])
        names = {"monitor": monitor, "dcp": dcp, "path": "out/a", "step": step}
        exec(
            recipe.ASYNCHRONOUS, names := names | {"state_at": lambda _: state_of(model, optimizer)}
        )
        names["future"].result()
    return last_good()


@pytest.mark.parametrize(
    "name",
    [
        "in_the_background",
        "a_file_for_each_rank",
        "gathered_by_fsdp1",
        "partitioned_state",
        "stages_with_the_same_names",
    ],
)
def test_so_are_other_ways_to_save(name):
    assert values(name) == ["out/a"] * 4 and "no file holds" not in outcome(name).text


def rotating(fault, rank, watch):
    """It keeps two checkpoints, and meets the fault after the second."""
    model, optimizer = wrapped(training.adam)
    monitor = watch(model, optimizer, start_step=100)
    for step in range(1, 7):
        if (rank, step) == (1, 3):
            fault(model.module[0].weight)
        train(model, optimizer, [step])
        save_from_rank_0(monitor, model, optimizer, f"out/{step}.pt")
        if rank == 0:
            Path(f"out/{step - 2}.pt").unlink(missing_ok=True)
    files = [json.loads(path.read_text()) for path in Path("reports").glob("step-*.json")]
    return last_good(), files, ddpwatch.verify(model, "out/.6.pt.manifest.json")


FAULTS = {"divergence": lambda w: flip(w, (3, 4)), "non_finite": lambda w: w.data[3].fill_(NAN)}
JOBS |= {name: functools.partial(rotating, fault) for name, fault in FAULTS.items()}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_reaches_each_output_once_and_its_last_good_checkpoint_is_kept(fault):
    found = outcome(fault)
    kept, (file,), verified = found.value
    assert kept == "out.ddpwatch-last-good/2.pt" and file["last_good_checkpoint"].endswith(kept)
    assert (file["fault"], file["healthy"], file["safe_global_step"]) == (fault, False, 102)
    device = {"rank": 1, "host": socket.gethostname(), "device": "cpu", "uuid": None}
    assert file["suspect_devices"] == [device]
    advice = f"restart from a checkpoint of step 102 or earlier: {file['last_good_checkpoint']}"
    assert found.text.count(advice) == 2  # In the message, and in the closing line.
    assert f"next {advice[:40]}" in " ".join(listing(ddpwatch.Report.from_dict(file)).split())
    assert found.text.count("is kept from rotation") == 1
    assert found.metrics["ddpwatch/incidents_total"] == (fault == "divergence")
    assert verified.status == "diverged" and verified.saved_during


def going_non_finite(policy, rank, watch):
    model, optimizer = wrapped()
    monitor = watch(model, optimizer, on_divergence=policy)
    train(model, optimizer, 2)
    model.module[2].bias.data[0] = NAN
    in_step = raised(lambda: train(model, optimizer, 4))
    before_save = raised(lambda: save_from_rank_0(monitor, model, optimizer, "out/a.pt"))
    return in_step, before_save, os.path.exists("out")


JOBS |= {f"NaN {p}": functools.partial(going_non_finite, p) for p in ("raise", "repair")}


@pytest.mark.parametrize("policy", ["raise", "repair"])
def test_nan_on_all_ranks_raises_in_one_line_and_is_not_saved(policy):
    for in_step, before_save, saved in values(f"NaN {policy}"):
        assert (in_step.report.step, in_step.report.fault, saved) == (4, "non_finite", False)
        assert str(in_step).startswith("ddpwatch: NaN or Inf in") and "\n" not in str(in_step)
        assert str(in_step).endswith("reports/step-4.json")
        assert before_save.report.path == in_step.report.path


@job
def calling_back(rank, watch):
    model, optimizer, heard = *wrapped(), []
    monitor = watch(model, optimizer, on_divergence=heard.append)
    train(model, optimizer, 2)
    model.module[2].bias.data[0] = NAN
    train(model, optimizer, 6)
    monitor.flush()
    return [(report.fault, report.step) for report in heard]


def test_a_callable_hears_of_nan_once():
    assert values("calling_back") == [[("non_finite", 4)]] * 4


@job
def trainable_mask(rank, watch):
    model = training.network()
    model[0].bias.data[0] = -float("inf")
    model = torch.nn.parallel.DistributedDataParallel(model)
    monitor = watch(model, optimizer := training.sgd(model), on_divergence="raise")
    train(model, optimizer, 4)
    save_from_rank_0(monitor, model, optimizer, "out/a.pt")
    return last_good()


def test_inf_that_was_there_at_attach_stops_nothing():
    assert values("trainable_mask") == ["out/a.pt"] * 4


@job
def faults_around_a_save(rank, watch):
    model, optimizer = wrapped(training.adam)
    monitor, weight = watch(model, optimizer), model.module[0].weight
    train(model, optimizer, 2)
    save_from_rank_0(monitor, model, optimizer, "out/good.pt")
    flip(optimizer.state[weight]["exp_avg"], (3, 4) if rank == 0 else slice(0))
    save_from_rank_0(monitor, model, optimizer, "out/state.pt")
    monitor.resync(1)
    with monitor.checkpoint("out/during.pt"):
        if rank == 0:
            flip(weight, (3, 4))
            torch.save(model.state_dict(), "out/during.pt")
    return last_good()


def test_unequal_optimizer_state_and_a_flip_during_the_save_make_no_good_checkpoint():
    found = outcome("faults_around_a_save")
    assert found.value == "out/good.pt"
    assert "out/during.pt: it was saved during a fault: replicas DIVERGED" in found.text
    assert "out/state.pt does not count as a good checkpoint" in found.text
    assert "out/state.pt: it was not proved healthy at its save: the replicas of" in found.text


@job
def failing_on_one_rank(rank, watch):
    model, optimizer = wrapped()
    monitor, failed = watch(model, optimizer), []
    for culprit in (0, 2):
        try:
            with monitor.checkpoint(f"{culprit}.pt"):
                if rank == 0:
                    torch.save(model.state_dict(), f"{culprit}.pt")
                if rank == culprit:
                    raise OSError("disk full")
        except OSError:
            failed.append(culprit)
    save_from_rank_0(monitor, model, optimizer, "out/a.pt")
    return failed, list(Path().glob(".*.json")), last_good()


def test_a_save_that_fails_on_one_rank_leaves_no_manifest_and_no_rank_waiting():
    assert values("failing_on_one_rank") == [(f, [], "out/a.pt") for f in ([0], [], [2], [])]


@job
def rate_before_a_sharded_save(rank, watch):
    model = jobs.fsdp2()
    monitor = watch(model, optimizer := training.adam(model), every=6, start_step=0)
    for step in range(1, 7):
        optimizer.param_groups[0]["lr"] = 0.02 if (rank, step) == (1, 3) else 0.01
        train(model, optimizer, [step])
        if step % 2 == 0:
            with monitor.checkpoint(f"out/{step}"):
                dcp.save(state_of(model, optimizer), checkpoint_id=f"out/{step}")
    return last_good()


def test_under_fsdp_no_save_after_a_passing_fault_is_good():
    found = outcome("rate_before_a_sharded_save")
    assert (
        found.value == "out/2" and "restart from a checkpoint of step 2 or earlier: " in found.text
    )


def resuming(policy, rank, watch):
    model, optimizer = wrapped(training.adam)
    monitor = watch(model, optimizer)
    for step in (1, 2):
        train(model, optimizer, [step])
        save_from_rank_0(monitor, model, optimizer, f"out/{step}.pt")
    monitor.detach()

    def load(path, damage=lambda _: None):
        damage((saved := torch.load(path))["model"]["module.0.weight"])
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    load("out/2.pt", lambda weight: flip(weight, (3, 4)))
    monitor = watch(model, optimizer, on_divergence=policy)
    if error := raised(lambda: monitor.verify_resume("out/2.pt")):
        load("out/1.pt")
        return error.report, monitor.verify_resume("out/1.pt"), monitor.check()
    train(model, optimizer, 2)
    save_from_rank_0(monitor, model, optimizer, "out/3.pt")
    if rank == 0:
        for name in ("1.pt", "2.pt"):
            shutil.move(f"out/{name}", name)
    return last_good(), monitor.check()


JOBS |= {f"resume {p}": functools.partial(resuming, p) for p in ("warn", "raise")}


def test_a_failed_resume_raises_and_is_over_once_another_is_verified():
    for failed, second, check in values("resume raise"):
        assert (failed.fault, failed.cause) == ("failed_resume", "single_element")
        assert failed.suspects[0].fix.startswith("Suspect the storage first")
        assert failed.path.endswith("step-0.json") and not failed.suspect_devices
        assert second.healthy and check.healthy
    found = outcome("resume raise")
    assert found.text.count("the resume FAILED") == 1
    assert found.metrics["ddpwatch/failed_resume"] == 0


def test_a_job_that_trains_on_after_a_failed_resume_is_never_healthy():
    found = outcome("resume warn")
    kept, check = found.value
    assert kept == "out.ddpwatch-last-good/2.pt"  # The file is intact, and the load was wrong.
    assert (check.status, check.healthy, check.safe_step) == ("in_sync", False, None)
    assert (found.metrics["ddpwatch/failed_resume"], found.metrics["ddpwatch/diverged"]) == (1, 0)
    assert found.log[-1].startswith("ddpwatch: the resume FAILED") and "good/1.pt" in found.log[-1]


@job
def fault_after_a_resume(rank, watch):
    """Without `start_step`, the fault's step is lower than that of the checkpoint."""
    model, optimizer = wrapped()
    first = watch(model, optimizer)
    train(model, optimizer, 6)
    save_from_rank_0(first, model, optimizer, "out/6.pt")
    first.detach()
    (monitor := watch(model, optimizer)).verify_resume("out/6.pt")
    train(model, optimizer, 2)
    optimizer.param_groups[0]["lr"] += rank
    train(model, optimizer, 2)
    monitor.flush()
    return last_good(), monitor.first_divergence.last_good_checkpoint


def test_the_checkpoint_that_a_job_resumed_from_is_its_first_good_one():
    found, named = outcome("fault_after_a_resume").value
    assert found == "out/6.pt" and named.endswith("out.ddpwatch-last-good/6.pt")


def repairing(plant, build, rank, watch):
    model, optimizer = build()
    monitor = watch(model, optimizer, on_divergence="repair")

    def run():
        for step in range(1, 9):
            weight = next(p for p in jobs.shards_of(model) if p.numel() >= 32)
            plant(rank, step, weight, optimizer)
            train(model, optimizer, [step])
            if step == 5:
                with monitor.checkpoint("out/a"):
                    dcp.save(state_of(model, optimizer), checkpoint_id="out/a")

    return raised(run), last_good()


def flips(*where):
    return lambda rank, step, weight, _: (rank, step) in where and flip(weight, (1, 2))


def other_rate(rank, step, weight, optimizer):
    optimizer.param_groups[0]["lr"] *= 1 + ((rank, step) == (1, 3))


def nan_after_the_step(rank, step, weight, optimizer):
    def write(*_):
        if optimizer.state[optimizer.param_groups[0]["params"][0]]["step"] == 5:
            weight[1, 2] = NAN

    if (rank, step) == (1, 5):
        optimizer.register_step_post_hook(write)


def exponent_flip(rank, step, weight, _):
    if (rank, step) == (1, 4):
        flip(weight, (1, 2), bit=30)


def with_a_dead_unit():
    """The flipped weight's unit never fires, so no NaN spreads before the check."""
    model, optimizer = wrapped()
    model.module[0].bias.data[1] = -3e38
    return model, optimizer


def in_pairs():
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    return wrapped(process_group=groups[dist.get_rank() // 2])


def frozen_shards():
    model = jobs.Net()
    model.blocks.requires_grad_(False)
    return jobs.fsdp2(model), training.adam(model)


REPAIRED = {
    "in a step": (flips((2, 3)), 1),
    "on rank 0": (flips((0, 4)), 1),
    "before a save": (flips((1, 5)), 1),
    "NaN before it spreads": (nan_after_the_step, 1),
    "on two devices": (flips((1, 3), (2, 7)), 2),
}
REFUSED = {
    "twice": (flips((1, 3), (1, 7)), "rank 1 needed a repair before"),
    "two against two": (flips((0, 3), (1, 3)), "no majority"),
    "a bug": (other_rate, "would probably recur"),
    "a huge value": (exponent_flip, "so large", with_a_dead_unit),
    "in a pair": (flips((1, 3)), "no majority", in_pairs),
    "in a shard": (flips((1, 3)), "a shard that has no replica", frozen_shards),
}
for name, (plant, _, *build) in (REPAIRED | REFUSED).items():
    JOBS[name] = functools.partial(repairing, plant, *build or [lambda: wrapped(training.adam)])


@pytest.mark.parametrize("name", REPAIRED)
def test_a_flipped_bit_is_repaired_from_the_majority(name):
    repairs, found = REPAIRED[name][1], outcome(name)
    assert values(name) == [(None, "out/a")] * 4
    assert found.metrics["ddpwatch/repairs_total"] == found.text.count("REPAIRED rank") == repairs
    assert found.final_reports[-1].healthy and f"{repairs} by a repair" in found.log[-1]


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_fault_raises_on_every_rank_and_says_why(name):
    errors = {str(error) for error, _ in values(name)}
    assert len(errors) == 1 and REFUSED[name][1] in errors.pop()
    assert outcome(name).metrics["ddpwatch/repairs_total"] == (name == "twice")
