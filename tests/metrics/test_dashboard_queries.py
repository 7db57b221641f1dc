"""Every query of the dashboard against a real Prometheus that watches a small cluster."""

import contextlib
import dataclasses
import json
import os
import re
import socket
import string
import subprocess
import time
from pathlib import Path

import pytest
from prometheus_client import generate_latest

from ddpwatch import alerting
from ddpwatch.core.context import Stage
from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.report import Status
from ddpwatch.outputs.metrics.catalogue import registry_of
from tests.metrics import states
from tests.metrics.servers import program
from tests.metrics.watched import Watched
from tests.network import until
from tools.dashboard import queries

BOARD = json.loads(alerting.read("dashboard.json"))
PANELS = {panel["title"]: panel for panel in BOARD["panels"]}
HOST = socket.gethostname()


@pytest.fixture(scope="module")
def cluster(stack):
    """Maps what has happened to each job to its name on the dashboard."""
    names = {}
    with contextlib.ExitStack() as jobs, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")

        def start(story, state, **options):
            patch.setenv("DDPWATCH_RUN", story)
            options = {"port": None, **options} if options else {"port": stack.ports.pop()}
            job = jobs.enter_context(contextlib.closing(Watched(state, **options)))
            if options["port"]:
                where = f"127.0.0.1:{options['port']} "
            else:
                where = f"{HOST if 'pushgateway' in options else stack.node_exporter} {story}"
            names[story] = f"{where}#{len(names) + 1}" if names else where.strip()
            return job

        push = {"pushgateway": stack.pushgateway}
        raised = start("raised", states.diverged(states.AWKWARD_NAME))
        healthy = start("healthy", states.checked())
        finished = start("finished", states.checked())
        start("missing", states.checked(unresponsive_ranks=ranks_of([2])))
        start("stalled", states.checked(time=time.time() - 3600))
        start("warned", states.checked(warning_codes=("rounding_noise",)))
        start("repaired", dataclasses.replace(states.checked(), incidents=2))
        start("nan", states.checked(non_finite_tensors=1, non_finite=("bias",)), **push)
        start("device", states.faulty_device(), **push)
        alone = states.checked(status=Status.NOTHING_TO_COMPARE, compared_bytes=0, coverage=0.0)
        start("alone", alone, textfile=stack.textfiles / "alone.prom")
        start("pushed-and-finished", states.checked(), **push).close()

        # What a job that was killed last week has left behind.
        ancient = generate_latest(registry_of([({"run": "ancient"}, states.diverged())])).decode()
        ancient = re.sub(r"(timestamp_seconds{.*}) .*", rf"\1 {time.time() - 7 * 86_400}", ancient)
        (stack.textfiles / "ancient.prom").write_text(ancient)

        twice = "count(count_over_time(ddpwatch_running[1h]) > 1)"
        until(lambda: stack.values(twice) == [len(names) + 1], "two scrapes of every job")
        healthy.diagnostics.count(Stage.EXCHANGE)
        raised.close()
        finished.close()
        left = [len(names) - 1]
        until(lambda: stack.values("count(ddpwatch_running)") == left, "two jobs to vanish")
        until(lambda: stack.values("ddpwatch_errors_total > 0"), "the fault")
        seen = time.time()
        until(lambda: stack.values(f"timestamp(ddpwatch_errors_total) > {seen + 1}"), "a while")
        yield names


def expand(text: str, **chosen: str) -> str:
    variables = {v["name"]: v["allValue"] for v in BOARD["templating"]["list"] if "allValue" in v}
    times = {"__range": "1h", "__range_s": "3600", "__interval": "1s", "__rate_interval": "10m"}
    return string.Template(text).safe_substitute(variables | times | chosen)


def results(stack, title: str, **chosen: str) -> list[list[dict]]:
    """Prometheus's answer to each of a panel's queries, asked as Grafana asks."""
    end = time.time()
    span = {"start": end - 600, "end": end, "step": "500ms"}
    return [
        stack.api(
            *(["query"] if target["instant"] else ["query_range"]),
            query=expand(target["expr"], **chosen),
            **({} if target["instant"] else span),
        )["result"]
        for target in PANELS[title]["targets"]
    ]


def rows(result: list[dict], *labels: str) -> dict:
    """Maps each series' labels to its last value."""
    found = {}
    for series in result:
        key = tuple(series["metric"].get(label) for label in labels)
        last = series.get("value") or series["values"][-1]
        found[key[0] if len(key) == 1 else key] = float(last[1])
    assert len(found) == len(result)
    return found


@pytest.mark.parametrize("title", PANELS)
def test_every_query_answers_with_the_labels_that_its_panel_shows(stack, cluster, title):
    panel, answers = PANELS[title], results(stack, title)
    for target, result in zip(panel["targets"], answers, strict=True):
        assert result, target["expr"]
        legend = re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
        assert all(series["metric"].keys() >= set(legend) for series in result)
    assert "ancient" not in json.dumps(answers)
    if panel["type"] == "table":
        shown = panel["transformations"][-1]["options"]["renameByName"]
        labels = {label for result in answers for series in result for label in series["metric"]}
        assert labels == {name for name in shown if not name.startswith("Value")}


def test_many_jobs_have_one_row_each(stack, cluster):
    status, incidents, *others = results(stack, "Jobs")
    assert rows(status, "name", "cause") == {
        (cluster["raised"], "single_element"): queries.DIVERGED,
        (cluster["healthy"], "-"): queries.IN_SYNC,
        (cluster["finished"], "-"): queries.ENDED,
        (cluster["missing"], "-"): queries.RANKS_MISSING,
        (cluster["stalled"], "-"): queries.STALLED,
        (cluster["warned"], "-"): queries.WARNED,
        (cluster["repaired"], "-"): queries.IN_SYNC,
        (cluster["nan"], "-"): queries.NON_FINITE,
        (cluster["device"], "-"): queries.WRONG_COMPUTATION,
        (cluster["alone"], "-"): queries.NOT_COMPARED,
        (cluster["pushed-and-finished"], "-"): queries.ENDED,
    }
    counted = {name: count for name, count in rows(incidents, "name").items() if count}
    assert counted == {cluster["raised"]: 1, cluster["repaired"]: 2}
    assert all(rows(column, "name").keys() == set(cluster.values()) for column in others)


def test_only_the_warnings_in_force_are_listed(stack, cluster):
    listed = rows(results(stack, "Warnings")[0], "name", "code")
    assert listed.keys() == {
        (cluster["warned"], "rounding_noise"),
        (cluster["device"], "wrong_computation"),
    }


def test_a_faulty_device_is_listed_beside_the_count_of_computations(stack, cluster):
    (devices,) = results(stack, "Devices that compute wrongly")
    assert rows(devices, "name", "host", "uuid") == {(cluster["device"], "node-b", "GPU-3"): 13}
    checked, failed = results(stack, "Computations checked", run="device")
    assert [*rows(checked, "name").values(), *rows(failed, "name").values()] == [3600, 13]


def summary(stack, **chosen: str) -> list[float]:
    titles = ("Status", "Incidents", "Jobs running", "Lowest coverage")
    return [rows(results(stack, title, **chosen)[0])[()] for title in titles]


def test_the_summary_of_many_jobs_and_of_one(stack, cluster):
    assert summary(stack) == [queries.DIVERGED, 3, 8, 0]
    assert summary(stack, instance=cluster["healthy"].split()[0]) == [queries.IN_SYNC, 0, 1, 0.75]
    assert summary(stack, run="nan") == [queries.NON_FINITE, 0, 1, 0.75]
    assert results(stack, "Cause", run="nan") == [[]]


def test_a_job_that_raised_and_is_gone_still_tells_its_story(stack, cluster):
    def shown(title, *labels):
        return rows(results(stack, title, instance=cluster["raised"])[0], *labels)

    assert shown("Cause", "cause") == {"single_element": 1}
    assert shown("Worst tensors", "tensor", "element") == {(states.AWKWARD_LABEL, "[3, 5]"): 0.0024}
    assert shown("Diverged ranks and hosts", "rank", "host") == {("3", "node-b"): 1}
    assert shown("Drift over time", "name") == {cluster["raised"]: 0.0024}
    assert shown("Status over time", "name") == {cluster["raised"]: queries.DIVERGED}


def test_every_variable_has_values(stack, cluster):
    found = {}
    for variable in BOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        series = stack.api("series", **{"match[]": expand(selector)})
        found[variable["name"]] = {labels[label] for labels in series if label in labels}
    assert found["job"] == {"ddpwatch", "node"}
    assert found["instance"] == {name.split()[0] for name in cluster.values()}
    assert found["run"] == {"nan", "device", "alone", "pushed-and-finished", "ancient"}


def test_only_the_damaged_jobs_page(stack, cluster):
    stack.rules_have_run()
    paging = stack.query('ALERTS{alertstate="firing", severity="critical"}')
    assert sorted((labels["alertname"], labels["instance"]) for labels, _ in paging) == sorted(
        [
            ("DdpwatchDiverged", cluster["raised"]),
            ("DdpwatchDiverged", cluster["repaired"].split()[0]),
            ("DdpwatchNonFiniteWeights", HOST),
            ("DdpwatchWrongComputation", HOST),
        ]
    )


@pytest.fixture
def grafana_library(tmp_path, outside):
    command = [program("npm"), "install", "--ignore-scripts", "@grafana/data@13.2.3"]
    outside(subprocess.run, [*command, "--prefix", tmp_path], check=True)
    return tmp_path / "node_modules"


@pytest.mark.extended
def test_grafanas_own_library_makes_the_intended_tables(grafana_library, stack, cluster):
    titles = [title for title, panel in PANELS.items() if panel["type"] == "table"]
    done = subprocess.run(
        [program("node"), Path(__file__).with_name("table_cells.cjs")],
        input=json.dumps([{"panel": PANELS[t], "results": results(stack, t)} for t in titles]),
        env=os.environ | {"NODE_PATH": str(grafana_library)},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    tables = {}
    for title, [columns] in zip(titles, json.loads(done.stdout), strict=True):
        headings, *lines = zip(*columns, strict=True)
        tables[title] = {line[0]: dict(zip(headings[1:], line[1:], strict=True)) for line in lines}
    assert tables["Jobs"].keys() == set(cluster.values())
    row = tables["Jobs"][cluster["raised"]]
    assert row.pop("Overhead").endswith("%")
    assert row == {
        "Cause": "single_element",
        "Status": "DIVERGED",
        "Incidents": "1",
        "Checked step": "200",
        "Safe step": "100",
        "First seen at": "150",
        "Drift": "2.4e-3",
        "Ranks": "4",
        "Ranks diverged": "1",
        "Ranks missing": "0",
        "Coverage": "75.00%",
    }
    assert tables["Jobs"][cluster["healthy"]]["Drift"] == "0"
    assert tables["Worst tensors"][cluster["raised"]] == {
        "Tensor": states.AWKWARD_LABEL,
        "Element": "[3, 5]",
        "Kind": "parameter",
        "Drift": "2.4e-3",
    }
    assert tables["Missing ranks and hosts"][cluster["missing"]]["Host"] == "node-b"
