"""From a flipped bit in a training job to Prometheus, Alertmanager and a webhook."""

import re
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.metrics.jobs import SCRIPT
from tests.metrics.servers import Stack, promtool
from tests.network import fetch, scrape, until

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_gpt2.py"
UNEVEN = Path(__file__).with_name("uneven_job.py")


def wait_until_seen_healthy(stack, job, label: str, value: str) -> None:
    selector = f'{{{label}="{value}"}}'
    checked = f"ddpwatch_last_good_step{selector} > 1"
    job.until(lambda: stack.values(checked), "Prometheus to see steps in sync")
    assert stack.values(f"max_over_time(ddpwatch_diverged{selector}[1h])") == [0]
    assert stack.notifications(**{label: value}) == []


def assert_paged(stack, **labels: str) -> None:
    [alert, *_] = until(lambda: stack.notifications(**labels), "the notification")
    assert alert["status"] == "firing"
    assert alert["labels"]["alertname"] == "DdpwatchDiverged"
    assert alert["labels"]["severity"] == "critical"
    description = alert["annotations"]["description"]
    lines = (
        r"Cause: single_element\nFirst seen at step: (\d+)\nRestart from .* step (\d+) or earlier"
    )
    seen, safe = map(int, re.match(lines, description).groups())
    assert safe < seen and "\nTensor: 0.weight[3, 5], drift " in description
    assert "Rank: 0 on {0}\nRank: 1 on {0}\n".format(socket.gethostname()) in description
    assert Path(re.search("\nReport: (.*)\n", description)[1]).is_file()
    link = urlsplit(alert["annotations"]["runbook"])
    assert (link.scheme, link.port) == ("http", int(stack.address.rpartition(":")[2]))
    assert f'<h2 id="{link.fragment}">' in fetch(f"http://127.0.0.1:{link.port}{link.path}")


def test_a_flipped_bit_reaches_the_webhook_with_warn(stack, launch):
    port = stack.ports.pop()
    job = launch(port=port, on_divergence="warn")
    wait_until_seen_healthy(stack, job, "instance", f"127.0.0.1:{port}")
    job.tell("flip")
    assert_paged(stack, instance=f"127.0.0.1:{port}")
    assert promtool("check", "metrics", stdin=scrape(f"http://127.0.0.1:{port}/metrics").text) == ""
    job.tell("stop")
    assert job.wait() == {0}


def test_a_rank_that_stops_stepping_reaches_the_webhook(stack, launch):
    port = stack.ports.pop()
    job, instance = launch(port=port, on_divergence="raise"), f"127.0.0.1:{port}"
    wait_until_seen_healthy(stack, job, "instance", instance)
    job.tell("skip")
    [alert, *_] = job.until(lambda: stack.notifications(instance=instance), "the notification")
    labels = [alert["labels"][name] for name in ("alertname", "code", "severity")]
    assert (alert["status"], labels) == (
        "firing",
        ["DdpwatchWarning", "rank_not_stepping", "warning"],
    )
    assert alert["annotations"]["summary"] == f"rank_not_stepping in {instance}"
    job.tell("stop")
    assert job.wait() == {0}
    assert job.output.count("[rank_not_stepping]") == 1


def raise_and_page(stack, launch, **options) -> None:
    """torchrun ends all ranks when the first one fails, so none may raise before the scrape."""
    port = stack.ports.pop()
    job = launch(torchrun=True, port=port, on_divergence="raise", **options)
    wait_until_seen_healthy(stack, job, "instance", f"127.0.0.1:{port}")
    job.tell("flip")
    assert job.wait() == {1}
    assert "DivergenceError" in job.output
    assert_paged(stack, instance=f"127.0.0.1:{port}")


def test_a_flipped_bit_reaches_the_webhook_with_raise(stack, launch):
    raise_and_page(stack, launch)


@pytest.mark.extended
def test_a_job_that_raises_waits_for_a_scrape_that_is_further_off_than_its_timeout(
    launch, tmp_path_factory
):
    with Stack() as slow:
        raise_and_page(slow.start(tmp_path_factory.mktemp("slow"), "10s"), launch, timeout=3)


def test_a_failed_resume_reaches_the_webhook_before_the_job_dies(stack, launch):
    instance = f"127.0.0.1:{(port := stack.ports.pop())}"
    job = launch(SCRIPT, "--resume", port=port, on_divergence="raise")
    passing = f'ddpwatch_failed_resume{{instance="{instance}"}} == 0'
    job.until(lambda: stack.values(passing), "a scrape")
    job.tell("load")
    assert job.wait() == {1}
    assert job.output.count("DivergenceError: ddpwatch: the resume FAILED") == 2
    [alert, *others] = until(lambda: stack.notifications(instance=instance), "the notification")
    assert {each["labels"]["alertname"] for each in (alert, *others)} == {"DdpwatchResumeFailed"}
    assert (alert["status"], alert["labels"]["severity"]) == ("firing", "critical")
    kept = job.folder / "ddpwatch-last-good" / "first.pt"
    assert f"Last good checkpoint: {kept}\n" in alert["annotations"]["description"]


def test_a_job_that_cannot_be_scraped_pages_through_the_pushgateway(stack, launch):
    options = {"port": "off", "pushgateway": stack.pushgateway, "run": "raises"}
    job = launch(torchrun=True, on_divergence="raise", **options)
    job.tell("flip")
    assert job.wait() == {1}
    assert_paged(stack, run="raises", instance=socket.gethostname())


def test_a_job_that_ends_normally_pages_nobody(stack, launch):
    """test_rules.py follows such jobs for another hour."""
    port, path = stack.ports.pop(), stack.textfiles / "ends.prom"
    job = launch(torchrun=True, port=port, pushgateway=stack.pushgateway, textfile=path, run="ends")
    wait_until_seen_healthy(stack, job, "instance", f"127.0.0.1:{port}")
    job.finishes_unharmed()
    until(lambda: stack.values('ddpwatch_running{run="ends"}') == [0, 0], "its last words")
    until(lambda: stack.values(f'up{{instance="127.0.0.1:{port}"}} == 0'), "a failed scrape")
    stack.rules_have_run()
    assert stack.query(f'ALERTS{{run="ends"}} or ALERTS{{instance="127.0.0.1:{port}"}}') == []
    assert (
        stack.notifications(run="ends") == stack.notifications(instance=f"127.0.0.1:{port}") == []
    )


def test_ranks_under_join_page_nobody(stack, launch):
    """No alert is even pending, so none would fire if a rank waited for longer."""
    port = stack.ports.pop()
    instance = f"127.0.0.1:{port}"
    of_job = f'{{instance="{instance}"}}'
    job = launch(UNEVEN, port=port)
    wait_until_seen_healthy(stack, job, "instance", instance)
    for rank in (1, 0):
        job.tell(f"join-{rank}")
        job.until(lambda: stack.values(f"ddpwatch_idle_ranks{of_job} == 1"), "a rank to join")
        stack.rules_have_run()
        [step] = stack.values(f"ddpwatch_last_check_step{of_job}")
        job.tell(f"resume-{rank}")
        in_sync = f"ddpwatch_last_good_step{of_job} > {step}"
        job.until(lambda in_sync=in_sync: stack.values(in_sync), "the next epoch")
    job.tell("stop")
    assert job.wait() == {0}
    assert stack.values(f"max_over_time(ddpwatch_missing_ranks{of_job}[1h])") == [0]
    assert stack.query(f"count_over_time(ALERTS{of_job}[1h])") == []


def finetune(stack, launch, *arguments: str) -> None:
    port = stack.ports.pop()
    instance = f"127.0.0.1:{port}"
    job = launch(EXAMPLE, *arguments, "--steps=1000000", "--flip-file=flip", port=port)
    wait_until_seen_healthy(stack, job, "instance", instance)
    job.tell("flip")
    job.until(lambda: stack.values(f'ddpwatch_diverged{{instance="{instance}"}} == 1'), "the alarm")
    [(labels, drift)] = stack.query(f'ddpwatch_tensor_drift_ratio{{instance="{instance}"}}')
    assert (labels["tensor"], labels["element"]) == ("transformer.h.1.mlp.c_fc.weight", "[3, 5]")
    assert 0 < drift < 0.01
    assert stack.values(f'ddpwatch_cause{{instance="{instance}", cause="single_element"}}') == [1]
    assert stack.values(f'ddpwatch_coverage_ratio{{instance="{instance}"}}') == [1]


def test_fine_tuning_a_small_model_offline(stack, launch):
    pytest.importorskip("transformers")
    finetune(stack, launch, "--tiny")


@pytest.mark.extended
def test_fine_tuning_distilgpt2(stack, launch, outside):
    hub = pytest.importorskip("huggingface_hub")
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    folder = outside(hub.snapshot_download, "distilbert/distilgpt2", allow_patterns=files)
    finetune(stack, launch, f"--model={folder}", "--every=2")
