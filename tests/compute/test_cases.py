"""The test computation and the slice of the update, in this process."""

import contextlib
import copy
import sys
import weakref
from argparse import Namespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ddpwatch.compute import likeness, updates
from ddpwatch.compute.cases import Cases
from ddpwatch.compute.repeats import Repeats, Run, isolated
from ddpwatch.core.computations import NO_RESULT, Computation, Mismatch

CPU = torch.device("cpu")
GPT_2 = [(50257, 768), *[(768,), (2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12]
DEVICES = [
    CPU,
    pytest.param(
        torch.device("cuda", 0),
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
    ),
]


def outcome_of(cases, seed=0, dropped=()):
    repeats = Repeats(dropped)
    with isolated():
        cases.run([seed], repeats)
        repeats.flush()
    assert not repeats.errors
    return repeats.outcome(len(described(cases).cases))


def described(cases):
    return cases.describe(likeness.flags(cases.device))


def small(device=CPU):
    return Cases(device, [(96, 80)], {torch.bfloat16, torch.float16})


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_a_seed_gives_the_same_results_in_any_surroundings_and_leaves_no_trace(device):
    random = torch.cuda if device.type == "cuda" else torch
    before, first = random.get_rng_state(), outcome_of(small(device))
    assert (first.checked, first.mismatches) == (9, ())
    assert torch.equal(before, random.get_rng_state())
    for context in (torch.autocast(device.type), torch.device("meta"), torch.inference_mode()):
        with context:
            assert outcome_of(small(device)) == first
    torch.set_default_dtype(torch.float64)
    try:
        assert outcome_of(small(device)) == first
    finally:
        torch.set_default_dtype(torch.float32)
    other = outcome_of(small(device), seed=1).hashes
    assert all(other[at : at + 2] != first.hashes[at : at + 2] for at in range(0, 18, 2))


def test_a_dropped_operator_is_not_run():
    outcome = outcome_of(small(), dropped=["layer_norm in float32"])
    assert outcome.checked == 8 and outcome.hashes[14:16] == NO_RESULT


def test_the_stages_of_a_pipeline_are_alike_and_other_models_are_not():
    stages = [GPT_2[:31], GPT_2[31:], [(8, 8)], [(), (0, 5)]]
    first, second, *others = (described(Cases(CPU, each, ())) for each in stages)
    assert first.likeness == second.likeness != others[0].likeness == others[1].likeness
    assert {case.shape for case in first.cases[:6]} == {(32, 512, 1024), (32, 512, 768)}


@contextlib.contextmanager
def set_to(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: set_to(torch.set_num_threads, 1 + (n := torch.get_num_threads()), n),
        lambda: set_to(torch.set_float32_matmul_precision, "medium", "highest"),
        lambda: set_to(torch.set_flush_denormal, True, False),
        lambda: set_to(torch.use_deterministic_algorithms, True, False),
        lambda: mock.patch.dict("os.environ", MKL_CBWR="AVX2"),
    ],
    ids=["threads", "precision", "denormals", "deterministic", "variable"],
)
def test_a_setting_that_can_change_bits_makes_a_rank_unlike(setting):
    usual = described(small()).likeness
    with setting(), mock.patch.object(likeness, "model", likeness.model.__wrapped__):
        assert described(small()).likeness != usual


@pytest.mark.parametrize(
    ("variable", "alike"),
    [("MKL_NUM_THREADS", True), ("CUBLAS_LOGDEST_DBG", True), ("CUBLAS_WORKSPACE_CONFIG", False)],
)
def test_a_gpu_is_like_another_whatever_its_host_and_its_uuid(variable, alike):
    def model(**gpu):
        gpu = {"name": "H100", "major": 9, "minor": 0, "multi_processor_count": 132} | gpu
        with mock.patch.object(torch.cuda, "get_device_properties", lambda _: Namespace(**gpu)):
            return likeness.model.__wrapped__(torch.device("cuda", 0))

    usual = model(uuid="a")
    assert model(multi_processor_count=114) != usual and "CPU capability" not in usual
    with mock.patch.dict("os.environ", {variable: "7"}):
        assert (model(uuid="b") == usual) == alike


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.peak, self.operators, self._sizes = 0, set(), {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.operators.add(operator.name())
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            self._sizes[StorageWeakRef(storage)] = storage.nbytes()
        self._sizes = {ref: size for ref, size in self._sizes.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


@pytest.mark.parametrize(
    "weights", [GPT_2, [(14336, 4096), (4096, 14336)], [(64, 3, 7, 7)], [(100_000, 16)], []]
)
def test_a_gpus_cases_fill_a_large_grid_within_their_memory(weights):
    """The meta device checks the calls that a GPU would get. gpu_check.py measures a real one."""
    generator = mock.patch.object(torch, "Generator", return_value=torch.Generator())
    with generator, mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)):
        cases = Cases(torch.device("meta"), weights, ())
    with PeakMemory() as memory, mock.patch("ddpwatch.compute.repeats.start_checksums", len):
        cases.run([0, 1], repeats := Repeats())
    assert not repeats.errors and 16 << 20 < memory.peak <= 27 << 20
    assert not memory.operators & {"aten::_local_scalar_dense", "aten::nonzero"}
    products = cases._cases[:6]
    assert len({case.name for case in products}) == 6
    assert all(-(-c.shape[0] // 128) * -(-c.shape[2] // 128) > 132 for c in products)
    with mock.patch.object(torch.cuda.tunable, "is_enabled", return_value=True), memory:
        memory.operators.clear()
        cases.run([0], Repeats())
    assert "aten::sqrt" in memory.operators and not memory.operators & {"aten::mm", "aten::addmm"}


def run_twice(*results):
    repeats, left = Repeats(), list(results)
    case = Computation("mm", "float32", (1,))
    repeats.run_twice(Run(case, "cpu", 0), lambda: lambda: left.pop(0)())
    repeats.flush()
    return repeats, repeats.outcome(1), Mismatch(case, "cpu")


@pytest.mark.parametrize("size", [8, 1 << 20])
def test_bits_are_compared_and_no_result_is_kept(size):
    nan, alive = lambda: torch.full((size,), torch.nan), weakref.WeakSet()
    assert run_twice(nan, nan)[1].mismatches == ()

    def zeros(last):
        alive.add(result := torch.zeros(size))
        result[-1] = last
        return result

    _kept, outcome, mismatch = run_twice(lambda: zeros(0.0), lambda: zeros(-0.0))
    assert outcome == (1, NO_RESULT, (mismatch,)) and not alive


@pytest.mark.parametrize(("error", "counted"), [(torch.OutOfMemoryError, 0), (RuntimeError, 1)])
def test_a_lack_of_memory_only_skips_a_case(error, counted):
    repeats, outcome, _ = run_twice(lambda: torch.ones(2), mock.Mock(side_effect=error))
    assert (outcome, len(repeats.errors)) == ((0, NO_RESULT, ()), counted)


def stepped(make, device=CPU, model=None):
    model = (model or nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 2))).to(device)
    optimizer = make(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return model, optimizer


def slices_of(optimizer):
    repeats = Repeats()
    with isolated():
        updates.repeat_slices([optimizer], range(4), repeats)
        repeats.flush()
    assert not repeats.errors
    return repeats.outcome(0)


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize(
    ("kind", "options", "implementation"),
    [
        ("AdamW", {"foreach": False}, "_single_tensor_adam"),
        ("AdamW", {"foreach": True, "amsgrad": True}, "_multi_tensor_adam"),
        ("Adam", {"fused": True, "maximize": True, "weight_decay": 0.1}, "_fused_adam"),
        ("Adam", {"foreach": False, "lr": torch.tensor(0.1)}, "_single_tensor_adam"),
    ],
)
def test_a_slice_is_updated_by_the_same_implementation_on_copies(
    device, kind, options, implementation
):
    model, optimizer = stepped(lambda p: getattr(torch.optim, kind)(p, **options), device)
    state = lambda: [model.state_dict(), optimizer.state_dict(), model[0].weight.grad]  # noqa: E731
    before = copy.deepcopy(state())
    module = vars(sys.modules["torch.optim.adam"])
    with mock.patch.dict(module, {implementation: mock.Mock(wraps=module[implementation])}):
        assert slices_of(optimizer) == (4, b"", ())
        assert module[implementation].call_count == 8
    for now, then in zip(tree_leaves(state()), tree_leaves(before), strict=True):
        assert torch.equal(now, then) if torch.is_tensor(now) else now == then


def test_the_slice_stands_down_where_it_cannot_be_cut():
    assert not slices_of(stepped(torch.optim.RMSprop)[1]).checked
    assert not slices_of(torch.optim.Adam(nn.Linear(2, 2).parameters())).checked
    permuted = nn.Conv2d(4, 4, 3, bias=False).to(memory_format=torch.channels_last)
    for model in (permuted, nn.Linear(2, 2, dtype=torch.complex64)):
        assert not slices_of(stepped(torch.optim.Adam, model=model)[1]).checked
    model, optimizer = stepped(torch.optim.Adam)
    for parameter in model.parameters():  # As when FSDP has freed them.
        parameter.untyped_storage().resize_(0)
    assert not slices_of(optimizer).checked
