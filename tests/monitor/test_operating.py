"""What an operator sets around a job, and calls that only some ranks make."""

import copy
import os
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpwatch
from ddpwatch.core import environment
from ddpwatch.core.options import Options, resolve
from ddpwatch.outputs.reporter import StepNumbering
from tests.network import until
from tests.ranks import run_ranks
from tests.training import DDP, flip, network, sgd, train, wrapped

KUBERNETES = {
    "DDPWATCH_PORT": "tcp://10.0.0.7:9437",
    "DDPWATCH_SERVICE_HOST": "10.0.0.7",
    "DDPWATCH_SERVICE_PORT": "9437",
    "DDPWATCH_SERVICE_PORT_METRICS": "9437",
    "DDPWATCH_PORT_9437_TCP": "tcp://10.0.0.7:9437",
    "DDPWATCH_PORT_9437_TCP_PROTO": "tcp",
    "DDPWATCH_PUSHGATEWAY_PORT": "tcp://10.0.0.8:9091",
    "DDPWATCH_PUSHGATEWAY_SERVICE_HOST": "10.0.0.8",
}
CAN_BE_OFF = ("port", "address", "report_dir", "pushgateway", "textfile")


@pytest.mark.parametrize("word", ["false", "False", "OFF", "None", "no", '"false"', " off "])
def test_a_word_for_off_is_no_folder_or_host(word):
    names = (*CAN_BE_OFF, "ignore", "tolerance")
    options = resolve({}, {f"DDPWATCH_{name.upper()}": word for name in names})
    assert options == Options(**dict.fromkeys(CAN_BE_OFF))


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("on_divergence", "RAISE", "raise"),
        ("parameters_only", "Yes", True),
        ("every", "'10'", 10),
        ("port", "0", 0),
        ("port", "True", ddpwatch.DEFAULT_PORT),
        ("report_dir", "0", None),
        ("report_dir", "true", os.path.abspath("ddpwatch-reports")),
        ("start_step", "0", 0),
    ],
)
def test_a_variable_as_people_type_it(name, text, value):
    assert getattr(resolve({}, {f"DDPWATCH_{name.upper()}": text}), name) == value


def test_arguments_as_a_config_file_gives_them():
    given = {"report_dir": "false", "port": False, "on_divergence": "Warn"}
    options = resolve(given | {"start_step": torch.tensor(997), "textfile": Path("off")}, {})
    assert (options.report_dir, options.port, options.start_step) == (None, None, 997)
    assert options.textfile == os.path.abspath("off")


@pytest.mark.parametrize("name", ["PUSHGATEWAY", "TEXTFILE"])
def test_true_names_no_place(name):
    with pytest.raises(ValueError, match=f"DDPWATCH_{name} must be"):
        resolve({}, {f"DDPWATCH_{name}": "true"})


def test_what_kubernetes_injects_is_passed_over():
    assert resolve({}, KUBERNETES) == resolve({}, {})
    assert list(environment.unknown_names(["port"], KUBERNETES)) == []


def _misspelt(rank):
    os.environ.update(DDPWATCH_EVRY="1", ddpwatch_disable="1", DDPWATCH_KERNEL="Portable")
    ddpwatch.attach(*wrapped())


def test_an_unknown_variable_gets_the_nearest_name():
    first, second = run_ranks(_misspelt, 2)
    attached, every, disable = first.said
    assert "portable kernel" in attached and not second.said
    assert every.endswith(
        "DDPWATCH_EVRY is unknown and has no effect; did you mean DDPWATCH_EVERY?"
    )
    assert disable.endswith("did you mean DDPWATCH_DISABLE?")


def _disabled(rank):
    os.environ.update(DDPWATCH_DISABLE="True", DDPWATCH_EVERY="often")
    (model, optimizer), threads = wrapped(), threading.active_count()
    for _ in range(2):
        monitor = ddpwatch.attach(model, optimizer, on_divergence="raise")
    train(model.module, optimizer, 2)
    assert not optimizer._optimizer_step_pre_hooks and threading.active_count() == threads
    assert isinstance(monitor, ddpwatch.Monitor) and copy.deepcopy(monitor) is None
    if rank == 0:  # None of them is a collective.
        calls = (monitor.check, monitor.assert_synced, monitor.resync)
        assert {call().status for call in calls} == {"nothing_to_compare"}
    assert [monitor.step(), monitor.flush(), monitor.detach()] == [None] * 3
    assert (monitor.reports, monitor.first_divergence, monitor.metrics_url) == ([], None, None)
    return monitor.metrics()["ddpwatch/running"]


def test_disabled_it_does_nothing_but_log_one_line():
    first, second = run_ranks(_disabled, 2)
    assert first.said == ["ddpwatch: disabled by DDPWATCH_DISABLE, so nothing is checked"]
    assert (first.value, first.closing, second.said) == (0, [], [])


class Shadowing(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
        for name in ("parameters", "buffers", "modules", "children", "named_modules"):
            vars(self)[name] = []


def _awkward(rank):
    home = os.getcwd()
    os.mkdir(gone := f"gone-{rank}")
    os.chdir(gone)
    os.rmdir(os.path.join(home, gone))
    model = DDP(network())
    shadowing = Shadowing(model)
    monitor = ddpwatch.attach(shadowing, optimizer := sgd(model))
    bare = Shadowing(network())
    assert (
        ddpwatch.check(bare).status == ddpwatch.verify(bare, bare.state_dict()).status == "in_sync"
    )
    train(model.module, optimizer, 1)
    monitor.flush()
    os.chdir(home)
    return monitor.first_divergence.cause, monitor.resync().status


def test_shadowed_methods_and_a_deleted_working_directory():
    rank = run_ranks(_awkward, 2)[0]
    assert rank.value == ("gradients_not_reduced", "in_sync")
    assert any("cannot write the report into" in line for line in rank.said)


def _resumed(rank):
    os.environ["DDPWATCH_RUN"] = "llama-3"
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=5, start_step=997)
    train(model, optimizer, 12)
    if rank:
        flip(model.module[0].weight, (3, 4))
    train(model, optimizer, 4)
    monitor.flush()
    return monitor.first_divergence


def test_a_resumed_job_is_told_its_own_steps():
    ranks = run_ranks(_resumed, 2)
    report = ranks[1].value
    assert (report.step, report.global_step, report.last_good_global_step) == (15, 1012, 1007)
    assert (report.run, Path(report.path).name) == ("llama-3", "step-1012.json")
    assert ranks[0].said[1] == (
        "ddpwatch: replicas DIVERGED at step 1012 (first seen at step 1010; in sync at step 1007)"
    )
    assert "next    restart from a checkpoint of step 1007 or earlier\n" in ranks[0].output
    assert (
        "still differ at step 1012" in ranks[0].closing[0] and "attach," not in ranks[0].closing[0]
    )


def test_steps_that_only_the_trainer_counts_move_the_later_numbers():
    numbering = StepNumbering(100)
    for steps, trainer_step in [(1, 101), (2, 102), (2, 103), (3, 104)]:  # Its step 103 is skipped.
        numbering.note(steps, trainer_step)
    assert list(map(numbering.global_step, range(5))) == [100, 101, 102, 104, 105]
    assert numbering.global_step(2, between_steps=True) == 103
    assert StepNumbering(None).global_step(2) is None


def _one_sided(rank, name):
    os.environ["DDPWATCH_TIMEOUT"] = "2"
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer)
    functions = {
        "check": lambda: ddpwatch.check(model),
        "verify": lambda: ddpwatch.verify(model, copy.deepcopy(model.state_dict())),
    }
    monitor.flush()
    dist.barrier()
    if rank == 1:
        logs = [Path(f"output-{other}") for other in (0, 2)]
        until(lambda: any("has waited" in log.read_text() for log in logs), "the warning")
    return (functions.get(name) or getattr(monitor, name))().status


@pytest.mark.parametrize("name", ["assert_synced", "resync", "check", "verify"])
def test_a_blocking_call_says_whom_it_waits_for(name):
    ranks = run_ranks(_one_sided, 3, name)
    (line,) = (line for rank in ranks for line in rank.said if "has waited" in line)
    assert f".{name}() on rank" in line and "2 s for rank 1 to make the same call" in line
    assert [rank.value for rank in ranks] == ["in_sync"] * 3
