"""Data-parallel jobs in which much differs between ranks, but never the weights."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer

from tests.jobs.catalogue import STEPS, healthy
from tests.jobs.parts import average_gradients
from tests.training import DDP, adam, backward, inputs, loss_of, network, sgd, train, wrapped


def _plainly(watch, model, make=sgd, forward=None):
    watch(model, optimizer := make(model))
    train(forward or model, optimizer, STEPS)


@healthy(world=3)
def ordinary(rank, watch):
    torch.manual_seed(rank)
    model = DDP(nn.Sequential(nn.Dropout(0.2), network()), gradient_as_bucket_view=True)
    watch(model, optimizer := adam(model, fused=True))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    for step in range(STEPS):
        backward(model, optimizer, step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        scheduler.step()


@healthy()
def accumulation(rank, watch):
    model, optimizer = wrapped(adam)
    watch(model, optimizer)
    for step in range(STEPS):
        with model.no_sync():
            backward(model, optimizer, 100 + step)
        loss_of(model, step).backward()
        optimizer.step()


@healthy()
def batch_norm(rank, watch):
    _plainly(watch, DDP(nn.Sequential(nn.BatchNorm1d(6), network())))


@healthy()
def batch_norm_kept_local(rank, watch):
    _plainly(watch, DDP(nn.Sequential(nn.BatchNorm1d(6), network()), broadcast_buffers=False))


@healthy(world=3)
def bfloat16(rank, watch):
    model = DDP(network().bfloat16())
    _plainly(watch, model, adam, lambda x: model(x.bfloat16()))


@healthy()
def channels_last(rank, watch):
    model = DDP(nn.Conv2d(3, 2, (1, 2)).to(memory_format=torch.channels_last))
    _plainly(watch, model, forward=lambda x: model(x.view(-1, 3, 1, 2)).flatten(1))


@healthy()
def compiled_around_the_wrapper(rank, watch):
    _plainly(watch, torch.compile(DDP(network()), backend="eager"), adam)


@healthy()
def compiled_inside_the_wrapper(rank, watch):
    _plainly(watch, DDP(torch.compile(network(), backend="eager")))


@healthy()
def composable_replicate(rank, watch):
    _plainly(watch, replicate(network()))


@healthy()
def static_graph(rank, watch):
    _plainly(watch, DDP(network(), static_graph=True))


@healthy()
def compressed_gradients(rank, watch):
    model = DDP(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    _plainly(watch, model)


@healthy()
def private_head(rank, watch):
    torch.manual_seed(rank)
    layers = network()
    DDP._set_params_and_buffers_to_ignore_for_model(layers, ["2.bias", "2.weight"])
    _plainly(watch, DDP(layers), adam)


@healthy()
def private_head_named_in_ignore(rank, watch):
    model = network()
    watch(model, optimizer := sgd(model), ignore=["2.*"])
    for step in range(STEPS):
        backward(model, optimizer, step)
        average_gradients(model[0])
        optimizer.step()


@healthy(world=4)
def unrelated_models_on_subgroups(rank, watch):
    group, _ = dist.new_subgroups(2)
    torch.manual_seed(rank // 2)
    model, optimizer = wrapped(adam, process_group=group)
    watch(model, optimizer)
    train(model, optimizer, STEPS - 3 * (rank // 2))


class Branches(nn.ModuleList):
    def forward(self, x):
        return self[int(x[0, 0] > 0)](x)


@healthy(world=3)
def unused_branches(rank, watch):
    _plainly(watch, DDP(Branches(network() for _ in range(3)), find_unused_parameters=True), adam)


@healthy()
def second_optimizer_unwatched(rank, watch):
    model = nn.ModuleDict({"student": DDP(network()), "judge": DDP(nn.Linear(2, 2))})
    optimizer, other = adam(model.student), adam(model.judge)
    watch(model, optimizer)
    for step in range(STEPS):
        train(lambda x: model.judge(x[:, :2]), other, range(step, step + 1))
        train(lambda x: model.judge.module(model.student(x)), optimizer, range(step, step + 1))


@healthy(codes=("frozen_weights_changed",))
def moving_average_beside_the_wrapper(rank, watch):
    online, optimizer = wrapped()
    average = copy.deepcopy(online.module).requires_grad_(False)
    watch(nn.ModuleDict({"online": online, "average": average}), optimizer)
    for step in range(STEPS):
        train(online, optimizer, range(step, step + 1))
        for slow, fast in zip(average.parameters(), online.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.1)


def _with_overflows(rank, watch, **options):
    model = DDP(network())
    watch(model, optimizer := adam(model, **options))
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=64.0)
    for step in range(STEPS):
        optimizer.zero_grad()
        overflow = torch.inf if rank == 1 and step in (2, 8) else 1
        scaler.scale(loss_of(model, step) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 16


@healthy(world=3)
def scaler_skips_everywhere(rank, watch):
    _with_overflows(rank, watch)


@healthy()
def scaler_skips_with_a_fused_optimizer(rank, watch):
    _with_overflows(rank, watch, fused=True)


def _joined(watch, epochs):
    model, optimizer = wrapped()
    watch(model, optimizer)
    for batches in epochs:
        with Join([model]):
            train(model, optimizer, batches)


@healthy(world=3)
def join_once(rank, watch):
    _joined(watch, [7 + 2 * rank])


@healthy(world=3)
def join_twice(rank, watch):
    _joined(watch, [8 - rank] * 2)


@healthy()
def gradients_averaged_by_hand(rank, watch):
    model = network()
    watch(model, optimizer := adam(model))
    for step in range(STEPS):
        backward(model, optimizer, step)
        average_gradients(model)
        optimizer.step()


@healthy(world=3)
def sends_on_the_gradients_group(rank, watch):
    """Gloo counts a send as a collective, so the ranks' clocks run at different rates."""
    model, optimizer = wrapped()
    watch(model, optimizer)
    for step in range(STEPS):
        train(model, optimizer, range(step, step + 1))
        if rank < 2:
            (dist.send if rank else dist.recv)(torch.zeros(1), 1 - rank)


class OwnerUpdates(torch.optim.Optimizer):
    """Sums the gradients itself, and keeps each parameter's state on one rank."""

    @torch.no_grad()
    def step(self):
        for position, parameter in enumerate(self.param_groups[0]["params"]):
            owner, gradient = position % dist.get_world_size(), parameter.grad.clone()
            dist.all_reduce(gradient)
            if owner == dist.get_rank():
                state = self.state[parameter]
                state["velocity"] = 0.5 * state.get("velocity", 0) + gradient
                parameter -= 0.02 * state["velocity"]
            dist.broadcast(parameter, owner)


@healthy()
def optimizer_that_reduces(rank, watch):
    _plainly(watch, network(), lambda model: OwnerUpdates(model.parameters(), {}))


@healthy(world=3)
def zero_redundancy(rank, watch):
    model = DDP(network())
    _plainly(watch, model, lambda m: ZeroRedundancyOptimizer(m.parameters(), torch.optim.Adam))


@healthy()
def post_local_sgd(rank, watch):
    model, alone = DDP(network()), dist.new_subgroups(1)[0]
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=2)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    _plainly(watch, model, lambda m: PostLocalSGDOptimizer(sgd(m), PeriodicModelAverager(3, 2)))


@healthy()
def weights_averaged_by_hand(rank, watch):
    model = network()
    optimizer, monitor = sgd(model), watch(model, None)
    for step in range(STEPS):
        train(model, optimizer, range(3 * step, 3 * step + 3))
        for parameter in model.parameters():
            dist.all_reduce(parameter.data)
            parameter.data /= 2
        if monitor:
            monitor.step()


@healthy()
def drift_within_the_tolerance(rank, watch):
    model, optimizer = wrapped()
    watch(model, optimizer, tolerance=1e-3)
    for step in range(STEPS):
        model.module[0].weight.data *= 1 + 1e-6 * rank
        train(model, optimizer, range(step, step + 1))


@healthy()
def sparse_gradients(rank, watch):
    model = DDP(nn.Embedding(40, 2, sparse=True))
    watch(model, optimizer := torch.optim.SparseAdam(list(model.parameters())))
    train(lambda x: model((x[:, 0] * 999).long() % 40), optimizer, STEPS)


@healthy()
def closure_called_many_times(rank, watch):
    model = DDP(network())
    watch(model, optimizer := torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2))

    def closure():
        backward(model, optimizer, 0)
        dist.all_reduce(loss := loss_of(model.module, 0).detach())
        return loss

    for _ in range(STEPS):
        optimizer.step(closure)


@healthy(says="no longer comparing table")
def cache_grows_with_local_batches(rank, watch):
    layers = network()
    layers.register_buffer("table", torch.arange(4), persistent=False)
    model = DDP(layers, broadcast_buffers=False)
    watch(model, optimizer := sgd(model))
    for step in range(STEPS):
        layers.table = torch.arange(5 + step + rank)
        train(model, optimizer, range(step, step + 1))


@healthy()
def evaluation_on_one_rank(rank, watch):
    model, optimizer = wrapped()
    watch(model, optimizer)
    for step in range(STEPS):
        train(model, optimizer, range(step, step + 1))
        with torch.inference_mode() if step % 2 else contextlib.nullcontext():
            if rank == 0:
                model.module(inputs(step))
            if step % 5 == 0:
                dist.barrier()


@healthy()
def storage_replaced_during_training(rank, watch):
    model, optimizer = wrapped()
    watch(model, optimizer)
    for step in range(STEPS):
        train(model, optimizer, range(step, step + 1))
        vector = nn.utils.parameters_to_vector(model.parameters())
        nn.utils.vector_to_parameters(vector.detach().clone(), model.parameters())
