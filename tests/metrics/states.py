"""Hand-made states of a monitor."""

import dataclasses
import time

from ddpwatch.core.computations import WrongComputation
from ddpwatch.core.context import Stage
from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.report import Cause, FaultKind, Finding, Host, Kind, Outlier, Report, Status
from ddpwatch.outputs.state import MonitorState

AWKWARD_NAME = 'a"b\\c} 1\nddpwatch_diverged 0 {{ .Value }} <b>$job</b> ${run} é\udcff'
AWKWARD_LABEL = 'a"b\\c} 1\\nddpwatch_diverged 0 {{ .Value }} <b>$job</b> ${run} é\\udcff'


def attached(**changes) -> MonitorState:
    state = MonitorState(
        running=True,
        kernel="portable",
        record_path="/reports/record-1.jsonl",
        world_size=4,
        every=100,
        steps=0,
        attach_time=time.time() - 100,
        latest=None,
        incident=None,
        checks={},
        incidents=0,
        errors=dict.fromkeys(Stage, 0),
        dropped_checks=0,
        training_seconds=0.0,
        background_seconds=0.0,
    )
    return dataclasses.replace(state, **changes)


def began(*kinds):
    report = Report(Status.DIVERGED, 200, time=time.time())
    return {kind: dataclasses.replace(report, path=f"/reports/{kind}.json") for kind in kinds}


def gpu_of(rank):
    host, index = f"node-{'ab'[rank // 2 % 2]}", rank % 2
    return {"rank": rank, "host": host, "device": f"cuda:{index}", "uuid": f"GPU-{rank}"}


def failed_resume() -> MonitorState:
    report = Report(
        Status.DIVERGED,
        0,
        checkpoint="out/checkpoint-8",
        fault=FaultKind.FAILED_RESUME,
        failed_resume=True,
        suspect_devices=(gpu_of(3),),
        last_good_checkpoint="/out/checkpoint-6",
    )
    return dataclasses.replace(checked(), failed_resume=report, faults=1, began=began(report.fault))


def wrong_on(rank):
    return WrongComputation(*gpu_of(rank).values(), "mm", "bfloat16", (8, 16, 32), 13, 900, 100)


def faulty_device() -> MonitorState:
    state = checked(warning_codes=("wrong_computation",))
    return dataclasses.replace(
        state,
        wrong_computations=(wrong_on(3),),
        computations_failed=13,
        began=began(FaultKind.WRONG_COMPUTATION),
    )


def checked(**changes) -> MonitorState:
    """After a check at step 200; `changes` are to its report."""
    report = Report(
        Status.IN_SYNC,
        step=200,
        last_good_step=200,
        safe_step=200,
        ranks=ranks_of(range(4)),
        hosts=(Host("node-a", ranks_of([0, 1])), Host("node-b", ranks_of([2, 3]))),
        compared_tensors=6,
        compared_bytes=3000,
        uncompared_bytes=1000,
        time=time.time(),
        coverage=0.0 if changes.get("status") is Status.INCONCLUSIVE else 0.75,
    )
    changes.setdefault("missing_ranks", changes.get("unresponsive_ranks", report.missing_ranks))
    report = dataclasses.replace(report, **changes)
    incident = report if report.status is Status.DIVERGED else None
    non_finite = FaultKind.NON_FINITE if report.non_finite_tensors else None
    ranks = [outlier.rank for outlier in report.outliers] or report.non_finite_ranks
    report = dataclasses.replace(
        report,
        fault=FaultKind.DIVERGENCE if incident else non_finite,
        suspect_devices=tuple(map(gpu_of, ranks)),
    )
    incident = incident and report
    return attached(
        steps=report.step + 5,
        latest=report,
        incident=incident,
        incidents=int(incident is not None),
        faults=int(report.fault is not None),
        began=began(*filter(None, [report.fault])),
        checks={Status.IN_SYNC: 2} | {report.status: 3},
        training_seconds=0.5,
        background_seconds=0.25,
        computations_checked=3600,
        non_finite=report if report.non_finite_tensors else None,
    )


def diverged(name: str = "head.weight", **changes) -> MonitorState:
    cohorts = (ranks_of([0, 1, 2]), ranks_of([3]))
    facts = {
        "status": Status.DIVERGED,
        "last_good_step": 100,
        "safe_step": 100,
        "first_bad_step": 150,
        "cause": Cause.SINGLE_ELEMENT,
        "findings": (
            Finding(Kind.PARAMETER, name, cohorts, 0.0024, (3, 5)),
            Finding(Kind.GRADIENT, name, cohorts),
        ),
        "max_drift": 0.0024,
        "diverged_tensors": 1,
        "diverged_ranks": 1,
        "outliers": (Outlier(3, "node-b", 1),),
    }
    return checked(**facts | changes)


def wrecked(ranks: int, tensors: int) -> MonitorState:
    """Everything wrong at once: drift grows with the tensor's number, damage with the rank's."""
    cohorts = (ranks_of([0]), ranks_of([1]))
    names = tuple(f"blocks.{n}.weight" for n in range(tensors))
    state = diverged(
        findings=tuple(Finding(Kind.PARAMETER, n, cohorts, i + 1.0) for i, n in enumerate(names)),
        diverged_tensors=tensors,
        diverged_ranks=ranks // 2 - 1,
        outliers=tuple(Outlier(r, f"node-{r // 8}", r) for r in range(1, ranks // 2)),
        unresponsive_ranks=ranks_of(range(ranks // 2, ranks)),
        non_finite_tensors=tensors,
        non_finite=names,
        ranks=ranks_of(range(ranks // 2)),
        non_finite_ranks=ranks_of(range(1, ranks // 2)),
        last_good_checkpoint="/out/step-100",
    )
    wrong = tuple(map(wrong_on, range(ranks // 2)))
    return dataclasses.replace(
        state, world_size=ranks, wrong_computations=wrong, began=began(*FaultKind)
    )
