"""The manuals agree with the code."""

import json
import re
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

from ddpwatch import alerting
from ddpwatch.core.report import Cause
from ddpwatch.core.warnings import WarningCode
from ddpwatch.outputs.metrics.catalogue import FAMILIES
from tests.metrics.servers import program, promtool
from tests.network import until
from tools import runbook

DOCS = Path(__file__).parents[2] / "docs"
PAGES = sorted(path.name for path in DOCS.glob("*.md"))
METRICS = {f"ddpwatch_{family.name}": ",".join(family.labels) for family in FAMILIES}


def page(name: str) -> str:
    return (DOCS / name).read_text(encoding="utf-8")


def test_the_reference_lists_every_metric_with_its_labels():
    assert (
        dict(re.findall(r"^\| `(ddpwatch_\w+){?([\w,]*)}?` ", page("alerting.md"), re.M)) == METRICS
    )


@pytest.mark.parametrize("name", [*PAGES, *alerting.FILES])
def test_no_unknown_metric_is_named(name):
    text = page(name) if name.endswith(".md") else alerting.read(name).decode()
    assert set(re.findall(r"\bddpwatch_[a-z_]*[a-z]\b", text)) <= set(METRICS)


def test_every_alert_has_a_runbook_section_and_its_severity_in_the_manual():
    [group] = yaml.safe_load(alerting.read("rules.yml"))["groups"]
    rules = {rule["alert"]: rule for rule in group["rules"] if "alert" in rule}
    assert re.findall("^## (.*)", page("runbook.md"), re.M) == list(rules)
    for name, rule in rules.items():
        link = f"runbook.md#{name.lower()}"
        assert rule["annotations"]["runbook"] == f"{alerting.RUNBOOK_URL}#{name.lower()}"
        assert f"({link}) | {rule['labels']['severity']} |" in page("alerting.md")


def test_the_shipped_runbook_is_that_of_the_docs_and_its_links_stay_within_it():
    html = alerting.read("runbook.html").decode()
    assert html == runbook.page(), "run: python -m tools.runbook > ddpwatch/alerting/runbook.html"
    anchors = {f"#{each}" for each in re.findall(r' id="(.*?)"', html)}
    assert set(re.findall(r'<a href="(.*?)"', html)) <= anchors
    assert set(re.findall(r"runbook\.html(#\w+)", alerting.read("rules.yml").decode())) <= anchors


@pytest.mark.parametrize("code", WarningCode)
def test_every_code_is_explained_and_has_an_action(code):
    assert f"\n## `{code}`\n" in page("warnings.md")
    assert f"(warnings.md#{code})" in page("runbook.md")


def test_the_causes_are_explained_in_their_order_of_precedence():
    assert re.findall("^## `(.*)`", page("causes.md"), re.M) == list(Cause)


def block(language: str, holding: str) -> str:
    blocks = re.findall(f"```{language}\n(.*?)```", page("alerting.md"), re.S)
    [found] = [each for each in blocks if holding in each]
    return found


def discovered(config: str, folder: Path) -> list[dict[str, str]]:
    """The labels of the targets that Prometheus would scrape. It contacts none of them."""
    (folder / "config.yml").write_text(config)
    command = ("check", "service-discovery", "--timeout=500ms", folder / "config.yml", "ddpwatch")
    listing = re.compile(r"^\[$.*^\]", re.M | re.S)  # Its log comes along.
    targets = json.loads(until(lambda: listing.search(promtool(*command)), "targets")[0])
    return [target["labels"] for target in targets if target["labels"]]


def test_the_kubernetes_config_keeps_the_named_port_of_running_pods(tmp_path):
    def pod(name, port, phase):
        facts = {"namespace": "ml", "pod_name": name, "pod_phase": phase}
        facts["pod_container_port_name"] = port
        labels = {f"__meta_kubernetes_{key}": value for key, value in facts.items()}
        return {"targets": ["127.0.0.1:9437"], "labels": labels}

    config = yaml.safe_load(block("yaml", "kubernetes_sd_configs"))
    [job] = config["scrape_configs"]
    del job["kubernetes_sd_configs"]  # It needs a cluster, and Debian builds without it.
    job["static_configs"] = [
        pod("train-0", "ddpwatch", "Running"),
        pod("done-0", "ddpwatch", "Succeeded"),
        pod("web", "http", "Running"),
    ]
    assert [t["instance"] for t in discovered(yaml.safe_dump(config), tmp_path)] == ["ml/train-0"]


def test_the_slurm_script_announces_its_job_while_it_runs(tmp_path):
    shared = "/shared/ddpwatch-targets"
    stand_in = 'SLURM_JOB_ID=4711; srun() { cp "$target" copy; }\n'
    script = stand_in + block("sh", shared).replace(shared, ".")
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]
    (tmp_path / "copy").rename(tmp_path / "4711.json")
    [target] = discovered(block("yaml", shared).replace(shared, str(tmp_path)), tmp_path)
    assert (target["instance"], target["run"]) == (f"{socket.gethostname()}:65411", "4711")


@pytest.mark.parametrize(("job", "receiver"), [("ddpwatch", "null"), ("kubelet", "people")])
def test_the_route_drops_target_down_only_for_the_pod_monitors_job(tmp_path, job, receiver):
    [endpoint] = yaml.safe_load(block("yaml", "PodMonitor"))["spec"]["podMetricsEndpoints"]
    assert {"targetLabel": "job", "replacement": "ddpwatch"} in endpoint["relabelings"]
    route = {"receiver": "people", **yaml.safe_load(block("yaml", "TargetDown"))}
    config = {"route": route, "receivers": [{"name": "people"}, {"name": "null"}]}
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    command = [program("amtool"), "config", "routes", "test", "--config.file=config.yml"]
    command += ["alertname=TargetDown", f"job={job}"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == receiver
