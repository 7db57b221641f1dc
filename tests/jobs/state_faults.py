"""Jobs whose replicas part although their gradients are averaged."""

import torch
from torch import nn
from torch.distributed.algorithms import Join

from tests.jobs.catalogue import STEPS, faulty
from tests.jobs.parts import average_gradients
from tests.training import DDP, adam, backward, flip, inputs, network, sgd, train, wrapped
from tests.wrappers import Wrapper

FIRST_APART = {"world": 3, "cohorts": [[0], [1, 2]]}
SECOND_APART = {"world": 3, "cohorts": [[0, 2], [1]]}


@faulty("initial_state", step=0, **FIRST_APART)
def checkpoint_loaded_on_one_rank(rank, watch):
    model, optimizer = wrapped()
    if rank == 0:
        model.module.load_state_dict(network().state_dict())
    watch(model, optimizer)
    train(model, optimizer, STEPS)


@faulty("initial_state", step=0, world=3)
def seeded_by_rank_without_wrapper(rank, watch):
    torch.manual_seed(rank)
    model = network()
    watch(model, optimizer := sgd(model))
    for step in range(STEPS):
        backward(model, optimizer, step)
        average_gradients(model)
        optimizer.step()


@faulty("initial_state", step=0, tensor="packed")
def quantized_weight_differs(rank, watch):
    model, codes = network(), torch.full([8, 8], rank, dtype=torch.int8)
    model.register_buffer("packed", Wrapper(codes.shape, codes=codes, scale=torch.ones(())))
    watch(model, optimizer := sgd(model))
    train(model, optimizer, STEPS, stream=0)


@faulty("single_element", step=6, index=[7, 2], says="(rank 1)", **SECOND_APART)
def lowest_bit_flips(rank, watch):
    model, optimizer = wrapped()
    watch(model, optimizer)
    train(model, optimizer, 5)
    if rank == 1:
        flip(model.module[0].weight, (7, 2), bit=3)
    train(model, optimizer, range(5, STEPS))


@faulty("written_outside_step", step=6, **FIRST_APART)
def best_weights_restored_on_one_rank(rank, watch):
    model, optimizer = wrapped()
    best = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    watch(model, optimizer)
    train(model, optimizer, 5)
    if rank == 0:
        model.load_state_dict(best)
    train(model, optimizer, range(5, STEPS))


@faulty("written_outside_step", step=5)
def frozen_weights_changed_on_one_rank(rank, watch):
    layers = network()
    layers[0].requires_grad_(False)
    model = DDP(layers)
    watch(model, optimizer := sgd(layers[2]))
    train(model, optimizer, 4)
    layers[0].weight += 0.1 * rank
    train(model, optimizer, range(4, STEPS))


@faulty("written_outside_step", step=1)
def embedding_renormalised_in_forward(rank, watch):
    model = DDP(nn.Sequential(nn.Embedding(300, 6, max_norm=0.5), network()))
    watch(model, optimizer := sgd(model))
    train(lambda x: model((x[:, 0] * 999).long() % 300), optimizer, STEPS)


@faulty("buffer_drift", step=1, tensor="centre")
def buffer_follows_local_batches(rank, watch):
    layers = network()
    layers.register_buffer("centre", torch.zeros(6))
    model = DDP(layers, broadcast_buffers=False)
    watch(model, optimizer := sgd(model))
    for step in range(STEPS):
        layers.centre.lerp_(inputs(step).mean(0), 0.1)
        train(lambda x: model(x - layers.centre), optimizer, range(step, step + 1))


@faulty("hyperparameters", step=4, says="0.005 on rank 0; 0.01 on ranks 1, 2", **FIRST_APART)
def scheduler_stepped_on_one_rank(rank, watch):
    model, optimizer = wrapped(adam)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3], gamma=0.5)
    watch(model, optimizer)
    for step in range(STEPS):
        train(model, optimizer, range(step, step + 1))
        if rank == 0:
            scheduler.step()


@faulty("hyperparameters", step=7, **SECOND_APART)
def plateau_seen_by_one_rank(rank, watch):
    model, optimizer = wrapped()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    watch(model, optimizer)
    for step in range(STEPS):
        train(model, optimizer, range(step, step + 1))
        scheduler.step(100 - step + 5 * ((rank, step) == (1, 5)))


@faulty("hyperparameters", step=1, says="0.25 on rank 0; 0.5 on rank 1")
def learning_rate_tensors_differ(rank, watch):
    model = DDP(network())
    watch(model, optimizer := adam(model, lr=torch.tensor(0.25 * (1 + rank))))
    train(model, optimizer, STEPS)


@faulty("optimizer_state", step=1, **FIRST_APART)
def moments_restored_on_one_rank(rank, watch):
    model, optimizer = wrapped(adam)
    train(model, optimizer, range(50, 53))
    if rank != 0:
        optimizer.state.clear()
    watch(model, optimizer)
    train(model, optimizer, STEPS)


class Dithered(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter += 1e-4 * torch.rand_like(parameter)


@faulty("optimizer_update", step=1)
def optimizer_draws_local_noise(rank, watch):
    model = DDP(network())
    sgd(model)  # Makes torch wrap the base class's step too, so that the hooks fire twice.
    torch.manual_seed(rank)
    watch(model, optimizer := Dithered(model.parameters(), lr=0.05))
    train(model, optimizer, STEPS)


def _let_the_coordinator_answer(monitor):
    """These steps are far shorter than real ones, and would outrun its schedule updates."""
    if monitor:
        monitor.flush()


def _skip(rank, watch, make):
    model, optimizer = wrapped(make)
    monitor = watch(model, optimizer)
    for step in range(2 * STEPS):
        backward(model, optimizer, step)
        if (rank, step) != (1, 4):
            optimizer.step()
        _let_the_coordinator_answer(monitor)


@faulty("skipped_step", step=None, **SECOND_APART)
def one_rank_skips_a_step(rank, watch):
    _skip(rank, watch, adam)


@faulty("skipped_step", step=None)
def one_of_two_ranks_skips_a_step(rank, watch):
    _skip(rank, watch, sgd)


@faulty("skipped_step", step=None, **SECOND_APART)
def skip_where_the_step_overwrites_gradients(rank, watch):
    _skip(rank, watch, lambda model: sgd(model, momentum=0.8, nesterov=True, foreach=True))


@faulty("skipped_step", step=None, **SECOND_APART)
def join_leaves_moments_behind(rank, watch):
    model, optimizer = wrapped(adam)
    monitor = watch(model, optimizer)
    with Join([model]):
        train(model, optimizer, 3 if rank == 1 else 5)
    with Join([model]):
        for step in range(2 * STEPS):
            train(model, optimizer, range(step, step + 1))
            _let_the_coordinator_answer(monitor)
