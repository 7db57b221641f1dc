"""Manifests and checkpoints of the real DeepSpeed and megatron-core."""

import contextlib
import io
import os
import shutil

import pytest
import torch
import torch.distributed as dist

import ddpwatch
from ddpwatch.cli import main

ON_DEEPSPEED, ON_MEGATRON = {}, {}


def command(*arguments):
    with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(errors):
        return main(list(arguments)), errors.getvalue()


def by_deepspeeds_own_account(engine):
    """Whole tensors, as its API for debugging gathers them."""
    from deepspeed import utils, zero

    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._relink_hp_params_optimizer_state()  # Its step links only the first group.
    with zero.GatheredParameters(list(engine.parameters())):
        found = {name: tensor.clone() for name, tensor in engine.module.state_dict().items()}
    for name, p in engine.module.named_parameters():
        for slot in ("exp_avg", "exp_avg_sq") if p.requires_grad else ():
            found[f"optimizer.state.{name}.{slot}"] = utils.safe_get_full_optimizer_state(p, slot)
        if p.requires_grad and p.dtype != torch.float32:
            found[f"optimizer.state.{name}.master"] = utils.safe_get_full_fp32_param(p)
    return ddpwatch.manifest(found)


def converted_by_deepspeed(folder, made):
    """Whether `zero_to_fp32` gives the manifest's master weights."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    converted = ddpwatch.manifest(get_fp32_state_dict_from_zero_checkpoint(folder))
    masters = {name: made.get(f"optimizer.state.{name}.master") for name in converted}
    return [master == converted[name] for name, master in masters.items() if master]


def with_zero(name, stage, dtype, **options):
    def build():
        from tests.stacks import deepspeed_jobs

        model = deepspeed_jobs.Net()
        model.frozen = torch.nn.Parameter(torch.rand(5), requires_grad=False)
        model.register_buffer("scale", torch.rand(3))
        return deepspeed_jobs.build(stage, dtype, model=model, **options)

    def run(rank, watch):
        from tests.stacks.deepspeed_jobs import train

        engine, found = build(), {}
        monitor = watch(engine, engine.optimizer)
        for step in (1, 2):
            train(engine, steps=[step])
            with monitor.checkpoint(f"{name}/global_step{step}"):
                engine.save_checkpoint(name)
        dist.barrier()
        found["last good"] = str(ddpwatch.last_good_checkpoint(name))
        made = ddpwatch.manifest(engine, engine.optimizer)
        if name == "round-robin":  # Then its API for debugging reads the wrong elements.
            found["same"] = converted_by_deepspeed(name, made) == [True] * 7
        elif stage:
            own = ddpwatch.manifest(engine, engine.optimizer, ignore=["*.step"])
            found["same"] = own == by_deepspeeds_own_account(engine)
        found["lr"] = made.hyperparameters("mlp.0.weight")["lr"]
        found["bare"] = ddpwatch.manifest(engine.module) == ddpwatch.manifest(engine)
        optimizer = engine.optimizer if stage else None
        found["file"] = ddpwatch.verify(engine, name, optimizer=optimizer, strict=True)
        found["older"] = ddpwatch.verify(engine, f"{name}/global_step1")
        found["diff"] = [command("diff", name, f"{name}/global_step{n}")[0] for n in (1, 2)]
        engine = build()
        engine.load_checkpoint(name)
        found["resumed"] = ddpwatch.verify(engine, made, optimizer=engine.optimizer)
        engine = build()
        engine.load_checkpoint(name, load_optimizer_states=False)
        found["weights only"] = ddpwatch.verify(engine, made, optimizer=engine.optimizer)
        return found

    ON_DEEPSPEED[name] = run


for stage in range(4):
    for dtype in ("fp32", "bf16"):
        with_zero(f"{stage}-{dtype}", stage, dtype)
with_zero("0-flat", 0, "bf16", fused=True)
with_zero("1-fp32-gradients", 1, "bf16", data_types={"grad_accum_dtype": "fp32"})
with_zero("round-robin", 2, "bf16", zero={"round_robin_gradients": True})
with_zero("with-alignment", 2, "bf16", zero={"parameter_alignment": True})
with_zero("sub-groups", 3, "bf16", zero={"sub_group_size": 2000})


def placeholders(rank, watch):
    from tests.stacks import deepspeed_jobs

    files = [f"3-fp32/global_step{n}/zero_pp_rank_0_mp_rank_00_model_states.pt" for n in (1, 2)]
    engine = deepspeed_jobs.build(3)
    torch.save(engine.module.state_dict(), own := f"placeholders-{rank}.pt")
    found = [command("diff", *files), command("diff", own, own), command("manifest", own)]
    folder = shutil.copytree("3-fp32/global_step2", f"partial-{rank}")
    for n in (1, 0):
        os.remove(f"{folder}/zero_pp_rank_{n}_mp_rank_00_optim_states.pt")
        found.append(command("diff", folder, folder))
    return found


def experts(rank, watch):
    from tests.stacks import deepspeed_jobs

    engine = deepspeed_jobs.build(1, "bf16", model=deepspeed_jobs.Net(experts=2))
    monitor = watch(engine, engine.optimizer)
    deepspeed_jobs.train(engine, steps=[1])
    with monitor.checkpoint("experts"):
        engine.save_checkpoint("experts")
    dist.barrier()
    assert ddpwatch.last_good_checkpoint("experts")
    made = ddpwatch.manifest(engine, engine.optimizer)
    return list(made), ddpwatch.verify(engine, "experts", strict=True)


def pipeline(rank, watch):
    from deepspeed.pipe import LayerSpec, PipelineModule

    from tests.stacks import deepspeed_jobs

    layers = [LayerSpec(torch.nn.Linear, 8, 8) for _ in range(4)]
    engine = deepspeed_jobs.build(model=PipelineModule(layers, 2, partition_method="uniform"))
    engine.save_checkpoint("pipeline")
    dist.barrier()
    return list(ddpwatch.manifest(engine)), ddpwatch.verify(engine, "pipeline", strict=True)


def swapped_out(rank, watch):
    """DeepSpeed's NVMe needs a compiled extension, so this only plants what it leaves in memory."""
    from tests.stacks import deepspeed_jobs

    engine = deepspeed_jobs.build(3)
    deepspeed_jobs.train(engine, steps=[1])
    made = ddpwatch.manifest(engine, engine.optimizer)
    for flat, state in engine.optimizer.optimizer.state.items():
        for tensor in (flat, state["exp_avg"], state["exp_avg_sq"]):
            tensor.data = torch.empty(0)
    with pytest.raises(ValueError, match="swapped it to NVMe"):
        ddpwatch.manifest(engine, engine.optimizer)
    engine.save_checkpoint("swapped")
    dist.barrier()
    with pytest.raises(ddpwatch.CheckpointError, match="swaps to NVMe"):
        ddpwatch.verify(engine, "swapped")
    return ddpwatch.verify(engine, made, optimizer=engine.optimizer), ddpwatch.verify(engine, made)


ON_DEEPSPEED |= {job.__name__: job for job in (placeholders, swapped_out, experts, pipeline)}


def by_megatrons_own_account(training):
    """Each piece where the sharded state dict, from which it saves checkpoints, puts it."""
    from megatron.core.dist_checkpointing import mapping

    for chunk in training.chunks:
        state = chunk.sharded_state_dict(metadata={"dp_cp_group": chunk.dp_cp_group})
        mapping.apply_factories(state)
        for held in state.values():
            for piece in held if isinstance(held, list) else [held]:
                if isinstance(piece, mapping.ShardedTensor):
                    name, n = (
                        piece.key.replace("s.experts", "s.local_experts"),
                        piece.prepend_axis_num,
                    )
                    stems = [stem for stem in ("layers.", "local_experts.") if stem in name]
                    # Leading axes number the layers, where those are alike, and the experts.
                    for stem, number in zip(
                        stems[::-1], piece.global_offset[:n][::-1], strict=False
                    ):
                        name = name.replace(stem, f"{stem}{number}.")
                    # It saves the norms under the names that Transformer Engine gives them.
                    name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
                    name = name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
                    offset, shape = piece.global_offset[n:], piece.global_shape[n:]
                    yield name, ddpwatch.LocalShard(piece.data, offset, shape)


def with_megatron(name, **options):
    def run(rank, watch):
        from tests.stacks import megatron_jobs, megatron_on_cpu

        with megatron_on_cpu.patched():
            training = megatron_jobs.Training(**options)
            monitor = watch(training.chunks, training.optimizer)
            training.train(steps=[1, 2])
            os.makedirs(name, exist_ok=True)
            with monitor.checkpoint(name):
                torch.save([chunk.state_dict() for chunk in training.chunks], f"{name}/{rank}.pt")
            dist.barrier()
            made = ddpwatch.manifest(training.chunks, training.optimizer)
            expected = ddpwatch.manifest(by_megatrons_own_account(training))
            own = {
                k: v.clone() for k, v in training.chunks[0].state_dict().items() if v is not None
            }
            masters = {n: f for n, f in made.items() if n.endswith(".master")}
            return {
                "weights": sorted(n for n in made if not n.startswith("optimizer.")),
                "expected": sorted(expected),
                "same": [each for each in expected.values() if each not in made.values()],
                "state": {
                    name.rpartition(".")[2] for name in made if name.startswith("optimizer.")
                },
                "masters": max(
                    (f.distance(made[n[16:-7]]) / (f.norm() or 1) for n, f in masters.items()),
                    default=0,
                ),
                "verified": ddpwatch.verify(training.chunks, made, optimizer=training.optimizer),
                "resumed": monitor.verify_resume(name),
                "last good": ddpwatch.last_good_checkpoint(name),
                "own file": ddpwatch.verify(training.chunks[0], own),
            }

    ON_MEGATRON[name] = run


with_megatron("tensor", tp=2, gated_linear_unit=True)
with_megatron("master weights", tp=2, bf16=True)
with_megatron("distributed", tp=2, bf16=True, overlap=True, gated_linear_unit=True)
with_megatron("pipeline", pp=2, bf16=True, zero=True)
with_megatron("interleaved", pp=2, chunks=2)
with_megatron("experts", ep=2, bf16=True, zero=True)
