"""What real models and optimizers hold: torchao's wrappers, paged state, unreadable tensors."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpwatch
from ddpwatch.compat.subclasses import inner_tensors
from tests.jobs.parts import require_fully_shard, square
from tests.ranks import run_ranks
from tests.training import DDP, adam, flip, network, sgd, train, wrapped
from tests.wrappers import Sealed, Wrapper


def _linear(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 256))


def _torchao(kind, seed=0):
    from torchao import float8, quantization

    model = _linear(seed)
    if kind == "float8 training":
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        return float8.convert_to_float8_training(model, config=config)
    if kind == "nf4":
        packed = quantization.to_nf4(model[0].weight.detach().bfloat16())
        model[0].weight = nn.Parameter(packed, requires_grad=False)
    else:
        configs = {"int8": quantization.Int8WeightOnlyConfig}
        quantization.quantize_(model, configs.get(kind, quantization.Float8WeightOnlyConfig)())
    return model


def _damage(tensor, index):
    tensor.data.as_strided([tensor.numel()], [1]).view(torch.uint8)[index * tensor.itemsize] ^= 4


def _each_inner_tensor_damaged(rank):
    outcomes = {}
    for kind in ("int8", "float8", "nf4", "float8 training"):
        model = _torchao(kind)
        monitor = ddpwatch.attach(model, replicas={"*": [0, 1]})
        inner = inner_tensors(model[0].weight)
        healthy = monitor.assert_synced()
        assert healthy.compared_bytes == sum(t.nbytes for t in (*inner.values(), model[0].bias))
        assert not healthy.uncompared and not healthy.warnings
        for name, tensor in inner.items():
            if rank == 1:
                _damage(tensor, 3 * 64 + 5 if tensor.numel() == 64 * 256 else 0)
            with pytest.raises(ddpwatch.DivergenceError) as caught:
                monitor.assert_synced()
            (finding,) = caught.value.report.findings
            outcomes[kind, name] = finding.name, finding.index, finding.drift is not None
            assert monitor.resync().status == "in_sync"
        monitor.detach()
    return outcomes


def test_torchao_weights_are_compared_and_repaired():
    outcomes = run_ranks(_each_inner_tensor_damaged, 2)[0].value
    assert outcomes.pop(("float8 training", "_tensor")) == ("0.weight", (3, 5), True)
    for kind in ("int8", "float8"):
        assert outcomes.pop((kind, "qdata")) == ("0.weight", (3, 5), False)
    assert {("int8", "scale"), ("float8", "scale"), ("nf4", "quantized_data")} <= outcomes.keys()
    assert set(outcomes.values()) == {("0.weight", None, False)}


def _float8_under_hsdp(rank):
    from torch.distributed.fsdp import fully_shard
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    model = fully_shard(_torchao("float8 training"), mesh=square())
    monitor = ddpwatch.attach(model)
    statuses = [monitor.check().status]
    precompute_float8_dynamic_scale_for_fsdp(model)
    inner = inner_tensors(model[0].weight)
    statuses.append(monitor.check().status)
    if rank == 2:
        flip(inner["_tensor"], (3, 5))
    return list(inner), statuses, monitor.check().findings


def test_a_wrapper_inside_a_dtensor():
    require_fully_shard()
    names, statuses, (finding,) = run_ranks(_float8_under_hsdp, 4)[0].value
    assert names == ["_tensor", "_precomputed_scale"] and statuses == ["in_sync"] * 2
    assert (finding.name, finding.index, finding.cohorts) == ("0.weight", (3, 5), ((0,), (2,)))


def _with_8_bit_state(rank):
    from torchao.optim import AdamW8bit

    torch.compiler.set_stance("force_eager")
    model = DDP(_linear())
    optimizer = AdamW8bit(model.parameters())
    monitor = ddpwatch.attach(model, optimizer, every=1)

    def step():
        optimizer.zero_grad()
        model(torch.randn(4, 64) + rank).square().mean().backward()
        optimizer.step()
        monitor.flush()
        return monitor.reports[-1]

    assert step().status == step().status == "in_sync"
    if rank == 1:
        optimizer.state[model.module[0].weight]["exp_avg"].scale.mul_(2)
    broken = step()
    monitor.resync()
    return broken.cause, step().status


def test_torchao_optimizer_state_is_compared_and_repaired():
    assert run_ranks(_with_8_bit_state, 2)[0].value == ("optimizer_state", "in_sync")


def _verified(rank, folder):
    statuses = {}
    for kind in ("int8", "float8 training"):
        model = _torchao(kind)
        torch.save(model.state_dict(), path := folder / "model.pt")
        for source in (path, copy.deepcopy(model.state_dict())):
            same, other = (ddpwatch.verify(m, source) for m in (model, _torchao(kind, seed=1)))
            assert same.status == "in_sync" and not same.warnings and not same.uncompared
            assert any(finding.name.startswith("0.weight") for finding in other.findings)
        statuses[kind] = ddpwatch.verify(model, _linear().state_dict()).status
    return statuses


def test_verify_reads_torchao_weights(tmp_path):
    (rank,) = run_ranks(_verified, 1, tmp_path, store=None)
    assert rank.value == {"int8": "inconclusive", "float8 training": "in_sync"}


def _scale_differs(rank):
    model = network()
    codes = torch.full([64, 64], 100, dtype=torch.int8)
    packed = Wrapper(codes.shape, codes=codes, scale=torch.tensor(1e-3 * (1 + rank)))
    model.packed = nn.Parameter(packed, requires_grad=False)
    monitor = ddpwatch.attach(model, every=1, tolerance=0.1)
    monitor.step()
    monitor.flush()
    return monitor.reports[-1]


def test_a_tolerance_does_not_hide_a_scale_that_is_small_beside_its_codes():
    report = run_ranks(_scale_differs, 2)[0].value
    assert report.status == "diverged" and report.findings[0].name == "packed"
    assert (report.step, report.findings[0].drift, report.trend) == (1, None, None)


def _unreadable(rank, ignore):
    model = network()
    for name in ("a", "b"):
        setattr(model, name, nn.Parameter(Sealed((4,)), requires_grad=False))
    model.register_buffer("cache", torch.empty(3, device="meta"))
    monitor = ddpwatch.attach(model, optimizer := sgd(model[0]), every=1, ignore=ignore)
    train(model, optimizer, 3, stream=0)
    return monitor.assert_synced().warnings


def test_an_unreadable_parameter_is_one_warning():
    rank = run_ranks(_unreadable, 2, ())[0]
    (warning,) = rank.value
    assert warning.startswith("cannot read a, b: the subclass Sealed") and "ignore=" in warning
    assert rank.said[1:] == [f"ddpwatch: {warning}"]
    assert run_ranks(_unreadable, 2, ("a", "b"))[0].value == ()


def _paged(rank):
    """bitsandbytes marks a plain tensor over managed memory in this way."""
    model, optimizer = wrapped(adam)
    monitor = ddpwatch.attach(model, optimizer, every=1)
    train(model, optimizer, 1)
    state = optimizer.state[model.module[0].weight]
    tensors = [torch.full([50], float(dist.get_rank())) for _ in range(3)]
    state.update(paged=tensors[0], nested={"paged": tensors[1]}, ordinary=tensors[2])
    tensors[0].is_paged = tensors[1].is_paged = True
    return [finding.name for finding in monitor.check().findings]


def test_paged_optimizer_state_is_not_read():
    assert run_ranks(_paged, 2)[0].value == ["0.weight.ordinary"]
