"""A step far from a check takes a short path, which must record what the long one does."""

import copy
import random
from unittest import mock

import torch
import torch.distributed as dist

import ddpwatch
from ddpwatch.sampling.sampler import Sampler
from tests import training
from tests.ranks import run_ranks

STEPS = 300
EVENTS = {
    "rate": lambda model, optimizer: optimizer.param_groups[0].update(lr=0.002),
    "clear": lambda model, optimizer: optimizer.state.clear(),
    "forget one": lambda model, optimizer: optimizer.state.popitem(),
    "load": lambda model, optimizer: optimizer.load_state_dict(
        copy.deepcopy(optimizer.state_dict())
    ),
    "group": lambda model, optimizer: optimizer.add_param_group({"params": [torch.ones(1)]}),
    "collective": lambda model, optimizer: dist.barrier(),
    "second pass": lambda model, optimizer: training.loss_of(model, 0).backward(),
    "no gradient": lambda model, optimizer: optimizer.zero_grad(),
    "closure": lambda model, optimizer: optimizer.step(lambda: None),
}


def train():
    torch.manual_seed(0)
    chance, (model, optimizer) = random.Random(0), training.wrapped(training.adam)
    events = dict(zip(chance.sample(range(2, STEPS), 27), [*EVENTS.values()] * 3, strict=True))
    monitor, positions = ddpwatch.attach(model, optimizer, every=50), []
    counter = monitor._stepper.counter
    for step in range(STEPS):
        training.backward(model, optimizer, step)
        events.get(step, lambda *_: None)(model, optimizer)
        optimizer.step()
        positions.append((counter.position(), counter.backward.ran))
    monitor.flush()
    rows = counter.ring.history(counter.steps, counter.steps).rows()
    monitor.detach()
    verdicts = [(each.step, each.status, each.warning_codes) for each in monitor.reports]
    return [each.tolist() for each in rows], positions, verdicts


def on_both_paths(rank):
    with mock.patch.object(Sampler, "allow_ordinary_steps"):
        long = train()
    end = Sampler.end_ordinary_step
    with mock.patch.object(Sampler, "end_ordinary_step", autospec=True, side_effect=end) as spy:
        return long, train(), spy.call_count


def test_both_paths_give_the_same_rows_counts_and_verdicts():
    for rank in run_ranks(on_both_paths, 2):
        long, short, short_steps = rank.value
        assert short == long and len(long[0]) == STEPS + 3
        assert short_steps > 0.7 * STEPS
