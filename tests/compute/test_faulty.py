"""Real ranks, one of which computes wrongly below torch, where ddpwatch cannot see how."""

import contextlib
import io
import json
import re
import socket
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpwatch
from ddpwatch.cli import main
from ddpwatch.compute import cases
from tests.compute.faulty import launch, plant, wrong_results
from tests.fsdp.jobs import fsdp1, fsdp2, registering, watched
from tests.training import adam, flip, network, sgd, train

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="no MKL")

CODE = "wrong_computation"
ON_ONE, ON_TWO, ON_THREE = {}, {}, {}


def ddp():
    return DDP(network(64))


def go_on(model, optimizer, monitor, steps):
    """As in a real job, each verdict comes before the next check."""
    for _ in range(steps):
        train(model, optimizer, 1)
        monitor.flush()


def faulty(ranks, *fault, wrap=ddp, make=adam, steps=12, at_attach=False, options=None, **more):
    def job(rank, watch):
        def begin():
            plant(*fault if rank in ranks else (), seed=rank, **more)

        model = wrap()
        begin() if at_attach else plant()
        monitor = watch(model, optimizer := make(model), every=1, **options or {})
        go_on(model, optimizer, monitor, 2)
        begin()
        go_on(model, optimizer, monitor, steps)
        return wrong_results()

    return job


ON_ONE["alone"] = faulty([0], "products", 10)
ON_ONE["alone from the start"] = faulty([0], "products", 1, at_attach=True)
ON_TWO["product"] = faulty([1], "products", 10, make=sgd)
ON_TWO["from the start"] = faulty([1], "products", 2, at_attach=True, steps=2)
ON_TWO["root"] = faulty([0], "roots", 3, wrap=fsdp2)
ON_TWO["root under FSDP1"] = faulty([0], "roots", 3, wrap=fsdp1)
ON_TWO["every rank"] = faulty([0, 1], "products", 5)
ON_TWO["no majority"] = faulty([1], "values", 500, steps=3)
ON_TWO["off"] = faulty([1], "products", 1, steps=2, options={"compute_checks": "off"})
ON_TWO["raise"] = faulty([1], "products", 3, steps=5, options={"on_divergence": "raise"})
ON_THREE["repeatable"] = faulty([2], "values", 500, wrap=fsdp2, steps=5)


def on_own_values(level):
    """Only the job's own gradients are small enough to go wrong."""

    def job(rank, watch):
        model = ddp()
        monitor = watch(model, optimizer := sgd(model, lr=1e22), every=1, compute_checks=level)
        plant(*("products", 1) if rank else (), below=1e-20)
        for _ in range(25):
            optimizer.zero_grad()
            (1e-25 * model(torch.randn(8, 6) + rank).sum()).backward()
            optimizer.step()
            monitor.flush()
        return wrong_results()

    return job


ON_TWO |= {f"own values, {level}": on_own_values(level) for level in ("basic", "full")}


@registering(ON_TWO)
def once(rank, watch):
    model = ddp()
    monitor = watch(model, optimizer := sgd(model), every=1)
    go_on(model, optimizer, monitor, 1)
    plant(*("products", 1) if rank else ())
    optimizer.step()
    plant()
    monitor.flush()
    go_on(model, optimizer, monitor, 18)


@registering(ON_THREE)
def unlike(rank, watch):
    """Rank 2's results differ in the same way each time, but so does one of its settings."""
    with torch.backends.mkldnn.flags(enabled=rank != 2, allow_tf32=None):
        return faulty([2], "values", 500, steps=3)(rank, watch)


@registering(ON_TWO)
def every_output(rank, watch):
    model, called = ddp(), []
    options = {"report_dir": "reports", "on_divergence": called.append, "start_step": 1000}
    monitor = watch(model, optimizer := sgd(model), every=1, **options)
    plant(*("products", 1) if rank else ())
    go_on(model, optimizer, monitor, 4)
    plant()
    with monitor.checkpoint("saved/step-4"):
        if rank == 0:
            Path("saved").mkdir(exist_ok=True)
            torch.save([model.state_dict(), optimizer.state_dict()], "saved/step-4")
    dist.barrier()
    good, blocking = ddpwatch.last_good_checkpoint("saved"), monitor.assert_synced()
    flip(model.module[0].weight, (0, 0)) if rank else None
    go_on(model, optimizer, monitor, 1)
    files = {path.name: json.loads(path.read_text()) for path in Path("reports").glob("*.json")}
    return called, files, good, blocking, printed("report", called[0].path)


@registering(ON_TWO)
def recorded(rank, watch):
    model = ddp()
    monitor = watch(model, optimizer := sgd(model), every=1, report_dir="recorded")
    go_on(model, optimizer, monitor, 3)
    plant(*("products", 1) if rank else ())
    go_on(model, optimizer, monitor, 4)
    plant()
    monitor.detach()
    return {path.name: path.read_bytes() for path in Path("recorded").glob("[!.]*") if not rank}


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(list(arguments)), output.getvalue()


def run_table(rank, table):
    found = {}
    for name, job in globals()[table].items():
        found[name] = watched(job)
        plant()
    return found


def run_selftests(rank):
    found = {}
    for kind in (None, "products", "roots"):
        plant(kind, 2)
        found[kind] = printed("selftest", "--seconds", "0.1")
    run = cases.Cases.run

    def run_on_one_of_three(self, *arguments):
        plant(*("values", 500) if self.device.index == 1 else ())
        run(self, *arguments)

    devices = [torch.device("cpu", index) for index in range(3)]
    with mock.patch.object(cases.Cases, "run", run_on_one_of_three):
        for count in (2, 3):
            with mock.patch(
                "ddpwatch.compute.selftest.local_devices", return_value=devices[:count]
            ):
                found[count] = printed("selftest", "--seconds", "0.01")
    return found


@pytest.fixture(scope="module")
def found():
    tables = [("run_table", n, t) for n, t in enumerate(["ON_ONE", "ON_TWO", "ON_THREE"], 1)]
    runs = launch(__name__, *tables, ("run_selftests", 1))
    return {name: [rank[name] for rank in ranks] for ranks in runs for name in ranks[0]}


@pytest.mark.parametrize(
    ("name", "rank", "operators", "majority"),
    [
        ("alone", 0, "addmm mm attention", 0),
        ("product", 1, "addmm mm attention", 0),
        ("from the start", 1, "addmm mm attention", 0),
        ("raise", 1, "addmm mm attention", 0),
        ("root", 0, "Adam's update", 0),
        ("root under FSDP1", 0, "Adam's update", 0),
        ("repeatable", 2, "addmm mm attention", 2),
        ("own values, full", 1, "aten::mm", 0),
    ],
)
def test_the_device_is_named_on_every_rank(found, name, rank, operators, majority):
    for outcome in found[name]:
        last = outcome.reports[-1]
        (wrong,) = last.wrong_computations
        assert (wrong.rank, wrong.dtype, wrong.majority) == (rank, "float32", majority)
        assert wrong.operator in operators and 1 < wrong.failures < wrong.computations
        assert [each["rank"] for each in last.suspect_devices] == [rank]
        assert CODE in last.warning_codes and not last.healthy
        assert outcome.first is None and not outcome.errors
    assert found[name][0].text.count(f"[{CODE}]") == 1


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("once", "This is not confirmed"),
        ("every rank", "no longer testing the devices with"),
        ("alone from the start", "no longer testing the devices with"),
        ("no majority", "no majority tells which is right"),
        ("unlike", None),
        ("off", None),
        ("own values, basic", None),
    ],
)
def test_less_than_proof_pages_nobody(found, name, says):
    outcome = found[name][0]
    assert found[name][-1].value != 0, "the fault was not planted"
    assert not any(each.fault or each.suspect_devices for each in outcome.final_reports)
    assert CODE not in outcome.text and not outcome.metrics[f"ddpwatch/warning/{CODE}"]
    assert says in outcome.text if says else len(outcome.log) == 2, outcome.text
    assert bool(outcome.metrics["ddpwatch/computations_checked_total"]) == (name != "off")
    if len(found[name]) > 1:
        assert outcome.log[-1].endswith("and no device was confirmed") == bool(says)


def test_all_ranks_look_harder_for_a_while_after_a_failure(found):
    counts = [each.computations_checked for each in found["once"][0].reports]
    rounds = [(after - before) / 18 for before, after in zip([0, *counts], counts, strict=False)]
    assert rounds == [4, 1, 1, *[16] * 16, 1, 1]


def test_it_reaches_every_output_but_dates_nothing(found):
    outcome = found["every_output"][0]
    (announced, diverged), files, good, blocking, (code, listing) = outcome.value
    assert [report.fault for report in found["every_output"][1].value[0]] == [CODE, "divergence"]
    assert (announced.safe_step, announced.healthy) == (None, False)
    assert files.keys() == {"step-1002.json", "step-1005.json"}
    assert ddpwatch.Report.from_dict(files["step-1002.json"]) == announced
    assert (good.name, blocking.status, blocking.healthy) == ("step-4", "in_sync", False)
    assert code == 0 and listing.startswith(str(announced)) and str(announced) in outcome.log
    where = f"rank 1 ({socket.gethostname()}, cpu)"
    assert re.sub(r"(add)?mm in float32 of shape [\d x]+|\d+ of \d+", "_", words(announced)) == (
        f"ddpwatch: WRONG COMPUTATION on {where}, confirmed at step 1002 [wrong_computation] "
        f"found _ computations failed on {where}, the first at step 1001. Most often, _did not "
        "repeat its result. fix Restart the job without this device, and run `ddpwatch selftest` "
        "and the vendor's diagnostics on its host. next Its wrong results may be in every rank's "
        "weights, from any earlier step. No checkpoint is known to be free of them: choose "
        f"one by the loss, or from before the job used this device. report {announced.path}"
    )
    assert f"Restart without {where}. next any checkpoint may hold the wrong" in words(diverged)
    assert outcome.log[-1].startswith(f"ddpwatch: wrong computations on {where}; ")
    assert outcome.metrics[f"ddpwatch/warning/{CODE}"] == 1
    assert outcome.metrics["ddpwatch/incidents_total"] == 1


def test_the_page_names_the_device_and_no_checkpoint(found, tmp_path):
    from tests.browser import PHONE, chromium, first_screen, opened  # The ranks import this file.

    (folder := tmp_path / "device").mkdir()
    for name, data in found["recorded"][0].value.items():
        (folder / name).write_bytes(data)
    with chromium() as browser, opened(browser, folder, PHONE) as page:
        headline, since, why, device, restart = first_screen(page).values()
    assert (headline, since) == ("Not healthy: a device computes wrongly", "Step 4 or earlier")
    assert "computations failed on rank 1" in why
    assert device == f"Rank 1 on {socket.gethostname()}, cpu"
    assert restart == "No checkpoint is known to be safe"


@pytest.mark.parametrize("name", ["product", "alone"])
def test_the_closing_line_gives_no_step_to_restart_from(found, name):
    line = found[name][0].log[-1]
    assert line.startswith("ddpwatch: wrong computations on rank ")
    assert not any(each in line for each in ("restart", "in sync", "ended"))


def words(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize(
    ("name", "code", "pattern"),
    [
        (None, 0, r"cpu: passed \d.*no like device"),
        ("products", 1, r"cpu: FAILED in .*mm in float32 of shape .* did not repeat"),
        ("roots", 1, r"cpu: FAILED in .*Adam's update in float32"),
        (2, 1, r"cpu:0: FAILED.*on a like device.*cpu:1: FAILED"),
        (3, 1, r"cpu:0: passed \d+ computations\ncpu:1: FAILED.*on 2 like devices\ncpu:2: passed"),
    ],
)
def test_selftest(found, name, code, pattern):
    ((exit_code, output),) = found[name]
    assert exit_code == code and re.search(pattern, output, re.DOTALL), output
