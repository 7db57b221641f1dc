"""Trainings with the real megatron-core, one after another in the same four ranks."""

import contextlib
import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

import ddpwatch
from ddpwatch.trainers import TrainerSession
from tests.compute.harm import without_and_with
from tests.fsdp.jobs import registering
from tests.graphs import stand_in
from tests.progress import models as progress
from tests.renaming import renamed
from tests.stacks import megatron_on_cpu
from tests.stacks.harness import (
    FAULTY_STEP,
    STEPS,
    as_under_the_launcher,
    at,
    by_the_recipe,
    flip,
    refusal,
    tokens,
)
from tests.trainers.outcomes import Unhookable

with megatron_on_cpu.patched():
    import megatron.core
    from megatron.core import distributed, parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import (
        OptimizerConfig,
        ParamKey,
        get_megatron_optimizer,
        optimizer_cuda_graph,
    )
    from megatron.core.optimizer.layer_wise_optimizer import configure_ddp_for_layer_wise_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

JOBS = {}
job = registering(JOBS)


@functools.lru_cache(maxsize=1)
def make_groups(tp, pp, chunks, ep, cp):
    parallel_state.destroy_model_parallel()
    virtual = chunks if chunks > 1 else None
    parallel_state.initialize_model_parallel(
        tp, pp, virtual, expert_model_parallel_size=ep, context_parallel_size=cp
    )


class Training:
    def __init__(
        self,
        tp=1,
        pp=1,
        chunks=1,
        ep=1,
        cp=1,
        bf16=False,
        zero=False,
        overlap=False,
        muon=None,
        frozen=None,
        **more,
    ):
        make_groups(tp, pp, chunks, ep, cp)
        self.tied = frozen is None
        torch.manual_seed(0)
        if torch.cuda.is_available():
            model_parallel_cuda_manual_seed(0)
        dtype = torch.bfloat16 if bf16 else torch.float32
        experts = {
            "num_moe_experts": 4,
            "moe_token_dispatcher_type": "allgather",
            "add_bias_linear": False,
        }
        self.config = TransformerConfig(
            num_layers=pp * chunks,
            hidden_size=32,
            num_attention_heads=4,
            use_cpu_initialization=True,
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
            expert_model_parallel_size=ep,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            qk_layernorm=True,
            bf16=bf16,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            batch_p2p_comm=False,
            finalize_model_grads_func=self.finalize,
            **(experts if ep > 1 else {}) | more,
        )
        sharing = {"overlap_param_gather": overlap}
        sharing["use_distributed_optimizer"] = bool(zero or overlap or muon)
        # Small buckets, so that one gather is started as another ends.
        ddp = distributed.DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, overlap_grad_reduce=overlap, bucket_size=4000, **sharing
        )
        models = [self.model(stage if chunks > 1 else None) for stage in range(chunks)]
        for model in models if frozen else ():
            model.requires_grad_(False)
        by_layer = {"optimizer": "muon", "layer_wise_param_layout": muon} if muon else {}
        settings = OptimizerConfig(lr=1e-2, bf16=bf16, params_dtype=dtype, **sharing, **by_layer)
        self.chunks = [wrapped(each, ddp, muon) for each in models]
        # Under the distributed optimizer, this group is empty on all ranks but one.
        overrides = {ParamKey(name="*final_layernorm.weight"): {"wd_mult": 0.0}}
        self.optimizer = get_megatron_optimizer(settings, self.chunks, overrides)
        self.finalizes = True

    def model(self, stage):
        place = {"ignore_virtual": False, "vp_stage": stage}
        model = GPTModel(
            self.config,
            get_gpt_layer_local_spec(self.config.num_moe_experts, qk_layernorm=True),
            vocab_size=128,
            max_sequence_length=8,
            pre_process=parallel_state.is_pipeline_first_stage(**place),
            post_process=parallel_state.is_pipeline_last_stage(**place),
            share_embeddings_and_output_weights=self.tied,
            vp_stage=stage,
        ).cuda()
        for name, parameter in model.named_parameters():
            if ".experts." in name:
                parameter.data += 0.01 * parallel_state.get_expert_model_parallel_rank()
        return Float16Module(self.config, model) if self.config.bf16 else model

    def finalize(self, chunks, *args, **kwargs):
        if self.finalizes:
            distributed.finalize_model_grads(chunks, *args, **kwargs)
        else:
            for chunk in chunks:
                chunk.finish_grad_sync()

    def parameter(self, ending):
        return next(p for name, p in self.chunks[0].named_parameters() if name.endswith(ending))

    def train(self, fault=None, steps=range(1, STEPS + 1), after=lambda: None, begun=None):
        """`fault(self, step)` runs between backward and the update.

        With `begun`, the weights' gathers are started early, and then that is called.
        """
        for step in steps:
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
            self.optimizer.zero_grad()
            if begun and step > 1:
                self.chunks[0].start_param_sync()
                begun()
            batches = 1 if self.config.pipeline_model_parallel_size == 1 else 2
            get_forward_backward_func()(
                forward_step_func=functools.partial(forward, step),
                data_iterator=[None] * len(self.chunks),
                model=self.chunks,
                num_microbatches=batches,
                seq_length=8,
                micro_batch_size=4,
            )
            if fault:
                fault(self, step)
            self.optimizer.step()
            after()


def wrapped(model, settings, muon):
    """`muon` is the layout of layer-wise Muon's buckets: "padded" or "compact"."""
    layout = None
    if muon:
        lay_out = configure_ddp_for_layer_wise_optimizer(
            [model],
            settings,
            use_layer_wise_distributed_optimizer=True,
            layer_wise_param_layout=muon,
        )
        replicas = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        experts = parallel_state.get_expert_data_parallel_world_size()
        layout = lay_out([*model.parameters()], settings.bucket_size, replicas, settings, experts)
    return distributed.DistributedDataParallel(
        model.config, settings, model, full_param_layout=layout
    )


def forward(step, _, model):
    x = tokens(parallel_state.get_data_parallel_rank(), step).cuda()
    positions, mask = torch.arange(8).expand(4, 8), torch.ones(1, 1, 8, 8).triu(1).bool()
    output = model(x, positions.cuda(), mask.cuda(), labels=x.roll(1, 1))
    return output, lambda losses: (losses.float().mean(), {})


def training(fault=None, prepare=None, every=1, **options):
    def run(rank, watch):
        own = Training(**options)
        if prepare:
            prepare(own)
        watch = functools.partial(watch, every=every)
        by_the_recipe("Megatron", watch, model_chunks=own.chunks, optimizer=own.optimizer)
        own.train(fault)
        for chunk in own.chunks if options.get("overlap") else ():
            chunk.disable_forward_pre_hook()  # As before an evaluation or a checkpoint.

    return run


def other_rate(own, step):
    for group in own.optimizer.param_groups if at(step) else ():
        group["lr"] *= 2


def other_rate_of_muon(own, step):
    for group in own.optimizer.chained_optimizers[0].param_groups if at(step) else ():
        group["lr"] *= 2


def rate_for_one_step(own, step):
    for group in own.optimizer.param_groups:
        group["lr"] = 0.02 if at(step) else 0.01


def halved_gradients(own, step):
    for parameter in own.chunks[0].parameters() if at(step) else ():
        parameter.main_grad.mul_(0.5)


def cleared_state(own, step):
    if at(step):
        own.optimizer.optimizer.state.clear()


def unsummed_norms(own):
    own.config.qk_layernorm = False


def unsummed_embeddings(own):
    own.finalizes = False


def flipping(ending, attribute="data", bit=20):
    return lambda own, step: at(step) and flip(getattr(own.parameter(ending), attribute), bit=bit)


# Jobs with the same process groups are together, since making those takes the most time.

OPTIMIZERS = {
    "fp32": {},
    "bf16": {"bf16": True},
    "distributed": {"zero": True},
    "distributed bf16": {"zero": True, "bf16": True},
    "overlap": {"overlap": True, "bf16": True},
}
for name, options in OPTIMIZERS.items():
    JOBS[f"healthy {name}"] = training(tp=2, **options)
    JOBS[f"norm {name}"] = training(prepare=unsummed_norms, tp=2, **options)
    JOBS[f"rate {name}"] = training(other_rate, tp=2, **options)
    JOBS[f"passing rate {name}"] = training(rate_for_one_step, every=4, tp=2, **options)
    JOBS[f"healthy to the end {name}"] = training(every=3, tp=2, **options)
JOBS["passing gradients"] = training(halved_gradients, every=4, tp=2, bf16=True)
JOBS["healthy sinks"] = training(tp=2, softmax_type="learnable")
JOBS["master"] = training(flipping("linear_fc1.weight", "main_param", bit=0), tp=2, bf16=True)


def repeating(name):
    @without_and_with
    def run(attach):
        own = Training(tp=2, **OPTIMIZERS[name])
        attach(own.chunks, own.optimizer)
        own.train()
        for chunk in own.chunks if name == "overlap" else ():
            chunk.disable_forward_pre_hook()
        return list(own.chunks[0].parameters())

    return run


JOBS |= {f"repeated {name}": repeating(name) for name in ("fp32", "overlap")}


def fusing(own):
    """Does what a fused backward kernel does: adds to `main_grad`, and gives autograd garbage."""

    def add(parameter, gradient):
        parameter.main_grad.add_(gradient)
        parameter.grad_added_to_main_grad = True
        return torch.full_like(gradient, torch.nan)

    for name, parameter in own.chunks[0].named_parameters():
        if ".linear_" in name and parameter.dim() > 1:
            parameter.register_hook(functools.partial(add, parameter))


def with_batches(*, same=False, nan=False, prepare=None, **options):
    def changed(step, _, model, real=forward):
        with mock.patch.dict(
            globals(), tokens=(lambda _, n, f=tokens: f(0, n)) if same else tokens
        ):
            output, reduce = real(step, _, model)
        return output * (torch.nan if nan and at(step, rank=3) else 1), reduce

    def run(rank, watch):
        with mock.patch.dict(globals(), forward=changed):
            training(prepare=prepare, every=STEPS - 1, **options)(rank, watch)

    return run


for name, options in {"overlap": OPTIMIZERS["overlap"], "fused": {"prepare": fusing}}.items():
    JOBS[f"same batch {name}"] = with_batches(same=True, tp=2, **options)
    JOBS[f"nan source {name}"] = with_batches(nan=True, tp=2, **options)
JOBS["healthy fused"] = training(prepare=fusing, tp=2)


def progressing(cut=False, **options):
    def run(rank, watch):
        own = Training(tp=2, **options)
        for group in own.optimizer.param_groups:
            group.update(lr=1e-5, weight_decay=0.0)
        if cut:
            mlp = next(m for name, m in own.chunks[0].named_modules() if name.endswith(".mlp"))
            mlp.register_forward_hook(lambda _, __, outputs: [each * 0 for each in outputs])
        with progress.impatient():
            watch(own.chunks, own.optimizer, every=progress.EVERY)
        own.train(steps=range(progress.STEPS))

    return run


for name in ("fp32", "distributed bf16"):
    JOBS[f"slow norms {name}"] = progressing(**OPTIMIZERS[name])
    JOBS[f"no gradient {name}"] = progressing(cut=True, **OPTIMIZERS[name])


def loading_late(*, reloaded=False, **options):
    def run(rank, watch):
        own = Training(tp=2, **options)
        own.parameter("linear_fc1.weight").data.neg_()
        if reloaded:
            own.optimizer.reload_model_params()
        report = ddpwatch.verify(own.chunks, ddpwatch.manifest(own.chunks))
        watch(own.chunks, own.optimizer)
        own.train(steps=[1])
        return report

    return run


for name in ("bf16", "distributed bf16"):
    JOBS[f"stale {name}"] = loading_late(**OPTIMIZERS[name])
    JOBS[f"reloaded {name}"] = loading_late(reloaded=True, **OPTIMIZERS[name])


def duplicating(fault=None, **options):
    """Transformer Engine marks a duplicated layer's weight as split, like this one."""

    def run(rank, watch):
        own = Training(tp=2, **options)
        own.parameter("position_embeddings.weight").tensor_model_parallel = True
        holders = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        watch(own.chunks, own.optimizer, replicas={"*.position_embeddings.weight": holders})
        own.train(fault)

    return run


def other_gradient_across_tp(own, step):
    """Each data-parallel group stays equal within itself."""
    if step == FAULTY_STEP and parallel_state.get_tensor_model_parallel_rank():
        own.parameter("position_embeddings.weight").main_grad.neg_()


for name in ("bf16", "distributed bf16"):
    JOBS[f"healthy duplicated {name}"] = duplicating(**OPTIMIZERS[name])
    JOBS[f"duplicated {name}"] = duplicating(other_gradient_across_tp, **OPTIMIZERS[name])


def repairing(**options):
    def run(rank, watch):
        own = Training(tp=2, **options)
        unsummed_norms(own)
        monitor = watch(own.chunks, own.optimizer, on_divergence="raise")
        try:
            own.train(steps=[1, 2])
        except ddpwatch.DivergenceError as error:
            raised = error.report
        own.config.qk_layernorm = True
        repaired = monitor.resync()
        own.train(steps=[3, 4, 5])
        return raised, repaired, monitor.check()

    return run


for name in ("bf16", "distributed bf16", "overlap"):
    JOBS[f"resync {name}"] = repairing(**OPTIMIZERS[name])


def checking_in_each_step(*, in_flight=False, **options):
    """Returns whether the result is that of an unwatched job, and the blocking checks' statuses.

    With `in_flight`, they come after the gathers have begun, and before the forward pass ends them.
    """

    def run(rank, watch):
        weights, reports = [], []
        for watched in (False, True):
            own = Training(overlap=True, bf16=True, **options)
            monitor = watched and watch(own.chunks, own.optimizer, every=2)

            def check(*_, monitor=monitor, own=own):
                reports.extend([monitor.check(), ddpwatch.check(own.chunks)] if monitor else [])

            own.train(check, **{"begun" if in_flight else "after": check})
            own.chunks[0].disable_forward_pre_hook()
            weights.append(torch.cat([p.detach().flatten() for p in own.chunks[0].parameters()]))
        return torch.equal(*weights), {report.status for report in reports}

    return run


JOBS["blocking overlap"] = checking_in_each_step(tp=2)


@job
def check_before_training(rank, watch):
    own = Training(tp=2, overlap=True)
    weight = own.parameter("linear_fc1.weight")
    weight.data += rank == 1
    before = weight.detach().clone()
    return ddpwatch.check(own.chunks).status, torch.equal(weight, before)


@job
def check_within_a_group(rank, watch):
    (own := Training(tp=2, overlap=True)).train(steps=[1])
    return ddpwatch.check(own.chunks, group=parallel_state.get_data_parallel_group()).status


@job
def replayed(rank, watch):
    """As in a CUDA graph, the gathers run and the flags that tell of them stay as they were."""
    own = Training(tp=2, overlap=True)
    monitor = watch(own.chunks, own.optimizer)

    def set_flags(value):
        for group in own.chunks[0].bucket_groups:
            group.param_gather_dispatched = value

    for step in range(1, STEPS + 1):
        set_flags(False)
        own.train(lambda *_: set_flags(True), [step])
    return monitor.check().status


class SplitNorm(torch.nn.LayerNorm):
    """As Mamba's: each tensor-parallel rank has other channels, and only checkpoints are told."""

    def sharded_state_dict(self):
        raise NotImplementedError


def split_norms(own):
    unsummed_norms(own)
    for name, module in own.chunks[0].named_modules():
        if name.endswith(("q_layernorm", "k_layernorm")):
            module.__class__ = SplitNorm


@job
def under_a_callback(rank, watch):
    own, session = Training(tp=2, zero=True), TrainerSession({"every": 1, "report_dir": None})
    session.start(torch.nn.ModuleList(own.chunks), [Unhookable(own.optimizer)], 0)
    watch.adopt(*session.monitors)
    steps = itertools.count(1)
    own.train(other_rate, after=lambda: session.stepped(next(steps)))


JOBS["healthy split norms"] = training(prepare=split_norms, tp=2)


def counting(name, fault=None, *, optimizer):
    def run(rank, watch):
        own = Training(tp=2, **OPTIMIZERS[name])
        group = parallel_state.get_data_parallel_group()
        monitor = watch(own.chunks[0], own.optimizer if optimizer else None, group=group)
        own.train(fault, after=monitor.step)
        if name == "overlap":
            own.chunks[0].disable_forward_pre_hook()

    return run


JOBS["healthy by hand"] = counting("distributed", optimizer=False)
JOBS["healthy by hand, overlap"] = counting("overlap", optimizer=False)
JOBS["healthy by both"] = counting("bf16", optimizer=True)
JOBS["rate by hand"] = counting("distributed", other_rate, optimizer=False)


def changing(change=lambda own: contextlib.nullcontext(), fault=None, **options):
    """On a newer version. Within the context `change(training)`, it differs from the tested one."""

    def run(rank, watch):
        own = Training(**options)
        with mock.patch.object(megatron.core, "__version__", "0.99.0rc1"), change(own):
            watch(own.chunks, own.optimizer)
            own.train(fault)
            for chunk in own.chunks if options.get("overlap") else ():
                chunk.disable_forward_pre_hook()

    return run


def in_members(name):
    return lambda own: renamed(name, *own.optimizer.chained_optimizers)


def in_chain(name):
    return lambda own: renamed(name, own.optimizer)


def in_parameters(name):
    return lambda own: renamed(name, *own.chunks[0].parameters())


for name in ("bf16", "distributed bf16", "overlap"):
    JOBS[f"healthy newer {name}"] = changing(tp=2, **OPTIMIZERS[name])
    JOBS[f"rate newer {name}"] = changing(fault=other_rate, tp=2, **OPTIMIZERS[name])
JOBS["norm newer"] = changing(lambda own: contextlib.nullcontext(unsummed_norms(own)), tp=2)
JOBS["without float16_groups"] = changing(in_members("float16_groups"), tp=2, bf16=True)
JOBS["without tensor_model_parallel"] = changing(in_parameters("tensor_model_parallel"), tp=2)
JOBS["without use_forward_hook"] = changing(
    lambda own: renamed("use_forward_hook", *own.chunks), tp=2, overlap=True
)
JOBS["without param_gather_handle"] = changing(
    lambda own: renamed("param_gather_handle", *own.chunks[0].bucket_groups), tp=2, overlap=True
)


def graphing(fault, *, before_attach, **options):
    """Runs Megatron's own wrapper, which captures the second step, on a stand-in for the graph."""

    def run(rank, watch):
        own = Training(**options)
        for group in own.optimizer.param_groups:  # A replay reads only a rate that is a tensor.
            group["lr"] = torch.tensor(group["lr"])

        @contextlib.contextmanager
        def capture(graph, **_):
            weights = SimpleNamespace(
                param_groups=[{"params": [*own.chunks[0].parameters()]}], state={}
            )
            with stand_in.capture(graph, weights):
                yield
            graph.work.append(functools.partial(type(own.optimizer).step, own.optimizer))

        unneeded = dict.fromkeys(["get_graph_pool", "get_shared_capture_stream"], lambda *_: None)
        with (
            stand_in.installed(),
            mock.patch.object(torch.cuda, "graph", capture),
            mock.patch.multiple(optimizer_cuda_graph, **unneeded),
        ):
            if not before_attach:
                watch(own.chunks, own.optimizer)
            own.optimizer.step = optimizer_cuda_graph.OptimizerCudaGraphWrapper(own.optimizer.step)
            if before_attach:
                watch(own.chunks, own.optimizer)
            own.train(fault)
        optimizer_cuda_graph.OptimizerCudaGraphWrapper.reset_cuda_graph()

    return run


for order, first in (("wrapped first", True), ("attached first", False)):
    JOBS[f"healthy graphed, {order}"] = graphing(None, before_attach=first, tp=2, zero=True)
    JOBS[f"rate graphed, {order}"] = graphing(other_rate, before_attach=first, tp=2, zero=True)
    JOBS[f"healthy graphed overlap, {order}"] = graphing(None, before_attach=first, overlap=True)


class TELinear(torch.nn.Embedding):
    """It stands for Transformer Engine's layer, which needs a GPU."""

    parallel_mode = None


def falsely_marked(fault):
    def run(rank, watch):
        own = Training(tp=2, bf16=True)
        layer = own.chunks[0].module.module.embedding.position_embeddings
        layer.__class__ = TELinear
        layer.weight.tensor_model_parallel, layer.weight.partition_dim = True, 0
        with mock.patch("megatron.core.extensions.transformer_engine.TELinear", TELinear):
            watch(own.chunks, own.optimizer)
            own.train(fault)
            return None if fault else ddpwatch.manifest(own.chunks)

    return run


JOBS["healthy falsely marked"] = falsely_marked(None)
JOBS["falsely marked"] = falsely_marked(other_gradient_across_tp)


@job
def unreduced(rank, watch):
    own = Training()
    watch(own.chunks, own.optimizer)
    own.config.finalize_model_grads_func = None
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    own.train(lambda *_: dist.all_reduce(torch.ones(1).cuda(), group=group))  # As for the loss.


for layout in ("padded", "compact"):
    for name in (f"muon {layout}", f"muon {layout}, overlap"):
        options = {"muon": layout, "overlap": "overlap" in name, "bf16": True}
        JOBS[f"healthy {name}"] = training(**options)
        JOBS[f"rate {name}"] = training(other_rate_of_muon, **options)
    JOBS[f"blocking {layout}, in flight"] = checking_in_each_step(muon=layout, in_flight=True)
    JOBS[f"blocking {layout}"] = checking_in_each_step(muon=layout)
JOBS["without dp_cp_params_list"] = changing(
    lambda own: renamed("dp_cp_params_list", own.optimizer.chained_optimizers[0]),
    muon="compact",
    bf16=True,
)
for name, where in {
    "ddp_config": in_members,
    "_get_model_param_range_map": in_members,
    "chained_optimizers": in_chain,
}.items():
    JOBS[f"without {name}"] = changing(where(name), other_rate, zero=True)
JOBS["state distributed"] = training(cleared_state, zero=True, bf16=True)
JOBS["rate on four"] = training(other_rate, zero=True, bf16=True)


@job
def fused_step_counts(rank, watch):
    """Transformer Engine's Adam counts steps in each group in which the rank has parameters."""

    def count(own, step):
        for group in own.optimizer.param_groups:
            group["step"] = step if group["params"] else 0

    own = Training(zero=True)
    watch(own.chunks, own.optimizer)
    own.train(count)
    empty = [None] * dist.get_world_size()
    dist.all_gather_object(empty, [not group["params"] for group in own.optimizer.param_groups])
    return empty


# The ranks have the groups of context parallelism. Its attention needs Transformer Engine.
JOBS["context"] = training(flipping("linear_fc1.weight"), cp=4)
JOBS["healthy experts"] = training(ep=2, bf16=True, zero=True)
JOBS["healthy muon experts"] = training(ep=2, bf16=True, muon="padded")
JOBS["rate muon experts"] = training(other_rate_of_muon, ep=2, bf16=True, muon="padded")
JOBS["healthy newer experts"] = changing(ep=2)
JOBS["without allreduce"] = changing(in_parameters("allreduce"), ep=2)
JOBS["healthy expert bias"] = training(
    ep=2, moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid"
)
JOBS["expert"] = training(flipping("local_experts.0.linear_fc1.weight"), ep=2)
JOBS["healthy expert buffers"] = training(
    prepare=lambda own: (
        own.chunks[0]
        .module.decoder.layers[0]
        .mlp.experts.register_buffer(
            "amax", torch.tensor(parallel_state.get_expert_model_parallel_rank()).cuda()
        )
    ),
    ep=2,
)


@job
def refusal_on_one_stage(rank, watch):
    own = Training(pp=2, bf16=True)
    own.optimizer.config.optimizer_cpu_offload = rank >= 2
    return refusal(watch(own.chunks, own.optimizer).resync)


@job
def frozen_stage(rank, watch):
    """A stage that waited for its verdict inside step() would hold up the others' forward pass."""
    own = Training(pp=2, overlap=True, frozen=rank >= 2)
    watch(own.chunks, own.optimizer, on_divergence="raise")
    own.train()
    own.chunks[0].disable_forward_pre_hook()


JOBS["healthy pipeline"] = training(pp=2)
JOBS["healthy pipeline, distributed"] = training(pp=2, zero=True, bf16=True)
JOBS["embeddings"] = training(prepare=unsummed_embeddings, pp=2)
JOBS["embeddings, distributed"] = training(prepare=unsummed_embeddings, pp=2, zero=True, bf16=True)
JOBS["healthy interleaved"] = training(pp=2, chunks=2, bf16=True)


@job
def launched(rank, watch):
    def run(options):
        (own := Training(**options)).train(other_rate)
        return own, own.optimizer

    set_ups = [{"pp": 2, "chunks": 2}, {"tp": 2, **OPTIMIZERS["overlap"]}]
    return [as_under_the_launcher(functools.partial(run, each)) for each in set_ups]
