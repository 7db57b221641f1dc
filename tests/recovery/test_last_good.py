"""Checkpoints that one process saves, damages and searches."""

import copy
import glob
import json
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils._pytree import tree_map

import ddpwatch
from ddpwatch.checkpoints import saves
from ddpwatch.cli import main
from tests import training
from tests.recovery import recipe
from tests.recovery.faults import damage

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Job:
    def __init__(self, **options):
        torch.manual_seed(0)
        self.model, self.steps = training.network(), 0
        self.model[2].bias.requires_grad_(False)
        self.optimizer = training.adam(self.model)
        options = {"port": None, "scrape_wait": 0} | options
        self.monitor = ddpwatch.attach(self.model, self.optimizer, **options)

    @property
    def weight(self):
        return self.model[0].weight

    @property
    def moment(self):
        return self.optimizer.state[self.weight]["exp_avg"]

    def save(self, path, saver=None, **options):
        self.steps += 1
        training.train(self.model, self.optimizer, [self.steps])
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with self.monitor.checkpoint(path, **options):
            (saver or one_file)(self, Path(path))
        return Path(path)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """The checksums would cover these small files whole, and hide the search for tensors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(saves, "_END_BYTES", 0)
    jobs = []
    yield lambda **options: jobs.append(Job(**options)) or jobs[-1]
    for job in jobs:
        job.monitor.detach()


@pytest.fixture
def job(start):
    return start()


@pytest.fixture
def last_good(capsys):
    def run(folder="out"):
        capsys.readouterr()
        code = main(["last-good", str(folder)])
        out, err = capsys.readouterr()
        assert code == (0 if out else 1), err
        assert ddpwatch.last_good_checkpoint(folder) == (Path(out.strip()) if out else None)
        return out.strip().removeprefix(f"{os.getcwd()}/"), err

    return run


def one_file(job, path):
    torch.save({"net": job.model.state_dict(), "opt": job.optimizer.state_dict()}, path)


def two_files(job, path):
    path.mkdir(exist_ok=True)
    save_file(job.model.state_dict(), path / "model.safetensors")
    torch.save(job.optimizer.state_dict(), path / "optimizer.pt")
    (path / "state.json").write_text(json.dumps({"step": job.steps}))


def state_of(job):
    return dict(zip(("model", "optim"), get_state_dict(job.model, job.optimizer), strict=True))


def distributed(job, path):
    dcp.save(state_of(job), checkpoint_id=path)


def two_folders(job, path):
    for key, state in state_of(job).items():
        dcp.save(state, checkpoint_id=path / key)


def with_an_average(job, path):
    two_files(job, path)
    average = job.model.state_dict() | {
        n: p.data * 0.9 for n, p in job.model[0].named_parameters("0")
    }
    torch.save(average, path / "ema.pt")


def with_two_copies(job, path):
    two_files(job, path)
    torch.save(job.model.state_dict(), path / "model.bin")


def renamed_and_split(job, path):
    state = {f"x.{name}": tensor for name, tensor in job.model.state_dict().items()}
    halves = state.pop("x.0.weight").chunk(2)
    state |= {f"half.{n}.weight": half.clone() for n, half in enumerate(halves)}
    torch.save({"model": state, "optimizer": job.optimizer.state_dict()}, path)


def cut_by_hand(job, path):
    """Two tensor-parallel ranks save their halves. The first time, so do their replicas."""
    path.mkdir()
    state = {"state": job.optimizer.state_dict()["state"]}
    whole = {"model": job.model.state_dict(), "optimizer": state}
    for rank in range(4 if job.steps == 1 else 2):
        own = tree_map(lambda t, n=rank % 2: t.chunk(2)[n].clone() if t.dim() > 1 else t, whole)
        torch.save(own, path / f"rank-{rank}.pt")


def without_frozen(job, path):
    trained = {n: p.data for n, p in job.model.named_parameters() if p.requires_grad}
    torch.save({"model": trained, "optimizer": job.optimizer.state_dict()}, path)


SAVERS = [one_file, two_files, distributed, two_folders, with_an_average, with_two_copies]
SAVERS += [renamed_and_split, cut_by_hand, without_frozen]


def damage_somewhere(checkpoint, tensor):
    values = tensor.detach().numpy().tobytes()
    files = sorted(checkpoint.rglob("*")) if checkpoint.is_dir() else [checkpoint]
    damage(next(f for f in files if f.is_file() and values in f.read_bytes()), tensor)


@pytest.mark.parametrize("part", ["weight", "moment"])
@pytest.mark.parametrize("saver", SAVERS)
def test_one_flipped_bit_in_a_file_is_found_however_it_was_saved(job, last_good, saver, part):
    job.save("out/a", saver)
    newest = job.save("out/b", saver)
    assert last_good()[0] == "out/b"
    damage_somewhere(newest, getattr(job, part)[:6])
    found, reasons = last_good()
    name = {"weight": "0.weight", "moment": "optimizer.state.0.weight.exp_avg"}[part]
    assert found == "out/a"
    assert f"passed over out/b: damaged: other values than the manifest's in {name}" in reasons


@pytest.mark.parametrize(("key", "reason"), [("model", "other values"), ("ema", "own checksum")])
def test_an_average_hides_no_damage_and_is_verified_too(job, last_good, key, reason):
    """The average of the frozen bias equals the model's."""
    job.model[2].bias.data.copy_(torch.tensor([0.123, 0.456]))

    def saver(job, path):
        average = {
            n: p.data * (0.9 if p.requires_grad else 1) for n, p in job.model.named_parameters()
        }
        states = {"model": job.model.state_dict(), "ema": average}
        torch.save(states | {"optimizer": job.optimizer.state_dict()}, path)

    path = job.save("out/a.pt", saver)
    assert last_good()[0] == "out/a.pt"
    damage(path, job.model[2].bias if key == "model" else job.weight * 0.9)
    assert reason in last_good()[1]


def test_a_cast_is_not_called_damage(job, last_good):
    job.save("out/a.pt", lambda job, path: torch.save(copy.deepcopy(job.model).half(), path))
    assert "in another dtype" in last_good()[1]


@pytest.mark.parametrize("name", ["exp_avg_sq", "running_var"])
def test_inf_in_moments_or_statistics_is_a_fault_too(job, last_good, name):
    job.model.register_buffer("running_var", torch.ones(3))
    job.save("out/a.pt")
    state = job.optimizer.state[job.weight]
    state.get(name, job.model.running_var).view(-1)[1] = float("inf")
    job.save("out/b.pt")
    found, reason = last_good()
    assert found == "out/a.pt" and f"{name} at step 2" in reason
    assert job.monitor.check().fault == "non_finite"


def test_a_loops_own_rotation_sees_only_its_checkpoints(job, last_good):
    for step in range(4):
        job.weight.data += float("nan") if step == 1 else 0
        job.save(f"out/step-{step}.pt")
        job.save(f"folders/step-{step}", two_files)
        for old in sorted(glob.glob("out/step-*"))[:-1]:
            os.remove(old)
    assert glob.glob("out/*") == ["out/step-3.pt"]
    assert sorted(os.listdir("folders")) == [f"step-{step}" for step in range(4)]
    shutil.rmtree("folders/step-0")
    assert last_good("folders")[0] == "folders.ddpwatch-last-good/step-0"
    shutil.rmtree("folders")
    os.mkdir("folders")
    assert last_good("folders")[0] == ""


def test_one_of_several_equal_tensors_is_not_hidden_by_the_others(job, last_good):
    path = job.save("out/a.pt")
    state = torch.load(path)
    state["opt"]["state"][0]["step"] += 1
    torch.save(state, path)
    assert "damaged" in last_good()[1]


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda p: os.remove(p / "optimizer.pt"), "optimizer.pt is missing"),
        (lambda p: os.truncate(p / "optimizer.pt", 100), "optimizer.pt is truncated"),
        (lambda p: (p / "state.json").write_text('{"step": 7}'), "state.json has changed"),
        (lambda p: os.remove(p / "ddpwatch-manifest.json"), "it has no manifest"),
        (lambda p: os.truncate(p / "ddpwatch-manifest.json", 50), "invalid JSON"),
        (
            lambda p: ddpwatch.manifest({"a": torch.ones(1)}).save(p / saves.MANIFEST_NAME),
            "no verdict",
        ),
    ],
)
def test_each_newer_checkpoint_gets_its_reason(job, last_good, monkeypatch, harm, reason):
    monkeypatch.setattr(saves, "_END_BYTES", 16)
    job.save("out/a", two_files)
    harm(newest := job.save("out/b", two_files))
    for path in newest.iterdir():
        os.utime(path, (2e9 + 1e8, 2e9 + 1e8))
    found, reasons = last_good()
    assert found == "out/a" and reasons.count("\n") == 1
    assert "passed over out/b: " in reasons and reason in reasons


def test_an_unreadable_optimizer_file_is_not_taken_for_a_save_without_one(job, last_good):
    file = job.save("out/a", two_files) / "optimizer.pt"
    file.write_bytes(bytes(file.stat().st_size))
    assert last_good() == ("", mock.ANY) and "zero bytes only" in last_good()[1]


def test_a_save_that_left_out_a_trained_weight_is_not_good(job, last_good):
    job.save("out/a.pt", lambda job, path: torch.save(job.model[2].state_dict(), path))
    assert "it lacks 0.bias, 0.weight" in last_good()[1]


def test_weights_alone_are_good_unless_a_checkpoint_has_the_optimizer(job, last_good):
    def weights(job, path):
        torch.save(job.model.state_dict(), path)

    job.save("out/a.pt", weights)
    found, note = last_good()
    assert found == "out/a.pt" and "no file holds optimizer.state.0.bias.exp_avg" in note
    job.save("out/b.pt")
    job.save("out/c.pt", weights, optimizer=False)
    found, reason = last_good()
    assert found == "out/b.pt" and "out/c.pt: it does not hold the optimizer's state" in reason
    job.save("out/d.pt", weights)
    assert last_good()[0] == "out/b.pt"


def test_the_order_is_that_of_the_saves_and_survives_a_copy(job, last_good):
    for name in ("step-9", "step-10", "deeper/still/after a rollback é"):
        job.save(f"out/{name}", two_files)
    os.symlink("step-9", "out/latest")
    shutil.copytree("out", "copy", copy_function=shutil.copy, symlinks=True)
    assert last_good("copy/") == ("copy/deeper/still/after a rollback é", "")
    assert last_good("out/step-9") == ("out/step-9", "")


def test_a_folder_that_is_not_there_yet_has_none_and_a_url_is_trouble(last_good, tmp_path, capsys):
    assert "there is no good checkpoint" in last_good(tmp_path / "new")[1]
    assert main(["last-good", "s3://bucket/out"]) == main(["last-good", ""]) == 2
    assert "only local folders" in capsys.readouterr().err


def test_a_manifest_cannot_name_a_file_outside_its_checkpoint(job, last_good):
    manifest = job.save("out/a", two_files) / saves.MANIFEST_NAME
    manifest.write_text(manifest.read_text().replace('"state.json"', '"../../elsewhere"'))
    assert "outside its folder" in last_good()[1]


def test_a_save_that_fails_gets_no_manifest(job, last_good):
    def fail(job, path):
        raise OSError("disk full")

    def fail_halfway(job, path):
        path.write_bytes(b"PK")
        fail(job, path)

    job.save("out/last.pt")
    for path in ("out/new.pt", "out/last.pt"):
        with pytest.raises(OSError, match="disk full"):
            job.save(path, fail)
    assert sorted(os.listdir("out")) == [".last.pt.manifest.json", "last.pt"]
    assert last_good()[0] == "out/last.pt"
    with pytest.raises(OSError, match="disk full"):
        job.save("out/last.pt", fail_halfway)
    assert os.listdir("out") == ["last.pt"]


def test_the_manifests_of_deleted_files_go_too(job):
    job.save("out/a.pt").unlink()
    job.save("out/b.pt")
    assert sorted(os.listdir("out")) == [".b.pt.manifest.json", "b.pt"]


@pytest.mark.parametrize("overwrites", [False, True])
def test_an_asynchronous_save_is_good_once_it_has_finished(job, last_good, overwrites):
    job.save("out/a", distributed)
    if overwrites:
        shutil.copytree("out/a", "out/b")
    training.train(job.model, job.optimizer, 1)
    released, real = threading.Event(), dcp.FileSystemWriter.write_data
    names = {"monitor": job.monitor, "dcp": dcp, "state_at": lambda _: state_of(job)}
    with mock.patch.object(
        dcp.FileSystemWriter, "write_data", lambda *given: released.wait() and real(*given)
    ):
        exec(recipe.ASYNCHRONOUS, names := names | {"path": "out/b", "step": 2})
        training.train(job.model, job.optimizer, 1)
        unfinished = last_good()[0]
        released.set()
        names["future"].result()
    assert (unfinished, last_good()) == ("out/a", ("out/b", ""))


def test_an_asynchronous_save_that_died_before_the_optimizer_is_not_good(job, last_good):
    job.save("out/a", lambda job, path: path.mkdir())
    torch.save(job.model.state_dict(), "out/a/model.pt")
    assert "it lacks optimizer.state" in last_good()[1]


def test_nan_in_one_process_is_not_saved_under_raise(start):
    job = start(on_divergence="raise")
    job.save("out/a.pt")
    job.weight.data[0, 0] = float("nan")
    with pytest.raises(ddpwatch.DivergenceError, match="NaN or Inf in") as caught:
        job.save("out/b.pt")
    assert not Path("out/b.pt").exists()
    assert caught.value.report.last_good_checkpoint.endswith("out.ddpwatch-last-good/a.pt")


@pytest.mark.parametrize(("value", "good"), [(float("nan"), ""), (-float("inf"), "a.pt")])
def test_at_the_first_save_only_inf_passes_for_a_mask(start, last_good, value, good):
    model = training.network()
    monitor = ddpwatch.attach(model, port=None)
    model[0].bias.data[0] = value
    with monitor.checkpoint("a.pt"):
        torch.save(model.state_dict(), "a.pt")
    monitor.detach()
    assert last_good(".")[0] == good


def test_a_users_own_file_is_not_taken_for_a_manifest(job):
    (own := Path("a.manifest.json")).write_text('{"mine": 1}')
    shutil.rmtree(job.save("a", two_files))
    job.save("b", two_files)
    assert own.exists()


def test_a_manifest_that_a_killed_save_left_fails_no_resume(job):
    def killed_after_writing(job, path):
        one_file(job, path)
        shutil.copy(".last.pt.manifest.json", "left")

    job.save("last.pt")
    job.save("last.pt", killed_after_writing)
    os.replace("left", ".last.pt.manifest.json")
    report = job.monitor.verify_resume("last.pt")
    assert (report.status, report.fault) == ("inconclusive", None)


def test_nor_does_a_load_that_rounds_float64(job):
    job.model.double()
    for parameter in job.model.parameters():
        parameter.data *= 1 + 1e-9
    with job.monitor.checkpoint("a.pt", optimizer=False):
        torch.save(job.model.state_dict(), "a.pt")
    job.model.float().double()
    assert "rounded" in job.monitor.verify_resume("a.pt").warnings[0]


@pytest.mark.parametrize("resumed", ["out/b.pt", "out.ddpwatch-last-good/b.pt"])
def test_a_load_that_went_wrong_costs_no_checkpoint(start, last_good, resumed):
    job = start()
    job.save("out/a.pt")
    job.save("out/b.pt")
    if "last-good" in resumed:
        job.weight.data.fill_(float("nan"))
        job.save("out/b.pt")
    report = start().monitor.verify_resume(resumed)
    assert report.fault == "failed_resume" and report.last_good_checkpoint.endswith("good/a.pt")
    for path in Path("out").glob("*.pt"):
        path.unlink()
    assert last_good()[0] == "out.ddpwatch-last-good/b.pt"


@pytest.mark.parametrize("saver", [one_file, two_files])
@pytest.mark.parametrize("resumes", [False, True])
def test_a_new_run_does_not_restart_from_an_earlier_runs_checkpoint(
    start, last_good, saver, resumes
):
    kept, earlier = "out.ddpwatch-last-good/a.pt", start()
    earlier.save("out/a.pt", saver)
    good = copy.deepcopy((earlier.model.state_dict(), earlier.optimizer.state_dict()))
    earlier.weight.data.fill_(float("inf"))
    earlier.save("out/b.pt", saver)
    shutil.rmtree("out")
    Path("out").mkdir()
    Path("out/train.log").touch()
    assert last_good()[0] == "" and "has since been emptied" in last_good()[1]
    job = start()
    if resumes:
        job.model.load_state_dict(good[0])
        job.optimizer.load_state_dict(good[1])
        assert job.monitor.verify_resume(kept).fault is None
    with pytest.raises(OSError), job.monitor.checkpoint("out/c.pt"):
        Path("out/c.pt").touch()
        raise OSError
    assert last_good()[0] == kept * resumes and Path(kept).exists()


def no_links(*_):
    raise PermissionError(1, "Operation not permitted")


@pytest.mark.parametrize("link", [os.link, no_links])
@pytest.mark.parametrize("saver", [one_file, two_files])
def test_the_kept_checkpoint_outlives_saves_to_its_own_path(job, last_good, caplog, saver, link):
    job.save("out/last", saver)
    good = {name: tensor.clone() for name, tensor in job.model.state_dict().items()}
    job.weight.data.fill_(float("inf"))
    with mock.patch.object(os, "link", link):
        job.save("out/last", saver)
        job.save("out/last", saver)
    found, reasons = last_good()
    assert found == "out.ddpwatch-last-good/last" and "saved during a fault: NaN" in reasons
    assert ddpwatch.verify(good, found, strict=True).healthy
    assert caplog.text.count("the last good checkpoint") == 1


def test_one_checkpoint_is_kept_and_only_ddpwatchs_own_are_deleted(start, last_good):
    for name in "abc":
        job = start()
        job.save("out.ddpwatch-last-good/mine.pt")
        path = job.save(f"out/{name}.pt")
        job.weight.data.fill_(float("inf"))
        job.save("out/bad.pt")
        assert path.samefile(f"out.ddpwatch-last-good/{name}.pt")
    kept = sorted(path.name for path in Path("out.ddpwatch-last-good").glob("*.pt"))
    assert kept == ["c.pt", "mine.pt"] and len(list(Path("out").glob("*.pt"))) == 4


@pytest.mark.parametrize("saver", [one_file, two_files])
def test_verify_and_diff_do_not_pass_a_checkpoint_of_a_fault(job, capsys, saver):
    job.save("out/good", saver)
    job.weight.data.fill_(float("inf"))
    path = job.save("out/bad", saver)
    manifest = saves.find_manifest(path)
    assert main(["manifest", str(path), "-o", "made.json"]) == 0
    for source in (path, manifest, "made.json", *path.glob("model.*")):
        report = ddpwatch.verify(job.model, source)
        assert (report.status, report.healthy) == ("diverged", False)
        assert "was SAVED DURING A FAULT" in str(report) and "NaN or Inf" in report.saved_during
        capsys.readouterr()
        assert main(["diff", str(path), str(source)]) == 1
        assert capsys.readouterr().out.startswith("faulty: out/bad was SAVED DURING A FAULT")
    assert main(["diff", str(path), str(path), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["status"] == "faulty"


def test_a_manifest_does_not_speak_for_a_file_that_replaced_its_own(start, monkeypatch):
    monkeypatch.setattr(saves, "_END_BYTES", 1 << 19)
    job = start()
    job.weight.data.fill_(float("inf"))
    job.save("model.pt")
    one_file(healthy := start(), Path("model.pt"))
    assert ddpwatch.verify(healthy.model, "model.pt").healthy


def test_diff_reads_the_optimizers_own_file(job, capsys):
    path = job.save("out/a", two_files)
    shutil.copytree(path, "copy")
    others = str(path / saves.MANIFEST_NAME), "copy"
    assert [main(["diff", str(path), other, "--all"]) for other in others] == [0, 0]
    damage(path / "optimizer.pt", job.moment)
    assert [main(["diff", str(path), other, "--all"]) for other in others] == [1, 1]
    assert "optimizer.state.0.weight.exp_avg  " in capsys.readouterr().out


def test_a_bad_path_is_refused_and_a_remote_one_is_saved_without_a_manifest(job):
    for path, error in ((None, TypeError), ("", ValueError)):
        with pytest.raises(error, match="path"), job.monitor.checkpoint(path):
            raise AssertionError
    with job.monitor.checkpoint("s3://bucket/step-1"):
        pass
    assert set(os.listdir()) <= {"ddpwatch-reports"}
    assert not job.monitor.metrics()["ddpwatch/errors_total/output"]


def test_a_detached_monitor_does_not_cost_the_save(job, caplog):
    job.monitor.detach()
    job.save("out/a.pt")
    assert os.listdir("out") == ["a.pt"] and "this monitor was detached" in caplog.text


def test_a_disabled_monitor_only_lets_the_block_save(start, monkeypatch):
    monkeypatch.setenv("DDPWATCH_DISABLE", "1")
    job = start()
    job.save("out/a.pt")
    assert os.listdir("out") == ["a.pt"]
    assert job.monitor.verify_resume("out/a.pt").status == "nothing_to_compare"
