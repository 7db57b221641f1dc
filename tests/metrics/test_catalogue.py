"""What the metrics say about a state."""

import dataclasses
import math

import pytest

from ddpwatch.core import release
from ddpwatch.core.context import Stage
from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.report import Cause, Finding, Kind, Status
from ddpwatch.core.warnings import WarningCode
from ddpwatch.outputs.metrics import flat
from tests.metrics import states
from tests.metrics.servers import promtool
from tests.network import scrape

STATES = {
    "attached": states.attached,
    "in sync": states.checked,
    "diverged": states.diverged,
    "awkward name": lambda: states.diverged(states.AWKWARD_NAME),
    "infinite drift": lambda: states.diverged(max_drift=math.inf),
    "wrecked": lambda: states.wrecked(64, 50),
}


@pytest.fixture
def exported(watch):
    def export(state):
        watched = watch(state)
        samples = scrape(watched.url)
        watched.close()
        return samples

    return export


@pytest.mark.parametrize("name", STATES)
def test_promtool_finds_nothing_to_complain_of(exported, name):
    assert promtool("check", "metrics", stdin=exported(STATES[name]()).text) == ""


def test_counters_exist_at_zero_before_the_first_check(exported):
    state = states.attached()
    samples = exported(state)
    assert [samples.value("checks_total", status=str(s)) for s in Status] == [0] * len(Status)
    assert [samples.value("errors_total", stage=str(s)) for s in Stage] == [0] * len(Stage)
    assert samples.value("diverged") == samples.value("incidents_total") == 0
    assert samples.value("last_check_timestamp_seconds") == state.attach_time
    assert samples.value("last_check_step") == samples.value("last_good_step") == -1


def test_a_healthy_job(exported):
    state = states.checked()
    samples = exported(state)
    expected = {
        "diverged": 0,
        "max_drift_ratio": 0,
        "last_check_timestamp_seconds": state.latest.time,
        "last_good_step": 200,
        "steps_total": 205,
        "ranks": 4,
        "compared_tensors": 6,
        "coverage_ratio": 0.75,
        "training_thread_seconds_total": 0.5,
        "background_cpu_seconds_total": 0.25,
        "running": 1,
    }
    assert {name: samples.value(name) for name in expected} == expected
    assert samples.value("checks_total", status="in_sync") == 3
    assert samples.value("build_info", version=release.version(), kernel="portable") == 1
    assert not any(sample.value for sample in samples.named("cause"))


def test_the_interval_in_seconds_follows_from_the_first_step(exported):
    state = dataclasses.replace(states.checked(step=1, time=1003.0), attach_time=1000.0)
    assert exported(state).value("check_interval_seconds") == 300


def test_a_divergence_names_its_cause_tensor_element_rank_and_host(exported):
    samples = exported(states.diverged())
    assert samples.value("diverged") == 1
    assert samples.value("max_drift_ratio") == 0.0024
    assert samples.value("last_good_step") == 100
    assert [s.labels["cause"] for s in samples.named("cause") if s.value] == ["single_element"]
    [tensor] = samples.named("tensor_drift_ratio")  # The gradient is evidence only.
    assert tensor.labels == {"kind": "parameter", "tensor": "head.weight", "element": "[3, 5]"}
    assert samples.value("rank_diverged_tensors", rank="3", host="node-b") == 1


def test_an_inconclusive_check_does_not_clear_a_divergence(exported):
    later = states.checked(status=Status.INCONCLUSIVE, step=300, last_good_step=100).latest
    samples = exported(dataclasses.replace(states.diverged(), latest=later))
    assert samples.value("diverged") == 1
    assert samples.value("max_drift_ratio") == 0.0024
    assert samples.value("last_check_status", status="inconclusive") == 1


def test_an_inconclusive_check_covers_nothing(exported):
    samples = exported(states.checked(status=Status.INCONCLUSIVE))
    names = ("compared_tensors", "compared_bytes", "uncompared_bytes", "coverage_ratio")
    assert [samples.value(name) for name in names] == [0, 0, 4000, 0]


def test_only_a_job_that_is_proved_sound_is_healthy():
    sound = [states.checked(), states.checked(warning_codes=("low_coverage",))]
    others = [make() for name, make in STATES.items() if name != "in sync"]
    others += [states.failed_resume(), states.faulty_device(), states.checked(non_finite_tensors=1)]
    others += [states.checked(status=s) for s in (Status.INCONCLUSIVE, Status.NOTHING_TO_COMPARE)]
    assert {flat(state)["ddpwatch/healthy"] for state in sound} == {1}
    assert {flat(state)["ddpwatch/healthy"] for state in others} == {0}


def test_tolerated_drift_is_exported_without_the_alarm(exported):
    samples = exported(states.checked(max_drift=1e-5))
    assert (samples.value("diverged"), samples.value("max_drift_ratio")) == (0, 1e-5)


def test_idle_ranks_are_not_missing(exported):
    state = states.checked(missing_ranks=ranks_of([1, 2]), unresponsive_ranks=ranks_of([2]))
    samples = exported(state)
    assert samples.value("missing_ranks") == samples.value("idle_ranks") == 1
    assert [s.labels for s in samples.named("rank_missing")] == [{"rank": "2", "host": "node-b"}]


def test_the_number_of_series_does_not_grow_with_the_job(exported):
    small, huge = exported(states.wrecked(64, 50)), exported(states.wrecked(16_384, 5000))
    assert (len(exported(states.checked()).all), len(small.all), len(huge.all)) == (78, 141, 141)
    assert huge.value("diverged_tensors") == 5000
    assert huge.value("missing_ranks") == 8192
    worst = {sample.labels["tensor"] for sample in huge.named("tensor_drift_ratio")}
    assert worst == {f"blocks.{n}.weight" for n in range(4990, 5000)}
    worst = {sample.labels["rank"] for sample in huge.named("rank_diverged_tensors")}
    assert worst == {str(rank) for rank in range(8182, 8192)}


def test_each_code_has_a_series_that_is_1_while_it_is_in_force(exported):
    samples = exported(states.checked(warning_codes=("low_coverage",))).named("warning")
    assert {sample.labels["code"] for sample in samples} == set(WarningCode)
    assert [sample.labels["code"] for sample in samples if sample.value] == ["low_coverage"]


def test_a_name_stays_text(exported):
    samples = exported(states.diverged(states.AWKWARD_NAME))
    assert samples.value("diverged") == 1
    assert samples.value("tensor_drift_ratio", tensor=states.AWKWARD_LABEL) == 0.0024


def test_equal_and_overlong_names_make_no_duplicate_series(exported):
    cohorts = (ranks_of([0]), ranks_of([1]))
    drifts = [("w", 0.1), ("w", 0.2), ("x" * 9000 + "a", 0.3), ("x" * 9000 + "b", None)]
    findings = tuple(Finding(Kind.PARAMETER, name, cohorts, drift) for name, drift in drifts)
    samples = exported(states.diverged(findings=findings)).named("tensor_drift_ratio")
    assert [(len(s.labels["tensor"]), s.value) for s in samples] == [(200, math.inf), (1, 0.2)]


def test_flat_has_the_same_finite_floats_in_every_state():
    dicts = [flat(make()) for make in STATES.values()]
    assert all(each.keys() == dicts[0].keys() for each in dicts)
    assert all(type(v) is float and math.isfinite(v) for each in dicts for v in each.values())
    values = flat(states.diverged())
    assert values["ddpwatch/diverged"] == values[f"ddpwatch/cause/{Cause.SINGLE_ELEMENT}"] == 1
    assert values["ddpwatch/checks_total/diverged"] == 3
