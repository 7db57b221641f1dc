"""Jobs under FSDP, tensor parallelism and pipelines, healthy and not."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

from tests.jobs.catalogue import STEPS, faulty, healthy
from tests.jobs.parts import average_gradients, line, square, tensor_parallel
from tests.training import DDP, adam, backward, flip, inputs, network, noise, sgd, train

SHARDED = {"codes": ("low_coverage",)}
ALONE = {"status": "nothing_to_compare", "says": "ddpwatch.check(model) before sharding", **SHARDED}
COLUMN = {"world": 4, "cohorts": [[0], [2]]}


def _plainly(watch, model, stream=None):
    watch(model, optimizer := adam(model))
    train(model, optimizer, STEPS, stream)


def _fsdp1(strategy, **options):
    mesh = square() if strategy == "HYBRID_SHARD" else None
    return FullyShardedDataParallel(
        network(),
        sharding_strategy=ShardingStrategy[strategy],
        device_id=torch.get_default_device(),
        device_mesh=mesh,
        **options,
    )


@healthy()
def fsdp1_full(rank, watch):
    _plainly(watch, _fsdp1("FULL_SHARD"))


@healthy()
def fsdp1_full_with_original_parameters(rank, watch):
    _plainly(watch, _fsdp1("FULL_SHARD", use_orig_params=True))


@healthy()
def fsdp1_no_shard(rank, watch):
    _plainly(watch, _fsdp1("NO_SHARD"))


@healthy(world=4)
def fsdp1_hybrid(rank, watch):
    _plainly(watch, _fsdp1("HYBRID_SHARD"))


@healthy(world=4)
def fsdp1_hybrid_nested_with_original_parameters(rank, watch):
    policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy([nn.Linear])
    _plainly(watch, _fsdp1("HYBRID_SHARD", use_orig_params=True, auto_wrap_policy=policy))


@faulty("initial_state", step=0, **COLUMN)
def fsdp1_hybrid_seeded_by_rank(rank, watch):
    torch.manual_seed(rank)
    _plainly(watch, _fsdp1("HYBRID_SHARD"))


@faulty("gradients_not_reduced", step=1)
def fsdp1_no_shard_under_no_sync(rank, watch):
    model = _fsdp1("NO_SHARD", use_orig_params=True)
    with model.no_sync():
        _plainly(watch, model)


@faulty("gradients_not_reduced", step=1)
def fsdp1_handed_over_bare(rank, watch):
    model = _fsdp1("NO_SHARD")
    watch(model.module, optimizer := sgd(model))
    with model.no_sync():
        train(model, optimizer, STEPS)


@healthy(world=3)
def fully_shard_unevenly(rank, watch):
    model, mesh = network(), line()
    fully_shard(model[2], mesh=mesh)
    _plainly(watch, fully_shard(model, mesh=mesh))


@faulty("unmanaged_parameter", step=1, tensor="2.weight")
def fully_shard_leaves_a_layer_out(rank, watch):
    model = network()
    fully_shard(model[0], mesh=line())
    _plainly(watch, model)


@faulty("initial_state", step=0, tensor="shift")
def fully_shard_with_a_random_buffer(rank, watch):
    torch.manual_seed(rank)
    model = network()
    model.register_buffer("shift", torch.randn(6))
    _plainly(watch, fully_shard(model, mesh=line()))


@healthy(world=4)
def hsdp_with_evaluation(rank, watch):
    model = fully_shard(network(), mesh=square())
    watch(model, optimizer := adam(model))
    for step in range(STEPS):
        with torch.no_grad():
            model(inputs(step))
        train(model, optimizer, range(step, step + 1))


@faulty("initial_state", step=0, **COLUMN)
def hsdp_seeded_by_rank(rank, watch):
    torch.manual_seed(rank)
    _plainly(watch, fully_shard(network(), mesh=square()))


@faulty("single_element", step=4, world=4, cohorts=[[1], [3]], index=[2, 1])
def hsdp_flip_far_from_rank_0(rank, watch):
    model = fully_shard(network(), mesh=square())
    watch(model, optimizer := sgd(model))
    for step in range(STEPS):
        backward(model, optimizer, step)
        if (rank, step) == (3, 3):
            flip(model[0].weight._local_tensor, (2, 1))
        optimizer.step()


@healthy(**SHARDED)
def tensor_parallel_alone(rank, watch):
    _plainly(watch, tensor_parallel(line()), stream=0)


@healthy(world=4)
def tensor_parallel_with_fully_shard(rank, watch):
    mesh = square()
    _plainly(watch, fully_shard(tensor_parallel(mesh["inner"]), mesh=mesh["outer"]), rank // 2)


@healthy(world=4)
def tensor_parallel_with_ddp(rank, watch):
    mesh = square()
    model = tensor_parallel(mesh["inner"])
    _pre_dp_module_transform(model)
    _plainly(watch, DDP(model, process_group=mesh["outer"].get_group()), rank // 2)


@faulty("gradients_not_reduced", step=1, says="inferred")
def norm_clipped_on_one_tensor_rank(rank, watch):
    model = tensor_parallel(line())
    watch(model, optimizer := sgd(model))
    for step in range(STEPS):
        backward(model, optimizer, step, stream=0)
        if rank == 0:
            nn.utils.clip_grad_norm_(model[0].parameters(), 0.01)
        optimizer.step()


@faulty("gradients_not_reduced", step=1, tensor="2.weight", world=4, cohorts=[[0], [1]])
def norm_sees_only_its_ranks_heads(rank, watch):
    mesh = square()
    heads = nn.Unflatten(1, (-1, 3)), nn.LayerNorm(3), nn.Flatten()
    model = nn.Sequential(nn.Linear(6, 12), *heads, nn.Linear(12, 2))
    parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "4": RowwiseParallel()})
    watch(fully_shard(model, mesh=mesh["outer"]), optimizer := sgd(model))
    train(model, optimizer, STEPS, rank // 2)


@healthy(says="not comparing expert", **SHARDED)
def local_expert_beside_tensor_parallelism(rank, watch):
    model = tensor_parallel(line())
    model.expert = nn.Parameter(torch.full([4], float(rank)))
    _plainly(watch, model, stream=0)


@faulty(
    "gradients_not_reduced", step=1, says="First see whether these ranks are fed the same batch"
)
def tensor_ranks_fed_different_batches(rank, watch):
    _plainly(watch, tensor_parallel(line()))


def _with_adapter(rank, watch, summed):
    """Its first half is seeded by rank, and gets no gradient until the second has left zero."""
    model = tensor_parallel(line())
    model.down = nn.Parameter(noise((6, 3), torch.Generator().manual_seed(rank)))
    model.up = nn.Parameter(torch.zeros(3, 2))
    watch(model, optimizer := torch.optim.SGD([model.down, model.up], lr=0.05))
    for step in range(STEPS):
        backward(lambda x: x @ model.down @ model.up, optimizer, step)
        for parameter in (model.up, model.down)[: 1 + summed]:
            dist.all_reduce(parameter.grad)
        optimizer.step()


@faulty("initial_state", step=2, tensor="down", says="The gradients of down are equal")
def shared_adapter_seeded_by_rank(rank, watch):
    _with_adapter(rank, watch, summed=True)


@healthy(says="not comparing down", **SHARDED)
def trained_expert_with_its_own_gradient(rank, watch):
    _with_adapter(rank, watch, summed=False)


def _noisy(rank, watch, factor, after_step=lambda model, step: None):
    model = tensor_parallel(line())
    nn.init.normal_(model[0].bias)
    for parameter in model[0].parameters():
        parameter.register_hook(lambda gradient: gradient * (1 + rank * factor))
    watch(model, optimizer := sgd(model))
    for step in range(STEPS):
        train(model, optimizer, range(step, step + 1), stream=0)
        after_step(model, step)


@healthy(codes=("low_coverage", "rounding_noise"))
def last_bits_differ_between_tensor_ranks(rank, watch):
    _noisy(rank, watch, 1e-5)


@faulty("gradients_not_reduced", step=1)
def gradient_differs_by_a_percent(rank, watch):
    _noisy(rank, watch, 1e-2)


@faulty("unknown", step=7, never_says="has built up")
def weight_overwritten_amid_noise(rank, watch):
    def overwrite(model, step):
        model[0].weight.data += rank * (step == 5)

    _noisy(rank, watch, 1e-5, overwrite)


def _two_stages(rank, watch, after_step):
    """Ranks 0 and 1 feed ranks 2 and 3. Both stages use the same names."""
    torch.manual_seed(rank // 2)
    model = DDP(nn.Sequential(nn.Linear(6, 6)), process_group=square()["inner"].get_group())
    watch(model, optimizer := adam(model))
    for step in range(STEPS):
        optimizer.zero_grad()
        message = torch.empty(8, 6)
        if rank < 2:
            output = model(inputs(step))
            dist.send(output.detach(), rank + 2)
            dist.recv(message, rank + 2)
            output.backward(message)
        else:
            dist.recv(message, rank - 2)
            model(message.requires_grad_()).square().mean().backward()
            dist.send(message.grad, rank - 2)
        optimizer.step()
        after_step(step, optimizer)


@healthy(world=4)
def pipeline_with_ddp(rank, watch):
    _two_stages(rank, watch, lambda *_: None)


@faulty("hyperparameters", step=6, world=4, cohorts=[[2], [3]])
def second_stage_parts(rank, watch):
    def decay_on_the_last_rank(step, optimizer):
        if (rank, step) == (3, 4):
            optimizer.param_groups[0]["weight_decay"] = 0.1

    _two_stages(rank, watch, decay_on_the_last_rank)


@healthy(**ALONE)
def pipeline_stages_without_replicas(rank, watch):
    from torch.distributed.pipelining import PipelineStage

    torch.manual_seed(rank)
    model = network()
    stage = PipelineStage(model, rank, 2, torch.get_default_device())
    _plainly(watch, stage.submod)


def _experts(rank, watch, summed_over):
    """Ranks 0 and 2 hold one expert, 1 and 3 the other, and all hold the first layer."""
    model, peers = network(), square()["outer"].get_group()
    model[2].weight.data += rank % 2
    watch(model, optimizer := sgd(model), replicas={"2.*": peers})
    for step in range(STEPS):
        backward(model, optimizer, step)
        average_gradients(model[0])
        if rank in summed_over:
            average_gradients(model[2], peers)
        optimizer.step()


@healthy(world=4)
def declared_experts(rank, watch):
    _experts(rank, watch, range(4))


@faulty("gradients_not_reduced", step=1, tensor="2.weight", world=4, cohorts=[[1], [3]])
def declared_expert_left_out_of_the_sum(rank, watch):
    _experts(rank, watch, (0, 2))
