"""Jobs whose replicas get different gradients."""

import types

import torch
from torch import nn

from tests.jobs.catalogue import STEPS, faulty
from tests.training import DDP, adam, backward, loss_of, network, noise, sgd, train, wrapped


@faulty("not_wrapped", step=1)
def no_wrapper(rank, watch):
    model = network()
    watch(model, optimizer := sgd(model))
    train(model, optimizer, STEPS)


@faulty("gradients_not_reduced", step=1, says="not model.module(x)")
def inner_module_called(rank, watch):
    model, optimizer = wrapped()
    watch(model, optimizer)
    train(model.module, optimizer, STEPS)


@faulty("gradients_not_reduced", step=1)
def bare_model_watched_and_called(rank, watch):
    model, optimizer = wrapped()
    watch(model.module, optimizer)
    train(model.module, optimizer, STEPS)


@faulty("gradients_not_reduced", step=7)
def inner_module_called_later(rank, watch):
    model, optimizer = wrapped(adam)
    watch(model, optimizer)
    train(model, optimizer, 6)
    train(model.module, optimizer, range(6, STEPS))


@faulty("gradients_not_reduced", step=1)
def forward_called_by_name(rank, watch):
    model, optimizer = wrapped(adam)
    watch(model, optimizer)
    train(model.module.forward, optimizer, STEPS)


@faulty("gradients_not_reduced", step=1)
def bypass_inside_a_closure(rank, watch):
    model, optimizer = wrapped()
    watch(model, optimizer)
    for step in range(STEPS):
        optimizer.step(lambda step=step: backward(model.module, optimizer, step))


@faulty("gradients_not_reduced", step=1)
def always_under_no_sync(rank, watch):
    model, optimizer = wrapped()
    watch(model, optimizer)
    with model.no_sync():
        train(model, optimizer, STEPS)


@faulty("gradients_not_reduced", step=1)
def gradients_from_autograd_grad(rank, watch):
    model, optimizer = wrapped()
    watch(model, optimizer)
    for step in range(STEPS):
        gradients = torch.autograd.grad(loss_of(model, step), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()


class Boxed(nn.Sequential):
    def forward(self, x):
        return types.SimpleNamespace(content=super().forward(x))


@faulty("gradients_not_reduced", step=1)
def static_graph_with_boxed_output(rank, watch):
    model = DDP(Boxed(*network()), static_graph=True)
    watch(model, optimizer := sgd(model))
    train(lambda x: model(x).content, optimizer, STEPS)


@faulty("gradients_not_reduced", step=1, tensor="second.0.weight")
def one_of_two_wrappers_bypassed(rank, watch):
    model = nn.ModuleDict({"first": DDP(network()), "second": DDP(network())})
    watch(model, optimizer := sgd(model))
    train(lambda x: model.first(x) + model.second.module(x), optimizer, STEPS)


@faulty("gradients_modified", step=1)
def clipped_with_a_private_layer(rank, watch):
    layers = network()
    DDP._set_params_and_buffers_to_ignore_for_model(layers, ["2.weight", "2.bias"])
    model = DDP(layers)
    watch(model, optimizer := sgd(model))
    for step in range(STEPS):
        backward(model, optimizer, step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()


@faulty("gradients_modified", step=1)
def local_gradient_noise(rank, watch):
    model, optimizer = wrapped()
    watch(model, optimizer)
    generator = torch.Generator().manual_seed(rank)
    for step in range(STEPS):
        backward(model, optimizer, step)
        for parameter in model.parameters():
            parameter.grad += 1e-3 * noise(parameter.shape, generator)
        optimizer.step()


@faulty("gradients_modified", step=1)
def loss_scales_differ(rank, watch):
    model, optimizer = wrapped()
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=2.0 ** (8 + rank))
    watch(model, optimizer)
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()


@faulty("unmanaged_parameter", step=1, tensor="2.weight", says="does not know these trainable")
def layer_swapped_after_wrapping(rank, watch):
    model = DDP(network(), find_unused_parameters=True)
    model.module[2] = nn.Linear(12, 2)
    watch(model, optimizer := sgd(model))
    train(model, optimizer, STEPS)


def _with_outside_factor(watch, size):
    model, factor = DDP(network()), nn.Parameter(torch.ones(size))
    watch(model, optimizer := torch.optim.SGD([*model.parameters(), factor], lr=0.05))
    train(lambda x: model(x) * factor, optimizer, STEPS)


@faulty("unmanaged_parameter", step=1, tensor="param_groups[0].params[4]")
def parameter_outside_the_wrapper(rank, watch):
    _with_outside_factor(watch, 2)


@faulty("unmanaged_parameter", step=1, tensor="param_groups[0].params[4]")
def scalar_outside_the_wrapper(rank, watch):
    _with_outside_factor(watch, ())


@faulty("unmanaged_parameter", step=2, tensor="param_groups[0].params[4]")
def scalar_that_adam_moves_alike_at_first(rank, watch):
    model, offset = DDP(network()), nn.Parameter(torch.tensor(8.0))
    watch(model, optimizer := torch.optim.Adam([*model.parameters(), offset], lr=0.01))
    train(lambda x: model(x) + offset, optimizer, STEPS)


@faulty("unmanaged_parameter", step=5)
def thawed_after_wrapping(rank, watch):
    layers = network()
    layers[0].requires_grad_(False)
    model = DDP(layers)
    watch(model, optimizer := adam(model))
    train(model, optimizer, 4)
    layers[0].requires_grad_(True)
    train(model, optimizer, range(4, STEPS))


@faulty("unmanaged_parameter", step=5, tensor="3.weight")
def layer_added_during_training(rank, watch):
    model, optimizer = wrapped()
    watch(model, optimizer)
    train(model, optimizer, 4)
    model.module.append(nn.Linear(2, 2))
    optimizer.add_param_group({"params": list(model.module[3].parameters())})
    train(model, optimizer, range(4, STEPS))
