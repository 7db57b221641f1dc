"""Records of jobs that are too long or too large to run, written by a real reporter."""

import dataclasses
import itertools
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from ddpwatch.checkpoints.saves import SaveRecord
from ddpwatch.core.context import Diagnostics, MonitorContext, World
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.report import (
    Cause,
    FaultKind,
    Finding,
    Kind,
    Report,
    SaveVerdict,
    Status,
    Suspect,
)
from ddpwatch.outputs.reporter import Reporter
from ddpwatch.verdict.results import Verdict

PARTS = ("self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj")


class Story:
    """One run. Its clock begins `ago` seconds in the past, and each step takes `pace` seconds."""

    def __init__(self, folder, ranks=4, *, start=0, ago=100.0, pace=0.01, every=100):
        self.ranks, self.pace, self.every = ranks_of(range(ranks)), pace, every
        self.now, self.counter = time.time() - ago, SimpleNamespace(steps=0)
        self.safe, self.fault, self.diagnostics = None, None, Diagnostics()
        self._clock = mock.patch("time.time", lambda: self.now)
        options = Options(every, port=None, report_dir=folder and str(folder), start_step=start)
        context = MonitorContext(World(0, ranks, "node-0"), options, self.diagnostics)
        with self._clock:
            self.reporter = Reporter(context, self.counter, "portable")
        self._publish(self._report())

    def check(self, times=1, **changes):
        for _ in range(times):
            self._advance()
            report = self._report(**(self.fault or {}) | changes)
            self._publish(report, incident_open=bool(self.fault))
        return self

    def diverge(self, odd, tensors=1, *, listed=512, name=None, cohorts=None):
        """The `odd` ranks part from the others, until `recover`."""
        self._advance()
        cohorts = cohorts or (ranks_of(set(self.ranks) - set(odd)), ranks_of(odd))
        names = (f"model.layers.{n}.{part}.weight" for n in itertools.count() for part in PARTS)
        findings = tuple(
            Finding(Kind.PARAMETER, name or next(names), cohorts, 0.02 / (1 + n % 7))
            for n in range(min(tensors, listed))
        )
        evidence = (
            f"Gradients differ although the reducer ran in this step{f': {name}' * bool(name)}."
        )
        self.fault = {
            "status": Status.DIVERGED,
            "fault": FaultKind.DIVERGENCE,
            "cause": Cause.GRADIENTS_MODIFIED,
            "suspects": (Suspect(Cause.GRADIENTS_MODIFIED, evidence, "Treat gradients alike."),),
            "findings": findings,
            "max_drift": 0.02,
            "diverged_tensors": tensors,
            "compared_tensors": max(tensors, 10),
            "diverged_ranks": len(odd),
            "suspect_devices": tuple(map(gpu_of, odd[:256])),
            "first_bad_step": self.counter.steps - self.every // 2,
            "incident_step": self.counter.steps,
            "last_good_step": self.safe,
        }
        self._publish(self._report(**self.fault), new_incident=True, incident_open=True)
        return self

    def recover(self):
        self.fault = None
        return self.check()

    def save(self, path):
        Path(path).touch()
        verdict = SaveVerdict.FAULTY if self.fault else SaveVerdict.HEALTHY
        step = self.reporter.numbering.shown(self.counter.steps)
        with self._clock:
            self.reporter.keeper.note(path, SaveRecord(verdict, step, self.now), saved_here=True)
        return self

    def verified(self, path):
        with self._clock:
            self.reporter.on_resume(str(path), SaveVerdict.HEALTHY, "")
        return self

    def end(self):
        with self._clock:
            self.reporter.close()
        return self

    def kill(self):
        self.reporter._writer.close()
        self.reporter.exporter.close()
        return self

    def _advance(self):
        self.counter.steps += self.every
        self.now += self.every * self.pace

    def _report(self, **changes):
        step = self.counter.steps
        report = Report(
            Status.IN_SYNC, step, step, ranks=self.ranks, coverage=1.0, every=self.every
        )
        report = dataclasses.replace(report, **changes)
        self.safe = step if report.healthy else self.safe
        return dataclasses.replace(report, safe_step=self.safe)

    def _publish(self, report, **flags):
        with self._clock:
            self.reporter.publish(Verdict(report, **flags))


def gpu_of(rank):
    uuid = f"GPU-{rank:08x}-7d0e-4b39-9c47-2e6a0d83b1f4"
    return {"rank": rank, "host": f"node-{rank // 8}", "device": f"cuda:{rank % 8}", "uuid": uuid}


def month(folder, checks, runs, ranks=16_384, tensors=60_000):
    """Each run saves hourly and ends in a divergence. The next goes on from its last save."""
    day, start = 86_400, 0
    (out := Path(f"{folder}-out")).mkdir()
    pace, saves = 30 * day / (100 * checks), max(30 * 24 // runs, 1)
    for number in range(runs):
        ago = 31 * day * (1 - number / runs)
        story = Story(folder, ranks, start=start, ago=ago, pace=pace)
        for _ in range(saves):
            story.check(max(checks // runs // saves, 1))
            story.save(out / f"step-{start + story.counter.steps}")
        start += story.counter.steps
        story.diverge([ranks // 3], tensors, listed=16).check(3).end()
