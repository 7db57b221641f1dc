"""The shipped rules under `promtool test rules`, fed with what the exporter makes of a story.

A story gives a job's state at each minute, or None while it has no process.
"""

import dataclasses
import json

import pytest
import yaml

from ddpwatch import alerting
from ddpwatch.core.context import Stage
from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.report import Status
from ddpwatch.outputs.metrics.catalogue import registry_of
from tests.metrics import states
from tests.metrics.servers import promtool

MINUTES = 90
START = 1

TRANSPORTS = {
    "scraped": {"job": "ddpwatch", "instance": "node-a:9437"},
    # A textfile behaves the same: its last contents are scraped for ever.
    "pushed": {"job": "ddpwatch", "instance": "node-a", "run": "r1"},
}


def at(minute, state=None, /, **changes):
    """`state`, as of a check in that minute of a job that makes 100 steps a minute."""
    state = state or states.checked()
    latest = dataclasses.replace(state.latest, time=60 * minute, step=100 * (minute - START))
    return dataclasses.replace(state, **{"latest": latest, "attach_time": 60 * START} | changes)


def during(first, last, state, otherwise=at):
    return lambda minute: at(minute, state) if first <= minute <= last else otherwise(minute)


def killed(last, story):
    return lambda minute: story(minute) if minute <= last else None


def exits(last, story):
    """Only a Pushgateway or a textfile hears the last word."""

    def ending(minute):
        return dataclasses.replace(story(last), running=False) if minute == last + 1 else None

    return lambda minute: story(minute) if minute <= last else ending(minute)


def counting(first, **counts):
    return lambda minute: at(minute, **counts) if minute >= first else at(minute)


def hourly_checks(minute):
    """Step 1 is checked after a minute, and then every 60th."""
    step = 60 if minute - START >= 60 else min(minute - START, 1)
    report = states.checked(step=step, time=60 * (START + step)).latest
    return at(minute, every=60, latest=report)


def restarted(minute):
    """A job that was repaired long ago, and its healthy successor on the same port."""
    if minute <= 40:
        return counting(5, incidents=1)(minute)
    return at(minute, attach_time=60 * 42) if minute >= 42 else None


DIVERGED = states.diverged()
MISSING = states.checked(unresponsive_ranks=ranks_of([2, 3]))
NAN = states.checked(
    safe_step=100, non_finite_tensors=1, non_finite=("head.bias",), non_finite_ranks=ranks_of([3])
)
RESUME = states.failed_resume()
DEVICE = states.faulty_device()
ALONE = states.checked(status=Status.NOTHING_TO_COMPARE)
UNANSWERED = states.checked(status=Status.INCONCLUSIVE)
JOINED = states.checked(missing_ranks=ranks_of([3]))
ALL_JOINED = states.checked(status=Status.INCONCLUSIVE, missing_ranks=ranks_of([1, 2, 3]))
NOT_STEPPING = states.checked(warning_codes=("rank_not_stepping",))
UNREAD = states.checked(warning_codes=("not_fully_checked",))
SHARDED = states.checked(warning_codes=("low_coverage",))
IN_GRAPH = states.checked(status=Status.NOTHING_TO_COMPARE, warning_codes=("graph_hides_gathers",))
NOISY = states.checked(warning_codes=("rounding_noise",))
UNTRAINED = states.checked(warning_codes=("parameters_not_training",))
TEACHER = states.checked(warning_codes=("frozen_weights_changed",))
FAULT = {Stage.EXCHANGE: 1}

# The story, its one alert if any, minutes at which that fires, and minutes at which it does not.
STORIES = {
    "healthy": (at,),
    "ends normally": (exits(20, at),),
    "is cancelled": (killed(20, at),),
    "checks once an hour": (hourly_checks,),
    "evaluates for a quarter of an hour": (lambda m: at(20 if 20 <= m <= 35 else m),),
    "drifts within its tolerance": (during(5, 90, states.checked(max_drift=1e-4)),),
    "has a rank late for a while": (during(20, 23, MISSING),),
    "has a rank under Join": (during(20, 80, JOINED),),
    "has all ranks but one under Join": (during(20, 80, ALL_JOINED),),
    "loses its peers as it ends": (exits(20, during(20, 20, MISSING)),),
    "is killed along with its peers": (killed(20, during(20, 20, MISSING)),),
    "ends on an inconclusive check": (exits(20, during(20, 20, UNANSWERED)),),
    "has a fault as it ends": (exits(20, counting(20, errors=FAULT)),),
    "diverges": (during(20, 90, DIVERGED), "Diverged", [20, 90], [19]),
    "raises": (killed(20, during(20, 20, DIVERGED)), "Diverged", [20, 28], [19, 31, 90]),
    "raises at attach": (killed(START, during(0, 1, DIVERGED)), "Diverged", [1, 9], [12]),
    "is repaired between scrapes": (counting(20, incidents=1), "Diverged", [20, 28], [19, 31]),
    "is repaired before any scrape": (counting(0, incidents=1), "Diverged", [1, 9], [12]),
    "is repaired and later replaced": (restarted, "Diverged", [5], [20, 42, 45]),
    "overflows and dies": (killed(20, during(20, 20, NAN)), "NonFiniteWeights", [20, 28], [31]),
    "fails its resume": (killed(2, during(0, 2, RESUME)), "ResumeFailed", [1, 9], [13]),
    "has a faulty GPU": (
        killed(20, during(20, 20, DEVICE)),
        "WrongComputation",
        [20, 28],
        [19, 31],
    ),
    "has one failed computation": (counting(20, computations_failed=1),),
    "has a rank that stops stepping": (during(20, 40, NOT_STEPPING), "Warning", [20, 48], [19, 51]),
    "dies of such a rank": (killed(20, during(20, 20, NOT_STEPPING)), "Warning", [20, 28], [31]),
    "is not fully checked": (during(20, 40, UNREAD), "Warning", [20, 48], [19, 51]),
    "trains only a part": (during(20, 40, UNTRAINED), "Warning", [20, 48], [19, 51]),
    "has a teacher": (exits(40, during(0, 90, TEACHER)), "SetupWarning", [8, 40], [5, 42]),
    "is noisy": (exits(40, during(0, 90, NOISY)), "SetupWarning", [8, 40], [5, 42]),
    "is sharded": (exits(40, during(0, 90, SHARDED)), "SetupWarning", [8, 40], [5, 42]),
    "gathers in a graph": (exits(40, during(0, 90, IN_GRAPH)), "SetupWarning", [8, 40], [5, 42]),
    "hangs": (lambda m: at(min(m, 20)), "ChecksStalled", [40, 90], [35]),
    "hangs and is killed": (killed(50, lambda m: at(min(m, 20))), "ChecksStalled", [50], [55]),
    "never steps": (lambda m: at(START), "ChecksStalled", [20], [15]),
    "loses ranks": (during(20, 40, MISSING), "RanksMissing", [25, 40], [24, 41]),
    "has no replicas": (exits(40, during(0, 90, ALONE)), "NothingCompared", [17, 40], [15, 42]),
    "gets no answers": (during(20, 90, UNANSWERED), "NothingCompared", [35], [34]),
    "has a fault": (counting(20, errors=FAULT), "MonitorErrors", [25, 33], [24, 36]),
    "has a fault at attach": (counting(0, errors=FAULT), "MonitorErrors", [8], [12]),
    "drops checks": (counting(20, dropped_checks=2), "MonitorErrors", [25], [36]),
}


def input_series(story, transport, clock_error=0, minutes=MINUTES):
    labels = TRANSPORTS[transport]
    rows = []
    for minute in range(minutes + 1):
        state = story(minute) if minute >= START else None
        if state is None or (transport == "scraped" and not state.running):
            rows.append(rows[-1] if rows and transport == "pushed" else {})
            continue
        row = {}
        for family in registry_of([(labels, state)]).collect():
            for name, its_labels, value, *_ in family.samples:
                pairs = ",".join(f"{k}={json.dumps(v)}" for k, v in its_labels.items())
                value = 60 * minute if name == "ddpwatch_export_timestamp_seconds" else value
                row[f"{name}{{{pairs}}}"] = value + clock_error * ("timestamp" in name)
        rows.append(row)
    return [
        {"series": series, "values": " ".join(str(row.get(series, "stale")) for row in rows)}
        for series in {series: None for row in rows for series in row}
    ]


@pytest.fixture
def run_rules(tmp_path):
    def run(series, **expectations) -> str:
        (tmp_path / "rules.yml").write_bytes(alerting.read("rules.yml"))
        test = {"interval": "1m", "input_series": series, **expectations}
        suite = {"rule_files": ["rules.yml"], "evaluation_interval": "1m", "tests": [test]}
        (tmp_path / "test.yml").write_text(json.dumps(suite))
        return promtool("test", "rules", tmp_path / "test.yml")

    return run


def expectations(alert=None, firing=(), quiet=()):
    def expect(selector, minute, fires):
        samples = [{"labels": f'{{alertname="Ddpwatch{alert}"}}', "value": 1}] * fires
        expression = f"count by (alertname) ({selector})"
        return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": samples}

    now = 'ALERTS{alertstate="firing"}'
    return [
        expect(f"count_over_time({now}[1d])", max([MINUTES, *firing]), alert is not None),
        *(expect(now, minute, minute in firing) for minute in (*firing, *quiet)),
    ]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("name", STORIES)
def test_a_job_that(run_rules, name, transport):
    story, *expected = STORIES[name]
    series = input_series(story, transport)
    assert "SUCCESS" in run_rules(series, promql_expr_test=expectations(*expected))


@pytest.mark.parametrize("hours", [-2, 2])
@pytest.mark.parametrize("name", ["healthy", "ends normally", "diverges", "raises", "hangs"])
def test_a_wrong_clock_on_the_host_changes_nothing(run_rules, name, hours):
    story, *expected = STORIES[name]
    series = input_series(story, "scraped", clock_error=3600 * hours)
    assert "SUCCESS" in run_rules(series, promql_expr_test=expectations(*expected))


def test_idle_peers_are_excused_for_three_hours(run_rules):
    series = input_series(during(20, 220, ALL_JOINED), "scraped", minutes=220)
    expected = expectations("NothingCompared", firing=[216], quiet=[213])
    assert "SUCCESS" in run_rules(series, promql_expr_test=expected)


FIX = "The fix is in rank 0's log and in the report."
LOG = f"Report: /reports/divergence.json\n{FIX}"
SO_FAR = "Last step proved good: 200, counted from attach\nRecord: /reports/record-1.jsonl\n"
RANK_3 = "Rank: 3 on node-b, cuda:1, GPU-3\n"
WHERE = "node-a (run r1)"
RESTART = (
    "Restart from a checkpoint of step 100 or earlier.\n"
    "Steps count from attach, so add the starting step if the job was resumed.\n"
)


@pytest.mark.parametrize(
    ("story", "alert", "severity", "summary", "description"),
    [
        (
            killed(
                20,
                during(20, 20, states.diverged(states.AWKWARD_NAME, last_good_checkpoint="/a <b>")),
            ),
            "Diverged",
            "critical",
            f"Replicas diverged in {WHERE}",
            f"Cause: single_element\nFirst seen at step: 150\n{RESTART}"
            "Last good checkpoint: /a <b>\n"
            f"Tensor: {states.AWKWARD_LABEL}[3, 5], drift 0.0024\n"
            f"{RANK_3}{LOG}",
        ),
        (
            counting(20, incidents=1, repairs=1, began=DIVERGED.began),
            "Diverged",
            "critical",
            f"Replicas diverged in {WHERE}",
            f"The replicas were back in sync before they were scraped.\nRepairs so far: 1\n{LOG}",
        ),
        (
            killed(20, during(20, 20, NAN)),
            "NonFiniteWeights",
            "critical",
            f"NaN or Inf in the weights of {WHERE}",
            f"Tensor: head.bias\n{RANK_3}{RESTART}Report: /reports/non_finite.json\n"
            "Tensors with NaN or Inf: 1",
        ),
        (
            killed(20, during(20, 20, RESUME)),
            "ResumeFailed",
            "critical",
            f"The resume of {WHERE} failed verification",
            "The job does not hold what was saved, or its checkpoint was saved during a fault.\n"
            f"Last good checkpoint: /out/checkpoint-6\n{RANK_3}"
            f"Report: /reports/failed_resume.json\nNo step of this run is good. {FIX}",
        ),
        (
            during(20, 90, DEVICE),
            "WrongComputation",
            "critical",
            f"A device computes wrongly in {WHERE}",
            f"{RANK_3}Failures: 13, mostly of mm in bfloat16 of shape 8 x 16 x 32\n"
            "Report: /reports/wrong_computation.json\n"
            "Restart the job without that device. No checkpoint is known to be free of its errors.",
        ),
        (
            during(20, 90, MISSING),
            "RanksMissing",
            "warning",
            f"Ranks do not answer checks in {WHERE}",
            f"Rank: 2 on node-b\nRank: 3 on node-b\n{SO_FAR}Ranks that are not being compared: 2",
        ),
        (
            lambda minute: at(min(minute, 3)),
            "ChecksStalled",
            "warning",
            f"Checks have stalled in {WHERE}",
            f"{SO_FAR}Rank 0 is alive, but the last check was 22m 0s ago.",
        ),
    ],
    ids=["diverged", "repaired", "non-finite", "resume", "device", "missing", "stalled"],
)
def test_what_the_operator_reads(run_rules, story, alert, severity, summary, description):
    expected = {
        "exp_labels": TRANSPORTS["pushed"] | {"severity": severity},
        "exp_annotations": {
            "summary": summary,
            "description": description,
            "runbook": f"/user/runbook.html#ddpwatch{alert.lower()}",
        },
    }
    test = {"eval_time": "25m", "alertname": f"Ddpwatch{alert}", "exp_alerts": [expected]}
    assert "SUCCESS" in run_rules(input_series(story, "pushed"), alert_rule_test=[test])


def test_every_alert_has_a_severity_and_a_story():
    [group] = yaml.safe_load(alerting.read("rules.yml"))["groups"]
    severities = {r["alert"]: r["labels"]["severity"] for r in group["rules"] if "alert" in r}
    assert set(severities) == {f"Ddpwatch{s[1]}" for s in STORIES.values() if s[1:]}
    assert set(severities.values()) == {"critical", "warning", "info"}
    assert severities["DdpwatchSetupWarning"] == "info"
