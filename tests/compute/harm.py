"""Runs a job without a monitor, and with every operator repeated, to show that nothing changes."""

import gc
from unittest import mock

import torch
from torch._dynamo.utils import counters

from ddpwatch.compat import internals
from ddpwatch.compute.repeats import Repeats
from ddpwatch.compute.updates import UPDATE


def without_and_with(train):
    """Makes a job of `train(attach)`, which returns the tensors that training has changed."""

    def job(rank, watch):
        ends, repeated, outcome = [], [], Repeats.outcome

        def spy(repeats, cases):
            own = (run for run, *_ in repeats._checksums() if run.case is None)
            repeated.append({run.computation.operator for run in own})
            return outcome(repeats, cases)

        def attach(model, optimizer):
            monitors.append(watch(model, optimizer, every=2, compute_checks="full"))

        share = mock.patch("ddpwatch.sampling.probes.compute._SHARE", 1.0)
        with share, mock.patch.object(Repeats, "outcome", spy):
            for each in (lambda *_: None, attach):
                gc.collect()  # Dynamo would count the frames of finalizers too.
                torch._dynamo.reset()
                counters.clear()
                torch.manual_seed(0)
                monitors, collectives = [], internals.collectives_on_all_groups()
                tensors = [internals.local_tensor(t).tolist() for t in train(each)]
                collectives = internals.collectives_on_all_groups() - collectives
                compiled = counters["stats"]["unique_graphs"], counters["frames"]["total"]
                random = torch.cuda if torch.cuda.is_initialized() else torch
                ends.append((tensors, random.get_rng_state().tolist(), collectives, compiled))
            monitors[0].flush()
        names = ("weights", "random state", "collectives", "compilations")
        changed = [name for name, a, b in zip(names, *ends, strict=True) if a != b]
        assert "aten::mm" in repeated[0], "the kernels were not tested at attach"
        return changed, set().union(*repeated[1:])

    return job


def assert_unharmed(outcome, *operators):
    changed, repeated = outcome.value
    assert not changed and repeated >= {UPDATE, *operators}, outcome.value
    last = outcome.reports[-1]
    assert last.computations_checked and not last.computations_failed, outcome.text
    assert not (outcome.errors or outcome.first), outcome.text
