"""Training as it is done on GPUs. gpu_jobs.py runs each scenario healthily, and then with a fault.

A scenario takes a `Run`, attaches through it, and makes STEPS steps. It calls `Run.set_rate` before
each update, which in the faulty run halves rank 1's learning rate from FAULTY_STEP on.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

STEPS, FAULTY_STEP, EVERY = 31, 16, 10
RATE, WIDTH = 1e-3, 64
EAGER_STEPS = 11
"""DDP needs so many before its backward pass can be captured."""
GRAPH_NOTE = "graph_hides_gathers"
"""The one code that is logged as information, and not as a warning."""
OPTIONS = {"every": EVERY, "timeout": 60, "report_dir": None}


@dataclass
class Run:
    """One rank's run of a scenario."""

    device: torch.device
    faulty: bool
    watch: Any
    """It stands for `ddpwatch.attach`, as in tests/fsdp/jobs.py."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def batch(self, step: int, stream: int | None = None) -> torch.Tensor:
        seed = 100 * step + (dist.get_rank() if stream is None else stream)
        x = torch.randn(2, 32, WIDTH, generator=torch.Generator().manual_seed(seed))
        return x.to(self.device)

    def set_rate(self, optimizer: Any, step: int) -> None:
        if self.faulty and dist.get_rank() == 1 and step >= FAULTY_STEP:
            for group in optimizer.param_groups:
                if isinstance(group["lr"], torch.Tensor):  # A graph reads this very tensor.
                    group["lr"].fill_(RATE / 2)
                else:
                    group["lr"] = RATE / 2


@dataclass(frozen=True)
class Scenario:
    """A training, and the warning codes that it gets when healthy."""

    train: Callable[[Run], None]
    codes: tuple[str, ...] = ()


def require(package: str) -> None:
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")


class Block(nn.Module):
    """Attention and an MLP."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.down(self.up(x).tanh())


class Model(nn.Module):
    """Two blocks that return their loss."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks = nn.Linear(WIDTH, WIDTH), nn.Sequential(Block(), Block())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.blocks(self.stem(x.to(self.stem.weight.dtype)))
        return (y.float() - x.cos()).square().mean()


# Layouts


def with_ddp(run: Run, mode: str | None = None) -> nn.Module:
    model: Any = Model().to(run.device)
    if mode:
        model = torch.compile(model, **{"mode": mode} if run.on_gpu else {"backend": "aot_eager"})
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def with_fsdp2(run: Run, change: Callable[[Model], object] = id, offload: bool = False) -> Model:
    change(model := Model().to("cpu" if offload else run.device))
    options: dict[str, Any] = {
        "mesh": init_device_mesh(run.device.type, (dist.get_world_size(),)),
        "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    }
    if offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=run.on_gpu)
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, **options)
    return model


def with_compiled_blocks(run: Run) -> nn.Module:
    backend = "inductor" if run.on_gpu else "aot_eager"
    return with_fsdp2(run, lambda model: [block.compile(backend=backend) for block in model.blocks])


def with_float8_gathers(run: Run) -> nn.Module:
    require("torchao")
    float8 = importlib.import_module("torchao.float8")
    native = run.on_gpu and torch.cuda.get_device_capability() >= (8, 9)
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=not native)
    return with_fsdp2(run, lambda m: float8.convert_to_float8_training(m.blocks, config=config))


def with_fsdp1(run: Run, offload: bool = False) -> nn.Module:
    if offload and not run.on_gpu:
        pytest.skip("it needs pinned memory")
    return fsdp.FullyShardedDataParallel(
        Model(),
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Block]),
        cpu_offload=fsdp.CPUOffload(offload),
        device_id=run.device,
        forward_prefetch=True,
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16),
        use_orig_params=not offload,
    )


def with_tensor_parallelism(run: Run) -> nn.Module:
    """Each rank computes the replicated attention's gradients for itself."""
    model, mesh = Model().to(run.device), init_device_mesh(run.device.type, (2,))
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


# Loops


def eager(
    run: Run,
    build: Callable[[Run], nn.Module],
    autocast: torch.dtype | None = None,
    stream: int | None = None,
    steps: int = STEPS,
    **adamw: Any,
) -> None:
    model = build(run)
    run.watch(model, optimizer := torch.optim.AdamW(model.parameters(), RATE, **adamw))
    scaler = torch.amp.GradScaler(run.device.type, 256.0, enabled=autocast is torch.float16)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        with torch.autocast(run.device.type, autocast, enabled=autocast is not None):
            loss = model(run.batch(step, stream))
        scaler.scale(loss).backward()
        run.set_rate(optimizer, step)
        scaler.step(optimizer)
        scaler.update()


def compiled_optimizer(run: Run) -> None:
    model = with_ddp(run)
    run.watch(model, optimizer := torch.optim.AdamW(model.parameters(), torch.tensor(RATE)))
    backend = "inductor" if run.on_gpu else "aot_eager"
    update = torch.compile(lambda: optimizer.step(), backend=backend)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        model(run.batch(step)).backward()
        run.set_rate(optimizer, step)
        update()


def captured(run: Run, wrap: Callable[[nn.Module], nn.Module], with_update: bool) -> None:
    """Replays both passes from a CUDA graph, and `with_update` the optimizer's step too."""
    if not run.on_gpu:
        pytest.skip("it needs a CUDA graph")
    x, graph, side = run.batch(0), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # torch requires another stream than the default one.
        model = wrap(Model().to(run.device))
        rate = torch.tensor(RATE, device=run.device) if with_update else RATE
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True, capturable=with_update)
        run.watch(model, optimizer)
        for step in range(1, EAGER_STEPS + 1):
            model(x.copy_(run.batch(step))).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.cuda.synchronize()
    # NCCL's watchdog thread makes CUDA calls, which would end a capture in the global mode.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        model(x).backward()
        if with_update:
            optimizer.step()
    for step in range(EAGER_STEPS + 1, STEPS + 1):
        x.copy_(run.batch(step))
        run.set_rate(optimizer, step)
        graph.replay()
        if not with_update:
            optimizer.step()
    torch.cuda.synchronize()


# Libraries


def samples(run: Run) -> list[torch.Tensor]:
    return [row.cpu() for step in range(2 * STEPS) for row in run.batch(step, stream=0)]


@contextlib.contextmanager
def fresh_accelerate() -> Iterator[None]:
    """accelerate keeps its set-up in the environment and in shared objects."""
    before = dict(os.environ)
    try:
        yield
    finally:
        importlib.import_module("accelerate.state").AcceleratorState._reset_state(True)
        importlib.import_module("transformers.integrations.deepspeed").unset_hf_deepspeed_config()
        os.environ.clear()
        os.environ.update(before)


def trainer(run: Run, **options: Any) -> None:
    """It saves between the check that finds the fault and the next one."""
    for package in ("transformers", "accelerate", *{"deepspeed"} & options.keys()):
        require(package)
    if "deepspeed" in options and not run.on_gpu:
        pytest.skip("accelerate uses DeepSpeed only on a GPU")
    import accelerate
    import transformers

    from ddpwatch.transformers import DDPWatchCallback

    class Rate(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            run.set_rate(given["optimizer"], state.global_step + 1)

    sizes = {"n_embd": WIDTH, "n_head": 2, "n_layer": 2, "n_positions": 32, "vocab_size": WIDTH}
    rows = [dict.fromkeys(["input_ids", "labels"], x.argmax(-1)) for x in samples(run)]
    with fresh_accelerate():
        arguments = transformers.TrainingArguments(
            f"trainer-{os.environ['MASTER_PORT']}-{'-'.join(options)}-{run.faulty}",
            bf16=run.on_gpu,
            disable_tqdm=True,
            learning_rate=RATE,
            logging_strategy="no",
            lr_scheduler_type="constant",
            max_steps=STEPS,
            per_device_train_batch_size=2,
            report_to=[],
            save_steps=12,
            use_cpu=not run.on_gpu,
            **options,
        )
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))
        callbacks = [Rate(), watcher := DDPWatchCallback(**OPTIONS)]
        built = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
        if "fsdp" in options and not run.on_gpu:  # accelerate has fallen back to DDP.
            state, built.is_fsdp_enabled = built.accelerator.state, True
            state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
            state.distributed_type = accelerate.DistributedType.FSDP
        built.train()
    run.watch.adopt(*watcher.monitors)


def lightning(run: Run) -> None:
    require("lightning")
    from lightning import LightningModule, Trainer

    from ddpwatch.lightning import DDPWatchCallback

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model()

        def training_step(self, x: torch.Tensor) -> torch.Tensor:
            run.set_rate(self.trainer.optimizers[0], self.global_step + 1)
            return self.model(x)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), RATE)

    per_host = int(os.environ["LOCAL_WORLD_SIZE"])
    Trainer(
        accelerator=run.device.type,
        barebones=True,
        callbacks=[watcher := DDPWatchCallback(**OPTIONS)],
        devices=per_host,
        max_steps=STEPS,
        num_nodes=dist.get_world_size() // per_host,
        precision="bf16-mixed",
        strategy="ddp",
    ).fit(Module(), torch.utils.data.DataLoader(samples(run), batch_size=2))
    run.watch.adopt(*watcher.monitors)


def deepspeed(run: Run, stage: int, dtype: str, offload: Iterable[str] = (), **zero: Any) -> None:
    require("deepspeed")
    dtype = dtype if run.on_gpu else "bf16"  # DeepSpeed refuses fp16 on most CPUs.
    jobs = importlib.import_module("tests.stacks.deepspeed_jobs")
    zero |= {f"offload_{what}": {"device": "cpu"} for what in offload}
    more: dict[str, Any] = {"zero_force_ds_cpu_optimizer": False, "gradient_clipping": 1.0}
    more[dtype] = {"enabled": True} | ({"initial_scale_power": 8} if dtype == "fp16" else {})
    engine = jobs.build(stage, zero=zero, **more)
    monitor = run.watch(engine, engine.optimizer)
    jobs.train(engine, lambda _, step: run.set_rate(engine.optimizer, step), range(1, STEPS + 1))
    monitor.flush()


def megatron(run: Run, **options: Any) -> None:
    require("megatron")
    require("emerging_optimizers")
    own = importlib.import_module("tests.stacks.megatron_jobs").Training(bf16=True, **options)
    run.watch(own.chunks, own.optimizer)
    own.train(lambda _, step: run.set_rate(own.optimizer, step), range(1, STEPS + 1))


def of(
    train: Callable[..., None], *given: Any, codes: tuple[str, ...] = (), **more: Any
) -> Scenario:
    return Scenario(lambda run: train(run, *given, **more), codes)


ZERO_3 = {
    "bf16": {"enabled": "auto"},
    "train_micro_batch_size_per_gpu": "auto",
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 100},
}
SCENARIOS = {
    "graphs": {
        "DDP, passes in a graph": of(captured, DistributedDataParallel, False),
        "FSDP, passes in a graph": of(captured, fsdp.fully_shard, False, codes=(GRAPH_NOTE,)),
        "DDP, whole step in a graph": of(captured, DistributedDataParallel, True),
    },
    "compiled": {
        "reduce-overhead": of(eager, functools.partial(with_ddp, mode="reduce-overhead")),
        "compiled optimizer": of(compiled_optimizer),
        "FSDP, compiled blocks": of(eager, with_compiled_blocks),
    },
    "layouts": {
        "DDP, bf16": of(eager, with_ddp, torch.bfloat16, fused=True),
        "DDP, fp16 with GradScaler": of(eager, with_ddp, torch.float16, fused=True),
        "FSDP": of(eager, with_fsdp2, fused=True),
        "FSDP, offload": of(eager, functools.partial(with_fsdp2, offload=True)),
        "FSDP1": of(eager, with_fsdp1),
        "FSDP1, offload": of(eager, functools.partial(with_fsdp1, offload=True)),
        "tensor parallelism": of(
            eager, with_tensor_parallelism, stream=0, foreach=False, codes=("low_coverage",)
        ),
        "FSDP, float8 gathers": of(eager, with_float8_gathers),
    },
    "trainers": {
        "Trainer": of(trainer),
        "Trainer, FSDP": of(trainer, fsdp=True, fsdp_config={"version": 2, "fsdp_version": 2}),
        "Lightning": of(lightning),
    },
    "deepspeed": {
        "ZeRO-0, fp16": of(deepspeed, 0, "fp16"),
        "ZeRO-1": of(deepspeed, 1, "bf16"),
        "ZeRO-2, overlap, fp16": of(deepspeed, 2, "fp16", overlap_comm=True),
        "ZeRO-2, offload": of(deepspeed, 2, "bf16", ["optimizer"]),
        "ZeRO-3, overlap": of(deepspeed, 3, "bf16", overlap_comm=True),
        "ZeRO-3, offload": of(deepspeed, 3, "bf16", ["optimizer", "param"]),
        "Trainer, ZeRO-3": of(trainer, deepspeed=ZERO_3),
    },
    "megatron": {
        "Megatron, overlapped gathers": of(megatron, overlap=True),
        "Megatron, tensor parallelism": of(megatron, tp=2, codes=("low_coverage",)),
    },
}
"""By the step of gpu_check.py that runs them."""


def judge(scenario: Scenario, faulty: bool, outcomes: list[Any], warnings: int) -> None:
    """Takes each rank's `Outcome` of tests/fsdp/jobs.py, and the number of warnings logged."""
    text, last_check = outcomes[0].text, STEPS // EVERY * EVERY
    assert not any(each.errors for each in outcomes), text
    if faulty:
        for first in (each.first for each in outcomes):
            assert first and first.cause == "hyperparameters", text
            assert first.first_bad_step == FAULTY_STEP, text
        assert text.count("DIVERGED") == 1 and "in sync again" not in text, text
        return
    assert not any(each.divergence for each in outcomes), text
    reports = outcomes[0].final_reports
    assert {code for each in reports for code in each.warning_codes} == {*scenario.codes}, text
    assert not any(each.missing_ranks or each.status == "inconclusive" for each in reports), text
    last = next((each for each in reports if each.step == last_check), None)
    assert last, f"step {last_check} was not checked. {text}"
    assert scenario.codes or (last.status == "in_sync" and last.coverage > 0.99), text
    assert warnings == len({*scenario.codes} - {GRAPH_NOTE}), text
