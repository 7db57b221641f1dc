"""The choice of kernel, and the fallback when one is wrong."""

from dataclasses import replace

import pytest
import torch

from ddpwatch import _native
from ddpwatch.core.fingerprint import Sums
from ddpwatch.fingerprints import backends, cpu, fingerprint, prepare, self_test
from ddpwatch.fingerprints.backends import Failure
from ddpwatch.fingerprints.spans import Kernel
from tests.fingerprints.samples import assert_same, by_reference, normal

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
FASTEST, NEXT, *_ = [*cpu.KERNELS, "reference"]


@pytest.fixture(autouse=True)
def nothing_chosen(monkeypatch):
    monkeypatch.setattr(backends, "_chosen", {})
    monkeypatch.delenv("DDPWATCH_KERNEL", raising=False)


def spoiled(**wrong):
    """A kernel that is right but for these fields of its records."""

    def read(spans):
        records = by_reference.kernel.read(spans)()
        sums = (Sums.unpack(records, index) for index in range(len(spans.positions)))
        changed = b"".join(each._replace(**wrong).pack() for each in sums)
        return lambda: changed

    return Kernel(FASTEST, read)


def ignoring_requests(spans):
    for at in range(3, len(spans.table), 4):
        spans.table[at] &= ~_native.CHECKSUM_REQUEST
    return by_reference.kernel.read(spans)


def crashing(spans):
    raise RuntimeError("no kernel image")


def test_chooses_the_fastest(caplog):
    assert prepare([CPU, torch.device("meta")]) == prepare([]) == FASTEST
    assert not caplog.records


@pytest.mark.parametrize("name", [*cpu.KERNELS, "staged", "reference"])
def test_the_environment_forces_a_kernel(monkeypatch, name):
    monkeypatch.setenv("DDPWATCH_KERNEL", name)
    assert prepare([CPU]) == name


def test_an_unknown_kernel_is_refused(monkeypatch):
    monkeypatch.setenv("DDPWATCH_KERNEL", "sse9")
    with pytest.raises(
        ValueError, match=r"DDPWATCH_KERNEL is 'sse9'.* portable, staged, reference"
    ):
        fingerprint([normal(3)])


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (spoiled(mixed=1), "the known answer is"),
        (spoiled(moment=1), "hash or locator is wrong"),
        (spoiled(flags=0), "hash or locator is wrong"),
        (spoiled(sketch=(1.0,) * 32), "sketch is wrong"),
        (spoiled(sketch=(torch.nan,) * 32), "sketch is wrong"),
        (Kernel(FASTEST, ignoring_requests), "checksums are wrong"),
        (Kernel(FASTEST, crashing), "no kernel image"),
    ],
)
def test_a_wrong_kernel_is_replaced_loudly_and_once(monkeypatch, caplog, kernel, cause):
    monkeypatch.setitem(cpu.KERNELS, FASTEST, kernel)
    assert prepare([CPU]) == NEXT
    assert_same(fingerprint([normal(3000)]), by_reference(normal(3000)))
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert cause in record.message and f"back to the {NEXT} kernel" in record.message
    assert {status.name: status.passed for status in self_test()}[FASTEST] is False


@pytest.mark.parametrize(
    ("device", "hip", "cause"),
    [
        (GPU, None, "built without it; reinstall with `DDPWATCH_CUDA=1 pip install"),
        (GPU, "6.4", "no kernel for AMD GPUs"),
        (torch.device("xpu", 0), None, "not an NVIDIA GPU"),
    ],
)
def test_a_device_without_a_kernel_is_staged_and_told_the_cost(
    monkeypatch, caplog, device, hip, cause
):
    monkeypatch.setattr(_native, "CUDA_BUILD", None)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert prepare([CPU, device]) == f"staged + {FASTEST}"
    (record,) = caplog.records
    assert cause in record.message and "1 s per 8 GB" in record.message
    assert "parameters_only=True" in record.message
    assert ("reinstall" in record.message) == ("reinstall" in cause)


@pytest.fixture
def gpu_failures(monkeypatch):
    """What the GPU's known-answer tests will give, in turn. It passes those after them."""
    failures, real = [], backends._known_answer_test

    def failure(kernel, device):
        return real(kernel, device) if device == CPU else (failures or [None]).pop(0)

    monkeypatch.setattr(_native, "CUDA_BUILD", "CUDA 13.0 for sm_90")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(backends, "_known_answer_test", failure)
    return failures


OUT_OF_MEMORY = Failure("out of memory", transient=True)


def test_one_error_in_the_self_test_changes_nothing(gpu_failures, caplog):
    gpu_failures.append(OUT_OF_MEMORY)
    assert prepare([GPU]) == "cuda" and not caplog.records


def test_the_kernel_comes_back_when_the_errors_end(gpu_failures, caplog):
    gpu_failures += [OUT_OF_MEMORY] * 4
    with caplog.at_level("INFO", "ddpwatch"):
        assert [prepare([GPU]) for _ in range(6)] == ["staged"] * 4 + ["cuda"] * 2
    warning, relief = caplog.messages
    assert "cannot be used on cuda:0: out of memory" in warning and "tried again" in warning
    assert "now works on cuda:0" in relief


def test_a_lasting_error_is_tested_ever_more_rarely(gpu_failures, caplog):
    gpu_failures += [OUT_OF_MEMORY] * 100
    assert {prepare([GPU]) for _ in range(1000)} == {"staged"}
    assert len(gpu_failures) == 100 - 12 and len(caplog.records) == 1


@pytest.mark.parametrize("errors", [0, 1, 2])
def test_a_kernel_that_gave_a_wrong_answer_is_never_used(gpu_failures, errors):
    gpu_failures += [*[OUT_OF_MEMORY] * errors, Failure("its sketch is wrong")]
    assert {prepare([GPU]) for _ in range(20)} == {"staged"}


def test_a_cpu_kernel_comes_back_too(monkeypatch):
    good, errors = cpu.KERNELS[FASTEST], [crashing] * 2
    flaky = Kernel(FASTEST, lambda spans: (errors or [good.read]).pop()(spans))
    monkeypatch.setitem(cpu.KERNELS, FASTEST, flaky)
    assert [prepare([CPU]), prepare([CPU])] == [NEXT, FASTEST]


def test_self_test_passes_whatever_can_run():
    statuses = self_test()
    assert [s.name for s in statuses] == [
        "cuda",
        "avx512",
        "avx2",
        "portable",
        "staged",
        "reference",
    ]
    assert all(s.passed is (True if s.usable else None) for s in statuses)
    assert {s.name for s in statuses if s.usable} >= {*cpu.KERNELS, "reference"}


def test_permuted_tensors_are_read_in_one_call_without_a_copy(monkeypatch):
    weights = [normal(8, 4, 3, 3, seed=n).to(memory_format=torch.channels_last) for n in range(9)]
    expected, calls = fingerprint([each.contiguous() for each in weights]), []
    fingerprint(weights)  # The first call tests the kernel.
    read = _native.cpu_read
    monkeypatch.setattr(_native, "cpu_read", lambda *given: calls.append(given) or read(*given))
    assert_same(fingerprint(weights), expected)
    ((_, table, *_),) = calls
    assert table[::4].tolist() == [each.data_ptr() for each in weights]


def test_a_kernel_that_misreads_permuted_tensors_gets_copies(monkeypatch, caplog):
    right = cpu.KERNELS[FASTEST].read
    wrong = Kernel(FASTEST, lambda spans: right(replace(spans, strides=[])), takes_strides=True)
    monkeypatch.setitem(cpu.KERNELS, FASTEST, wrong)
    view = normal(40, 50).t()
    assert_same(fingerprint([view, view]), by_reference(view, view))
    assert caplog.text.count("cannot read non-contiguous tensors") == 1
