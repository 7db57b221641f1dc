"""A step far from a check takes a short path, which must record what the long one does."""

import copy
import gc
import random
import weakref
from unittest import mock

import torch
import torch.distributed as dist

import ddpwatch
from ddpwatch.core import step_history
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


def checking_within_a_step(rank):
    model, optimizer = training.wrapped(training.adam)
    optimizer.register_step_post_hook(lambda *_: counter.steps == 9 and monitor.check() and None)
    monitor = ddpwatch.attach(model, optimizer)
    counter = monitor._stepper.counter
    training.train(model, optimizer, 20)
    return [each[step_history.STEP] for each in counter.ring.history(20, 20).rows()]


def test_a_check_from_a_hook_leaves_each_step_its_row():
    assert run_ranks(checking_within_a_step, 2)[0].value == [*range(1, 21)]


def dropped_in_a_cycle(rank):
    """The model has no wrapper, since DDP's reducer hides its parameters from the collector too."""
    optimizer = training.adam(model := training.network())
    for parameter in model.parameters():
        parameter.trainer = model, optimizer
    ddpwatch.attach(model, optimizer)
    training.train(model, optimizer, 20, stream=0)
    left = weakref.ref(optimizer)
    del model, optimizer, parameter
    gc.collect()
    return left() is None


def test_the_extension_hides_no_cycle_from_the_garbage_collector():
    assert run_ranks(dropped_in_a_cycle, 2)[0].value
