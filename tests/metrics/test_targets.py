"""Output to a real Pushgateway, and to a textfile that a real node_exporter reads."""

import base64
import re
import socket

import pytest

from ddpwatch.outputs.metrics import exporter, targets
from tests.metrics import servers, states
from tests.network import PATIENCE, Samples, free_port, scrape, until


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(targets, "ROUTINE_SECONDS", 0.05)
    monkeypatch.setattr(exporter, "CLOSE_SECONDS", PATIENCE)


@pytest.fixture(params=["pushgateway", "textfile"])
def target(request, private_network, tmp_path):
    """Options that send there, and a function that scrapes it."""
    if request.param == "pushgateway":
        with servers.pushgateway(tmp_path) as address:
            yield (
                {"port": None, "pushgateway": address},
                lambda: scrape(f"http://{address}/metrics"),
            )
    else:
        with servers.node_exporter(tmp_path) as address:
            options = {"port": None, "textfile": tmp_path / "job.prom"}
            yield options, lambda: scrape(f"http://{address}/metrics")


def test_a_job_from_attach_to_exit(target, watch, said, monkeypatch):
    options, read = target
    run = 'sweep/7 "é"'
    monkeypatch.setenv("DDPWATCH_RUN", run)
    watched = watch(states.checked(), **options)
    until(lambda: read().value("running", run=run), "the first export")
    assert read().value("diverged") == 0
    watched.become(states.diverged(states.AWKWARD_NAME))
    until(lambda: read().value("diverged"), "the divergence")
    assert read().value("tensor_drift_ratio", tensor=states.AWKWARD_LABEL) == 0.0024
    watched.state = states.checked()
    watched.close()
    assert read().value("running") == 0
    assert read().named("tensor_drift_ratio") == []
    assert said() == []


def test_two_monitors_do_not_overwrite_each_other(target, watch):
    options, read = target
    for watched in (watch(states.checked(), **options), watch(states.diverged(), **options)):
        watched.close()
    assert [read().value("diverged", monitor=label) for label in ("", "2")] == [0, 1]


def test_a_restart_does_not_overwrite_the_run_that_diverged(watch, tmp_path):
    with servers.pushgateway(tmp_path) as address:
        for state in (states.diverged(), states.checked()):
            watch(state, port=None, pushgateway=address).close()
        samples = scrape(f"http://{address}/metrics").named("diverged", job="ddpwatch")
    assert sorted(sample.value for sample in samples) == [0, 1]
    assert {sample.labels["instance"] for sample in samples} == {socket.gethostname()}


def test_a_run_is_named_after_its_slurm_job(monkeypatch):
    monkeypatch.delenv("DDPWATCH_RUN", raising=False)
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    assert re.fullmatch("slurm-4711-[0-9a-f]{6}", targets.run_name())


def test_a_stalled_job_goes_on_exporting(watch, tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "HEARTBEAT_SECONDS", 0.05)
    path = tmp_path / "job.prom"
    watch(states.checked(), port=None, textfile=path)

    def exported_at():
        return Samples(path.read_text()).value("export_timestamp_seconds")

    first = until(exported_at, "the first export")
    assert until(lambda: max(exported_at() - first, 0), "a later one") > 0


def test_checks_at_every_step_do_not_each_cost_a_push(watch, monkeypatch):
    monkeypatch.setattr(exporter, "ROUTINE_SECONDS", PATIENCE)
    monkeypatch.setattr(targets, "HEARTBEAT_SECONDS", PATIENCE)
    with servers.recorder() as (url, pushes):
        watched = watch(states.checked(), port=None, pushgateway=url)
        until(lambda: pushes, "the first push")
        for step in range(500):
            watched.become(states.checked(step=step))
        watched.become(states.diverged())
        until(lambda: pushes[1:], "the urgent push")
        assert [Samples(body.decode()).value("diverged") for _, body in pushes] == [0, 1]
        watched.close()


def test_a_pushgateway_that_comes_back_gets_the_news(watch, said, tmp_path):
    port = free_port()
    watched = watch(states.diverged(), port=None, pushgateway=f"127.0.0.1:{port}")
    until(lambda: watched.faults >= 3, "some retries")
    with servers.pushgateway(tmp_path, port) as address:
        until(lambda: scrape(f"http://{address}/metrics").value("diverged"), "the push")
        watched.close()
    [line] = said()
    assert f"cannot push metrics to http://127.0.0.1:{port}, and will keep trying" in line


def test_a_folder_that_appears_gets_the_textfile_and_nothing_else(watch, said, tmp_path):
    path = tmp_path / "later" / "job.prom"
    watched = watch(states.checked(), port=None, textfile=path)
    until(lambda: watched.faults >= 3, "some retries")
    path.parent.mkdir()
    watched.close()
    assert list(path.parent.iterdir()) == [path]
    [line] = said()
    assert f"cannot write metrics to {path}, and will keep trying" in line


def test_a_textfile_that_node_exporter_would_pass_over_is_pointed_out(watch, tmp_path):
    watched = watch(states.checked(), port=None, textfile=tmp_path / "job.txt")
    assert watched.exporter.describe().endswith("job.txt (node_exporter reads only *.prom)")


def test_a_password_is_sent_but_never_logged(watch, said):
    with servers.recorder() as (url, pushes):
        watched = watch(states.checked(), pushgateway=url.replace("//", "//team:s%40cret@"))
        [(headers, _), *_] = until(lambda: pushes, "a push")
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'team:s@cret').decode()}"
    description = watched.exporter.describe()
    watched.close()
    assert url in description and url in said()[0]
    assert "cret" not in description + "".join(said())
