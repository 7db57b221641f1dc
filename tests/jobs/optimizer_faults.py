"""Jobs with several optimizers, or with one that hides its inputs. The advice must be true."""

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.jobs.catalogue import STEPS, faulty, healthy
from tests.training import DDP, Container, adam, backward, loss_of, network, sgd, train, wrapped

NO_TOLERANCE = {"never_says": "tolerance="}


def _halves(model):
    return [adam(model.module[0]), sgd(model.module[2], momentum=0.9)]


@faulty("hyperparameters", step=5, tensor="2.weight", says="optimizers[1].param_groups[0].lr is")
def rate_differs_inside_a_container(rank, watch):
    model = DDP(network())
    watch(model, container := Container(_halves(model)))
    train(model, container, 4)
    container.optimizers[1].param_groups[0]["lr"] *= 1 + rank
    train(model, container, range(4, STEPS))


@faulty("optimizer_state", step=5, says="0.bias.exp_avg")
def state_cleared_inside_a_container(rank, watch):
    model = DDP(network())
    watch(model, container := Container(_halves(model)))
    train(model, container, 4)
    if rank:
        container.optimizers[0].state.clear()
    train(model, container, range(4, STEPS))


def _in_reverse(model, optimizers, steps):
    for step in steps:
        model.zero_grad()
        loss_of(model, step).backward()
        for optimizer in reversed(optimizers):
            optimizer.step()


@healthy()
def list_of_optimizers(rank, watch):
    model = DDP(network())
    watch(model, optimizers := _halves(model))
    _in_reverse(model, optimizers, range(STEPS))


@faulty("optimizer_state", step=5, tensor="2.weight")
def state_differs_in_the_optimizer_that_steps_first(rank, watch):
    model = DDP(network())
    watch(model, optimizers := _halves(model))
    _in_reverse(model, optimizers, range(4))
    if rank:
        optimizers[1].state.clear()
    _in_reverse(model, optimizers, range(4, STEPS))


@faulty(
    "skipped_step",
    step=5,
    tensor="2.weight",
    says="Only some ranks stepped optimizers[0]",
    never_says="absent",
)
def one_optimizer_left_out_on_one_rank(rank, watch):
    model = DDP(network())
    watch(model, optimizers := _halves(model)[::-1])
    _in_reverse(model, optimizers[::-1], range(4))
    _in_reverse(model, optimizers[::-1][: 2 - rank], range(4, STEPS))


# The step history lacks the inputs of a new optimizer's first step.
@faulty("optimizer_state", step=5, never_says="optimizers[", between_checks="unknown")
def optimizer_rebuilt_on_one_rank(rank, watch):
    model, optimizer = wrapped(adam)
    watch(model, optimizer)
    train(model, optimizer, 4)
    train(model, adam(model) if rank else optimizer, range(4, STEPS))


class Custom(torch.optim.Optimizer):
    def __init__(self, parameters, after, gradient="grad"):
        super().__init__(parameters, {"lr": 0.05})
        self._after, self._gradient = after, gradient

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.05 * getattr(parameter, self._gradient)
            self._after(parameter)


def _custom(watch, after):
    model, optimizer = wrapped(lambda model: Custom(model.parameters(), after))
    watch(model, optimizer)
    train(model, optimizer, STEPS)


@faulty("optimizer_update", step=1, says="Equal weights, gradients and hyperparam", **NO_TOLERANCE)
def large_noise_in_the_update(rank, watch):
    _custom(watch, lambda parameter: parameter.mul_(1 + 1e-3 * rank))


@faulty(
    "optimizer_update", step=1, says="of rounding size: if the kernels cause it, set tolerance="
)
def last_bits_of_the_update(rank, watch):
    _custom(watch, lambda parameter: parameter.mul_(1 + 2e-7 * rank))


@faulty("optimizer_update", step=1, says="ran 4 collectives in this step", **NO_TOLERANCE)
def optimizer_gathers_wrongly(rank, watch):
    def gather(parameter):
        dist.all_reduce(parameter.clone())
        parameter.mul_(1 + 2e-7 * rank)

    _custom(watch, gather)


@faulty(
    "optimizer_update", step=1, says="The gradients could not be shown to be equal", **NO_TOLERANCE
)
def gradients_kept_elsewhere(rank, watch):
    model = DDP(network())
    watch(model, optimizer := Custom(model.parameters(), id, "main_grad"))
    for step in range(STEPS):
        backward(model, optimizer, step)
        for parameter in model.parameters():
            parameter.main_grad, parameter.grad = parameter.grad * (1 + rank), None
        optimizer.step()


class ForgetsToBroadcast(ZeroRedundancyOptimizer):
    def _sync_params(self):
        pass


@faulty("optimizer_update", step=1, says="The state could not be shown to be equal", **NO_TOLERANCE)
def partitions_never_gathered(rank, watch):
    model, optimizer = wrapped(lambda m: ForgetsToBroadcast(m.parameters(), torch.optim.Adam))
    watch(model, optimizer)
    train(model, optimizer, STEPS)
