"""`ddpwatch demo`, `ddpwatch info` and the arguments of `ddpwatch selftest`."""

import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest

from ddpwatch.cli import main
from tests import network
from tests.ranks import ROOT, environment

DEMO = [sys.executable, "-m", "ddpwatch", "demo"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--output=demo"], "gradients_not_reduced"),
        pytest.param(["--fault=scheduler"], "hyperparameters", marks=pytest.mark.extended),
    ],
)
def test_demo_shows_the_report_offline_and_writes_only_its_output(
    flags, cause, tmp_path, tmp_path_factory
):
    libraries = tmp_path_factory.mktemp("without_numpy")  # as after `make demo`
    (libraries / "numpy.py").write_text("raise ModuleNotFoundError('No module named numpy')")
    variables = environment(PYTHONPATH=f"{libraries}:{ROOT}")
    with network.private():
        demo = subprocess.run(
            DEMO + flags, cwd=tmp_path, env=variables, capture_output=True, text=True
        )
    assert "Warning" not in demo.stderr
    assert demo.returncode == 0, demo.stderr
    assert "DIVERGED at step 8 (in sync at step 7)" in demo.stderr and f"[{cause}]" in demo.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["demo"] * ("--output=demo" in flags)
    for folder in tmp_path.iterdir():
        page = (folder / "report.html").read_text(encoding="utf-8")
        assert "Not healthy: the replicas diverged" in page and "last-good/step-6.pt" in page


def test_demo_serves_metrics_until_it_is_interrupted(tmp_path):
    flags = ["--fault=bit-flip", "--serve", "--port=0"]
    with network.private():
        demo = subprocess.Popen(DEMO + flags, env=environment(), stdout=subprocess.PIPE, text=True)
        try:
            url = next(line.split()[1] for line in demo.stdout if line.startswith("Serving"))
            samples = network.scrape(url)
        finally:
            demo.send_signal(signal.SIGTERM)
        assert demo.wait(network.PATIENCE) == 0
    assert samples.value("diverged") == samples.value("cause", cause="single_element") == 1


def test_info_runs_the_self_tests(capsys):
    assert main(["info"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "self-test passed" in lines["portable"] and "self-test passed" in lines["reference"]
    assert {"cuda", "ddpwatch"} <= lines.keys()


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["--seconds=0"], "must be above 0"),
        (["--seconds=nan"], "must be above 0"),
        (["--device=cpu,cuda:99"], "there is no device cuda:99; this machine has cpu"),
        (["--device=tpu", "--device=cpu"], "there is no device tpu"),
    ],
)
def test_selftest_names_a_bad_argument(capsys, arguments, why):
    assert main(["selftest", *arguments]) == 2 and why in capsys.readouterr().err


def test_selftest_does_not_pass_a_machine_whose_gpu_torch_cannot_use(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("ddpwatch.cli.selftest.Path", lambda _: Mock(glob=lambda _: ["nvidia0"]))
    assert main(["selftest"]) == 2 and "torch cannot use it" in capsys.readouterr().err
    assert main(["selftest", "--device", " CPU, cpu", "--seconds=0.01"]) == 0
    assert capsys.readouterr().out.count("cpu: passed") == 1


@pytest.mark.parametrize(("rounds", "code"), [(0, 2), (1, 1)])
def test_selftest_fails_a_device_that_raises_after_it_has_computed(monkeypatch, rounds, code):
    waits = Mock(side_effect=[*[None] * rounds, RuntimeError("CUDA error: illegal instruction")])
    monkeypatch.setattr("ddpwatch.fingerprints.wait_for_devices", waits)
    assert main(["selftest", "--device=cpu"]) == code


def test_help_and_reports_need_no_torch():
    code = "import sys, ddpwatch.cli.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0
