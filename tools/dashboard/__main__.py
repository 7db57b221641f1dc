"""The source of dashboard.json. After a change, write that file again with:

python -m tools.dashboard > ddpwatch/alerting/dashboard.json
"""

import json

from tools.dashboard import queries as q
from tools.dashboard.panels import (
    DATASOURCE,
    Column,
    Json,
    colours,
    graph,
    grid,
    stat,
    table,
    timeline,
    words,
)

_STATUS = words(
    {
        q.ENDED: ("Ended", "#808080"),
        q.IN_SYNC: ("In sync", "green"),
        q.WARNED: ("Warning", "yellow"),
        q.NOT_COMPARED: ("Not compared", "yellow"),
        q.RANKS_MISSING: ("Ranks missing", "orange"),
        q.STALLED: ("Stalled", "orange"),
        q.WRONG_COMPUTATION: ("Faulty device", "red"),
        q.FAILED_RESUME: ("Resume failed", "red"),
        q.NON_FINITE: ("NaN or Inf", "red"),
        q.DIVERGED: ("DIVERGED", "red"),
    }
)
_PLAIN = colours("text")
_RED_IF_ANY = colours("green", (1, "red"))
_SHARE = {"unit": "percentunit", "decimals": 2}
_DRIFT = {"unit": "sci", "decimals": 1} | words({0: ("0", "text")})
_STEP = words({-1: ("none", "text")})
_FILLED = {"custom.cellOptions": {"type": "color-background"}}

_JOB_STATUS = q.per_job(q.status(over_range=True))
_INCIDENTS = q.per_job(q.increase("incidents_total"))
_COVERAGE = q.per_job(q.last("coverage_ratio"))
_OVERHEAD = q.per_job(q.OVERHEAD)


def _live(expression: str, *labels: str) -> str:
    return q.per_job(expression, *labels, among=q.FRESH)


def _summary() -> list[tuple[int, Json]]:
    status = stat(
        "Status",
        "The worst of the chosen jobs. A job that ended diverged stays red for the time range.",
        f"max({_JOB_STATUS})",
        _PLAIN | _STATUS | {"noValue": "No jobs"},
    )
    cause = stat(
        "Cause",
        "The causes of the incidents in the time range. docs/causes.md explains each.",
        f"count by (cause) ({q.per_job(q.CAUSES, 'cause')})",
        colours("text", (1, "red")) | {"noValue": "None"},
        label="cause",
    )
    incidents = stat(
        "Incidents",
        "How often replicas diverged in the time range, repaired or not.",
        f"sum({_INCIDENTS})",
        _RED_IF_ANY,
    )
    running = stat(
        "Jobs running", "Monitors attached now.", f"count({q.RUNNING}) or vector(0)", _PLAIN
    )
    coverage = stat(
        "Lowest coverage",
        "Share of the model's bytes that a job's last check compared.",
        f"min({_COVERAGE})",
        colours("orange", (0.9, "text")) | _SHARE,
    )
    overhead = stat(
        "Highest overhead",
        "Share of a job's time that rank 0's training thread has spent in ddpwatch.",
        f"max({_OVERHEAD})",
        colours("text", (0.05, "orange")) | _SHARE,
    )
    return [(5, status), (6, cause), (3, incidents), (3, running), (3, coverage), (4, overhead)]


def _jobs() -> Json:
    cause = f"{q.last('cause')} == 1"
    with_cause = (
        f"{_JOB_STATUS} * on (name) group_left (cause)"
        f" topk by (name) (1, {q.per_job(cause, 'cause')})"
        f' or on (name) label_replace({_JOB_STATUS}, "cause", "-", "", "")'
    )
    return table(
        "Jobs",
        "The last state of every job seen in the time range, worst first.",
        {"name": "Job", "cause": "Cause"},
        [
            Column("Status", with_cause, _STATUS | _FILLED),
            Column("Incidents", _INCIDENTS),
            Column("Checked step", q.per_job(q.last("last_check_step")), _STEP),
            Column("Safe step", q.per_job(q.last("safe_step")), _STEP),
            Column("First seen at", q.per_job(q.FIRST_BAD_STEP), _STEP),
            Column("Drift", q.per_job(q.last("max_drift_ratio")), _DRIFT),
            Column("Ranks", q.per_job(q.last("ranks"))),
            Column("Ranks diverged", q.per_job(q.last("diverged_ranks"))),
            Column("Ranks missing", q.per_job(q.last("missing_ranks"))),
            Column("Coverage", _COVERAGE, _SHARE),
            Column("Overhead", _OVERHEAD, _SHARE),
        ],
        empty="-",
    )


def _history() -> list[tuple[int, Json]]:
    status = timeline(
        "Status over time", "One row for each job.", _live(q.status(over_range=False)), _STATUS
    )
    drift = graph(
        "Drift over time",
        "Largest estimated relative distance between replicas of a tensor. Zero is not drawn.",
        {"{{name}}": _live(f"{q.now('max_drift_ratio')} > 0")},
        _DRIFT
        | {
            "noValue": "No drift",
            # A job that raised has one sample, which only a point can show.
            "custom": {"scaleDistribution": {"type": "log", "log": 10}, "showPoints": "always"},
        },
    )
    return [(12, status), (12, drift)]


def _worst(title: str, about: str, metric: str, labels: dict[str, str], value: str) -> Json:
    query = f"topk(50, {q.per_job(q.last(metric), *labels)})"
    style = _DRIFT if metric.endswith("_ratio") else {}
    return table(title, about, {"name": "Job", **labels}, [Column(value, query, style)], "-")


def _incidents() -> list[tuple[int, Json]]:
    tensors = _worst(
        "Worst tensors",
        "The largest drifts in the time range. An element is named where exactly one differs.",
        "tensor_drift_ratio",
        {"tensor": "Tensor", "element": "Element", "kind": "Kind"},
        "Drift",
    )
    ranks = _worst(
        "Diverged ranks and hosts",
        "Ranks outside the majority, or all if there is none. A lone rank may be the right one.",
        "rank_diverged_tensors",
        {"rank": "Rank", "host": "Host"},
        "Tensors",
    )
    return [(14, tensors), (10, ranks)]


def _devices() -> list[tuple[int, Json]]:
    labels = ("rank", "host", "device", "uuid", "computation")
    wrong = _worst(
        "Devices that compute wrongly",
        "Devices that did not repeat their results, or disagreed with most like devices.",
        "device_wrong_computations",
        {label: label.upper() if label == "uuid" else label.title() for label in labels},
        "Failures",
    )
    checked = graph(
        "Computations checked",
        "Computations that the ranks have run twice since attach. A flat line means no test.",
        {
            "{{name}}": _live(q.now("computations_checked_total")),
            "{{name}} failed": _live(f"{q.now('computations_failed_total')} > 0"),
        },
        {"min": 0},
    )
    return [(16, wrong), (8, checked)]


def _gaps() -> list[tuple[int, Json]]:
    def listed(title: str, about: str, metric: str, labels: dict[str, str]) -> Json:
        present = f"timestamp({q.now(metric)}) and {q.now(metric)} > 0"
        latest = f"1000 * ({present}) or 1000 * max_over_time(({present})[$__range:$__interval])"
        column = Column(
            "Last seen", f"topk(50, {q.per_job(latest, *labels)})", {"unit": "dateTimeFromNow"}
        )
        return table(title, about, {"name": "Job", **labels}, [column], "-")

    non_finite = listed(
        "Tensors with NaN or Inf",
        "Parameters that held NaN or Inf in the time range.",
        "tensor_non_finite",
        {"tensor": "Tensor"},
    )
    missing = listed(
        "Missing ranks and hosts",
        "Ranks that did not answer a check in the time range.",
        "rank_missing",
        {"rank": "Rank", "host": "Host"},
    )
    warnings = listed(
        "Warnings",
        "Warnings in the time range. docs/runbook.md says what to do about each.",
        "warning",
        {"code": "Code"},
    )
    return [(8, warnings), (8, non_finite), (8, missing)]


def _health() -> list[tuple[int, Json]]:
    coverage = graph(
        "Coverage",
        "Share of the model's bytes that each check compared.",
        {"{{name}}": _live(q.now("coverage_ratio"))},
        {"unit": "percentunit", "min": 0, "max": 1},
    )
    overhead = graph(
        "Overhead",
        "Rank 0's wall time in ddpwatch, and the CPU time of its background thread.",
        {
            "{{name}} training thread": _live(q.rate("training_thread_seconds_total")),
            "{{name}} background": _live(q.rate("background_cpu_seconds_total")),
        },
        {"unit": "percentunit", "min": 0},
    )
    checks = graph(
        "Checks and faults per minute",
        "Checks by result, and ddpwatch's own faults by stage, over the chosen jobs.",
        {
            "{{status}}": f"60 * sum by (status) ({q.rate('checks_total')})",
            "{{stage}} faults": f"60 * sum by (stage) ({q.rate('errors_total')}) > 0",
        },
        {"min": 0},
    )
    return [(8, coverage), (8, overhead), (8, checks)]


def _choice(label: str, within: str) -> Json:
    return {
        "type": "query",
        "name": label,
        "datasource": DATASOURCE,
        "query": f"label_values(ddpwatch_running{{{within}}}, {label})",
        "refresh": 2,  # Whenever the time range changes.
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",  # Also matches scraped jobs, which have no `run`.
        "current": {"text": "All", "value": "$__all"},
    }


def text() -> str:
    source = {"type": "datasource", "name": "datasource", "label": "source", "query": "prometheus"}
    dashboard = {
        "uid": "ddpwatch",
        "title": "ddpwatch",
        "description": "Whether the replicas of PyTorch training jobs agree.",
        "tags": ["ddpwatch"],
        "schemaVersion": 39,
        "editable": True,
        "graphTooltip": 1,
        "time": {"from": "now-6h", "to": "now"},
        "refresh": "30s",
        "templating": {
            "list": [
                source,
                _choice("job", ""),
                _choice("instance", 'job=~"$job"'),
                _choice("run", 'job=~"$job", instance=~"$instance"'),
            ]
        },
        "panels": grid(
            (4, _summary()),
            (7, [(24, _jobs())]),
            (8, _history()),
            (8, _incidents()),
            (6, _devices()),
            (5, _gaps()),
            (7, _health()),
        ),
    }
    return json.dumps(dashboard, indent=2) + "\n"


if __name__ == "__main__":
    print(text(), end="")
