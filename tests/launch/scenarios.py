"""Training jobs that never mention ddpwatch. Each returns whatever holds its optimizers."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.training import adam, backward, inputs, loss_of, network, sgd, train, wrapped

STEPS = 3


def built_before_wrapping(rank):
    """The ranks start unequal, and rank 0 keeps a moving average beside the model."""
    torch.manual_seed(rank)
    bare = network()
    optimizer = adam(bare)
    model = DDP(bare)
    if rank == 0:
        both = nn.ModuleDict({"online": bare, "average": copy.deepcopy(bare)})
    train(model, optimizer, STEPS)
    return optimizer, rank == 0 and both


def averaged_by_hand(rank):
    """An unwrapped model, a loss with a parameter and a rank-local copy, in one container."""
    system = nn.ModuleDict({"model": network(), "loss": nn.PReLU(), "average": network()})
    system.average[0].weight.data += rank
    parameters = [*system.model.parameters(), *system.loss.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    for step in range(STEPS):
        backward(lambda x: system.loss(system.model(x)), optimizer, step)
        for parameter in parameters:
            dist.all_reduce(parameter.grad)
        optimizer.step()
    return optimizer


class Caching(nn.Linear):
    def forward(self, x):
        self.register_buffer("cache", x.clone(), persistent=False)
        return super().forward(x)


def cache_filled_by_the_first_batch(rank):
    model = DDP(Caching(6, 2), broadcast_buffers=False)
    train(model, optimizer := sgd(model), STEPS)
    return optimizer


def zero(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    train(model, optimizer, STEPS)
    return optimizer


def post_local_sgd(rank):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = network()
    optimizer = PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(period=2))
    train(model, optimizer, STEPS)
    return optimizer


def fsdp1(rank, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    model = FullyShardedDataParallel(
        network(),
        sharding_strategy=ShardingStrategy.NO_SHARD,
        device_id=torch.device("cpu"),
        **options,
    )
    train(model, optimizer := sgd(model), STEPS)
    return optimizer


def fsdp1_with_original_parameters(rank):
    return fsdp1(rank, use_orig_params=True)


def hybrid_fully_shard(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model = network()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    train(model, optimizer := sgd(model), STEPS)
    return optimizer


def resumed_from_a_distributed_checkpoint(rank):
    """Asking for the optimizer's state makes it step, before the weights have been loaded."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, optimizer = wrapped(adam)
    saved = copy.deepcopy(model.state_dict())
    model.module[0].weight.data += rank
    get_optimizer_state_dict(model, optimizer)
    model.load_state_dict(saved)
    train(model, optimizer, STEPS)
    return optimizer


def compiled(rank):
    model, optimizer = wrapped(adam)
    model = torch.compile(model, backend="eager")
    step = torch.compile(optimizer.step, backend="eager")
    for number in range(STEPS):
        backward(model, optimizer, number)
        step()
    return optimizer


def gan(rank, skips=False, bypasses=False):
    """Two models of one shape, so that monitors paired wrongly would find them different."""
    (maker, first), (critic, second) = wrapped(), wrapped()
    for step in range(STEPS):
        backward(critic.module if bypasses else critic, second, step)
        if not (skips and (rank, step) == (1, 0)):
            second.step()
        train(maker, first, range(step, step + 1))
    return first, second


def gan_that_bypasses_one_wrapper(rank):
    return gan(rank, bypasses=True)


def gan_that_skips_a_first_step(rank):
    return gan(rank, skips=True)


def two_optimizers_in_one_wrapper(rank, noise=0.0):
    model = DDP(network())
    matrices = torch.optim.SGD([p for p in model.parameters() if p.ndim == 2], lr=0.1)
    vectors = torch.optim.Adam([p for p in model.parameters() if p.ndim == 1])
    for step in range(STEPS):
        model.zero_grad()
        loss_of(model, step).backward()
        model.module[0].weight.grad += noise * rank
        matrices.step()
        vectors.step()
    return matrices, vectors


def noise_under_one_of_two_optimizers(rank):
    return two_optimizers_in_one_wrapper(rank, noise=0.1)


def never_wrapped(rank):
    model = network()
    train(model, optimizer := sgd(model), STEPS)
    return optimizer


def loss_outside_the_wrapper(rank):
    model, loss = DDP(network()), nn.PReLU()
    optimizer = torch.optim.SGD([*model.parameters(), *loss.parameters()], lr=0.1)
    train(lambda x: loss(model(x)), optimizer, STEPS)
    return optimizer


def loaded_on_one_rank(rank):
    model, optimizer = wrapped()
    if rank == 0:
        model.module.load_state_dict(network().state_dict())
    train(model, optimizer, STEPS)
    return optimizer


def attaches_by_itself(rank, after=0):
    import ddpwatch

    model, optimizer = wrapped()
    train(model, optimizer, after)
    monitor = ddpwatch.attach(model, optimizer)
    train(model, optimizer, STEPS)
    other = DDP(nn.Linear(6, 2))
    train(other, second := sgd(other), STEPS)
    return monitor, optimizer, second


def attaches_after_a_warm_up(rank):
    return attaches_by_itself(rank, after=1)


class Teacher(nn.Linear):
    pass


def with_a_teacher(rank):
    system = nn.ModuleDict({"student": DDP(network()), "teacher": Teacher(6, 2)})
    train(system.student, optimizer := sgd(system.student), STEPS)
    return optimizer, system


def never_steps(rank):
    return wrapped()


def trains_copies(rank):
    copies = [p.detach().clone().requires_grad_() for p in network().parameters()]
    torch.optim.SGD(copies, lr=0.1).step()


class Engine:
    """Updates a different parameter on each rank, as an optimizer that shards its state does."""

    def __init__(self, model, rank):
        self.inner = torch.optim.SGD([list(model.parameters())[rank]], lr=0.1)
        self.param_groups = [{"params": list(model.parameters())}]

    def step(self):
        self.inner.step()


def home_made_sharding(rank, kind=Engine):
    model = network()
    model(inputs(0)).sum().backward()
    kind(model, rank).step()


def home_made_sharding_beside_a_plain_optimizer(rank):
    (model, optimizer), sharded = wrapped(), DDP(network())
    engine = Engine(sharded, rank)
    for step in range(STEPS):
        train(model, optimizer, range(step, step + 1))
        loss_of(sharded, step).backward()
        engine.step()
    return optimizer, engine


def an_optimizer_for_each_batch(rank):
    for _ in range(70):
        torch.optim.SGD([torch.zeros(2, requires_grad=True)], lr=0.1).step()


def deepspeed(rank):
    home_made_sharding(rank, type("Z", (Engine,), {"__module__": "deepspeed.runtime.zero"}))


def megatron(rank):
    home_made_sharding(rank, type("M", (Engine,), {"__module__": "megatron.core.optimizer"}))


def an_optimizer_for_each_parameter(rank):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(10)))
    for optimizer in [torch.optim.SGD([p], lr=0.1) for p in model.parameters()]:
        optimizer.step()


def moving_average_that_holds_the_model(rank):
    model = DDP(network())
    average = nn.ModuleDict({"online": model, "copy": copy.deepcopy(model.module)})
    system = nn.ModuleDict({"model": model, "average": average})
    average["copy"][0].weight.data += rank
    train(model, optimizer := sgd(model), STEPS)
    return optimizer, system


def caches_and_untrained_branches_that_grow_later(rank):
    system = nn.ModuleDict({"model": network(), "loss": nn.PReLU(), "probe": network()})
    optimizer = torch.optim.SGD([*system.model.parameters(), *system.loss.parameters()], lr=0.1)
    for step in range(STEPS):
        backward(lambda x: system.loss(system.model(x)), optimizer, step, stream=0)
        optimizer.step()
        system.model.register_buffer("cache", torch.tensor(rank), persistent=False)
        system.probe.register_buffer("mean", torch.tensor(rank))
    return optimizer, system
