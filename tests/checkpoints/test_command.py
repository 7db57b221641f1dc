"""What `ddpwatch diff` prints and exits with."""

import io
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from ddpwatch.checkpoints import diff_output, open_checkpoint
from ddpwatch.checkpoints.diff import compare
from ddpwatch.checkpoints.progress import ProgressBar
from tests.checkpoints import samples
from tests.checkpoints.samples import prefixed, weights

ROOT = Path(__file__).parents[2]


def test_the_same_model(diff):
    result = diff(weights(), {"state_dict": prefixed("module.", weights())})
    assert (result.code, result.err) == (0, "")
    assert result.out == "same: model_0.pt and model_1.pt hold the same 9 tensors, bit for bit\n"


def test_the_table_in_the_manual_is_what_the_command_prints(diff):
    a = {
        "embed.weight": torch.ones(10, 4),
        "fc.weight": torch.ones(4, 4),
        "fc.bias": torch.full((4,), 0.1),
        "norm.weight": torch.ones(4),
        "head.bias": torch.ones(2),
    }
    b = a | {"embed.weight": torch.ones(12, 4), "fc.bias": a["fc.bias"].bfloat16()}
    b["fc.weight"] = torch.ones(4, 4)
    b["fc.weight"][3, 1] = 0.5
    del b["head.bias"]
    result = diff({"model": a, "optimizer": samples.optimizer_state()}, b)
    assert result.code == 1
    assert len(result.out.splitlines()) == 7
    assert result.out in (ROOT / "docs" / "diff.md").read_text(encoding="utf-8")


def test_the_json_format(diff):
    a, b = {"w": torch.tensor([3.0, 4.0])}, {"w": torch.tensor([3.0, 6.0])}
    spec = {"dtype": "float32", "shape": [2], "sparse": False}
    file = {"type": "torch_zip", "tensors": 1, "saved_during": None}
    assert diff({"model": a, "loss": torch.ones(())}, b, "--json").json == {
        "format": 1,
        "status": "different",
        "checkpoints": [
            file
            | {"path": "model_0.pt", "key": "model", "not_compared": [{"key": "loss", "count": 1}]},
            file | {"path": "model_1.pt", "key": "", "not_compared": []},
        ],
        "cohorts": [[0], [1]],
        "comparisons": [
            {
                "a": 0,
                "b": 1,
                "tensors": 1,
                "prefix_a": "",
                "prefix_b": "",
                "tied": [],
                "differences": [
                    {
                        "name": "w",
                        "kind": "values",
                        "a": spec,
                        "b": spec,
                        "differing_elements": 1,
                        "non_finite_elements": 0,
                        "distance": 2.0,
                        "relative_distance": 0.4,
                        "max_abs": 2.0,
                        "first_index": [1],
                        "cast": False,
                    }
                ],
            }
        ],
    }


def test_many_checkpoints_are_grouped_by_agreement(diff):
    files = [weights(seed) for seed in (0, 1, 1, 0, 2)]
    assert diff(*files, "--json").json["cohorts"] == [[0, 3], [1, 2], [4]]
    result = diff(*files)
    assert "5 checkpoints hold 3 versions" in result.out
    assert result.out.count("differ in 4 of 9 tensors") == 2
    assert diff(files[0], files[3], files[0]).code == 0


def test_long_tables_are_cut_with_the_worst_first(diff):
    a, b = ({f"w{n}": torch.tensor(1.0 + n * step) for n in range(1, 26)} for step in (0, 1))
    lines = diff(a, b).out.splitlines()
    assert (lines[2].split()[0], lines[-1]) == ("w25", "  and 5 more; --limit 0 shows all")
    assert len(diff(a, b, "--limit", "0").out.splitlines()) == 27
    with pytest.raises(SystemExit, match="2"):
        diff(a, b, "--limit", "-1")


def test_a_holders_prefix_on_one_side(diff):
    held = prefixed("model.", weights())
    result = diff(weights(), held)
    assert result.code == 0
    assert "model_1.pt were matched without their prefix 'model.'" in result.out
    found = diff(held | {"loss.weight": torch.ones(3)}, weights(), "--json").differences
    assert {name: found[name]["kind"] for name in found} == {"loss.weight": "only_in_a"}


def test_omitted_tied_weights_are_no_difference(diff, tmp_path):
    embedding = torch.randn(5, 3)
    omitted = samples.save_safetensors({"embed": embedding}, tmp_path / "omitted")
    for head in (embedding, embedding.clone()):
        result = diff({"embed": embedding, "head": head}, omitted)
        assert result.code == 0
        assert "omits tied weights: head = embed" in result.out
    assert diff({"embed": embedding, "head": embedding + 1}, omitted).code == 1


def test_equal_initial_values_are_not_taken_for_a_tie(diff, tmp_path):
    layer = {"weight": torch.randn(3, 3), "bias": torch.randn(3), "gate": torch.zeros(3, 3)}
    one_layer = samples.save_safetensors(prefixed("0.", layer), tmp_path / "one")
    for names in (["weight", "bias"], ["gate"]):
        copied = {f"1.{name}": layer[name].clone() for name in names}
        found = diff(prefixed("0.", layer) | copied, one_layer, "--json").differences
        assert set(found) == set(copied)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "tick", "shown"),
    [(Terminal, 1, True), (Terminal, 0, False), (io.StringIO, 1, False)],
)
def test_the_bar_shows_only_for_long_work_on_a_terminal(stream, tick, shown, monkeypatch):
    monkeypatch.setattr("tqdm.std.time", itertools.count(step=tick).__next__)
    progress = ProgressBar(output := stream())
    compare([open_checkpoint(weights(seed)) for seed in (0, 1)], progress)
    progress.close()
    frames = [frame for frame in output.getvalue().split("\r") if frame]
    assert bool(frames) == shown
    if shown:
        assert "100%" in frames[-2]
        assert frames[-1].isspace()


def test_ctrl_c_leaves_no_traceback_and_no_verdict(diff, monkeypatch):
    monkeypatch.setattr(ProgressBar, "advance", Mock(side_effect=KeyboardInterrupt))
    result = diff(weights(), weights())
    assert (result.code, result.out, result.err) == (130, "", "")


def test_as_a_process_without_extras_on_an_ascii_terminal(tmp_path):
    for package in ("numpy", "safetensors"):
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    a = samples.save_safetensors({"größe": torch.ones(2)}, tmp_path / "a.safetensors")
    b = samples.save_distributed({"größe": torch.zeros(2)}, tmp_path / "b")
    search_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", str(ROOT))])
    done = subprocess.run(
        [sys.executable, "-m", "ddpwatch", "diff", a, b],
        env=os.environ | {"PYTHONPATH": search_path, "PYTHONIOENCODING": "ascii"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert r"gr\xf6\xdfe" in done.stdout


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        ("raise MemoryError", "MemoryError"),
        ("raise ImportError('failed to map segment')", "failed to map segment"),
        ("import ctypes; ctypes.CDLL(None).exit(1)", "ended with exit code 1"),
        ("import os; os.kill(os.getpid(), 9)", "ended with signal 9"),
    ],
)
def test_a_torch_that_cannot_load_is_trouble_and_no_difference(tmp_path, failure, words):
    """These are the ways in which it fails under a cap on memory."""
    (tmp_path / "torch.py").write_text(failure)
    done = subprocess.run(
        [sys.executable, "-m", "ddpwatch", "diff", "a.pt", "b.pt", "--json"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and words in done.stderr
    assert json.loads(done.stdout)["status"] == "trouble"


def test_a_fault_while_wording_the_result_is_trouble(diff, monkeypatch):
    monkeypatch.setattr(diff_output, "as_text", Mock(side_effect=MemoryError))
    assert "MemoryError" in diff(weights(), weights()).trouble
