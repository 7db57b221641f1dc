"""The bounded wait for the news to get out, before a raise or an exit."""

import dataclasses
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from ddpwatch.outputs.metrics import exporter
from tests.metrics import servers, states
from tests.network import AS_PROMETHEUS, PATIENCE, Samples, scrape, until

FOREVER = 3 * PATIENCE


@pytest.fixture
def background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def still_waiting(future) -> bool:
    return not wait([future], timeout=0.3).done


def test_it_waits_until_prometheus_has_seen_the_divergence(watch, background, said):
    watched = watch(states.checked())
    scrape(watched.url, AS_PROMETHEUS)
    watched.become(states.diverged())
    delivery = background(watched.exporter.deliver, FOREVER)
    assert still_waiting(delivery)
    scrape(watched.url)  # Someone's curl raises no alert.
    assert still_waiting(delivery)
    assert scrape(watched.url, AS_PROMETHEUS).value("diverged") == 1
    delivery.result(PATIENCE)
    assert said() == []


def test_a_scraper_of_another_make_counts_where_there_is_no_prometheus(watch, background):
    watched = watch(states.checked())
    scrape(watched.url)
    watched.become(states.diverged())
    delivery = background(watched.exporter.deliver, FOREVER)
    assert still_waiting(delivery)
    scrape(watched.url)
    delivery.result(PATIENCE)


def test_a_scrape_of_an_earlier_incident_does_not_count(watch, background):
    watched = watch(states.diverged())
    scrape(watched.url, AS_PROMETHEUS)
    watched.become(dataclasses.replace(watched.state, faults=2))
    delivery = background(watched.exporter.deliver, FOREVER)
    assert still_waiting(delivery)
    scrape(watched.url, AS_PROMETHEUS)
    delivery.result(PATIENCE)


def test_it_gives_up_and_says_so_when_the_scraper_stays_away(watch, said):
    watched = watch(states.checked())
    scrape(watched.url, AS_PROMETHEUS)
    watched.become(states.diverged())
    watched.exporter.deliver(0.1)
    [line] = said()
    assert f"nobody scraped {watched.url} within 0.1 s, so no alert may fire" in line


@pytest.mark.parametrize("port", [0, None])
def test_a_user_without_prometheus_is_not_kept_waiting(watch, background, said, port):
    watched = watch(states.diverged(), port=port)
    background(watched.exporter.deliver, FOREVER).result(PATIENCE)
    assert said() == []


def test_the_push_has_arrived_when_it_returns(watch, tmp_path):
    with servers.pushgateway(tmp_path) as gateway:
        watched = watch(states.checked(), pushgateway=gateway)
        watched.state = states.diverged()
        watched.exporter.deliver(PATIENCE)
        assert scrape(f"http://{gateway}/metrics").value("diverged") == 1
        watched.close()


def test_a_pushgateway_that_hangs_holds_up_nothing(watch, background, said, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter.targets, "PUSH_TIMEOUT", FOREVER)
    monkeypatch.setattr(exporter, "CLOSE_SECONDS", 0.2)
    path = tmp_path / "job.prom"
    with socket.create_server(("127.0.0.1", 0)) as mute:
        gateway = f"127.0.0.1:{mute.getsockname()[1]}"
        watched = watch(states.checked(), pushgateway=gateway, textfile=path)
        background(watched.become, states.diverged()).result(PATIENCE)
        background(watched.exporter.deliver, 0.2).result(PATIENCE)
        until(lambda: Samples(path.read_text()).value("diverged"), "the textfile")
        background(watched.close).result(PATIENCE)
        assert f"cannot push metrics to http://{gateway}" in said()[0]
    until(lambda: watched.faults >= 3, "the pushes to fail")


def test_closing_gives_a_last_divergence_the_chance_of_a_scrape(watch, background, monkeypatch):
    monkeypatch.setattr(exporter, "CLOSE_SECONDS", FOREVER)
    watched = watch(states.checked())
    scrape(watched.url, AS_PROMETHEUS)
    watched.become(states.diverged())
    closing = background(watched.close)
    assert still_waiting(closing)
    assert scrape(watched.url, AS_PROMETHEUS).value("diverged") == 1
    closing.result(PATIENCE)


def test_closing_a_healthy_job_waits_for_nobody(watch, background, monkeypatch):
    monkeypatch.setattr(exporter, "CLOSE_SECONDS", FOREVER)
    watched = watch(states.checked())
    scrape(watched.url, AS_PROMETHEUS)
    background(watched.close).result(PATIENCE)
    assert watched.exporter.url is None
