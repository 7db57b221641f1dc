"""The CUDA kernel's own source and its launch, run on the CPU; and all kernels under sanitizers."""

import random
import shutil
import struct

import pytest
import torch

from ddpwatch.core.boxes import Box
from ddpwatch.core.fingerprint import RECORD_BYTES
from ddpwatch.core.step_history import NON_FINITE
from ddpwatch.fingerprints import Pending, reference
from ddpwatch.fingerprints.spans import FORMAT_OF_DTYPE, Spans
from tests.fingerprints import cuts, driver
from tests.fingerprints.samples import (
    SUITES,
    Backend,
    assert_same,
    by_reference,
    normal,
    strided_views,
)

LARGEST_CHUNK = 512 << 10


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    # Unoptimised, because that compiles ten times faster and no access is optimised away.
    flags = ["-O0", "-DEMULATE_CUDA", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    return driver.build(tmp_path_factory.mktemp("sanitized"), "c++", flags)


def assert_agrees(tensors, *command):
    assert_same(Backend(driver.as_kernel(*command))(*tensors), by_reference(*tensors))


@pytest.mark.parametrize("suite", SUITES)
@pytest.mark.parametrize("kernel", ["cuda", *driver.KERNELS])
def test_agrees_with_the_reference(sanitized, kernel, suite):
    assert_agrees(suite(), sanitized, kernel)


@pytest.mark.parametrize("kernel", ["cuda", *driver.KERNELS])
def test_checksums_agree_with_the_reference(sanitized, kernel):
    data = normal(70_000, dtype=torch.int8)
    tensors = [data[start : start + n] for start in (0, 1, 2, 4) for n in (9, 4096, 20_011)]
    tensors += [normal(300_001), torch.full([5000], -0.0), torch.eye(70)[69:], torch.eye(1, 5000)]
    tensors += [*strided_views()[::5], torch.full([70, 70], -0.0).t(), torch.eye(70)[:, 69]]
    found = Backend(driver.as_kernel(sanitized, kernel)).checksums(tensors)
    assert found == by_reference.checksums(tensors)


@pytest.mark.parametrize("kernel", ["cuda", *driver.KERNELS])
def test_pieces_add_up_to_the_whole(sanitized, kernel, monkeypatch):
    cuts.using(driver.as_kernel(sanitized, kernel), monkeypatch)
    rng = random.Random(0)
    tensors = [cuts.random_tensor(rng) for _ in range(8)]
    for tensor in [*tensors, normal(300 * 131).view(300, 131), normal(60_003).view(3, -1)]:
        cuts.assert_adds_up(tensor, cuts.random_cut(rng, Box.all_of(tensor.shape)), rng)


@pytest.mark.parametrize("kernel", ["cuda", "portable"])
def test_addresses_that_are_not_multiples_of_the_element_size(sanitized, kernel):
    memory = bytearray(normal(3000).view(torch.uint8).tolist())
    dtypes = (torch.float32, torch.bfloat16, torch.int64)
    tensors = [
        torch.frombuffer(memory, dtype=d, count=9000 // d.itemsize, offset=3) for d in dtypes
    ]
    assert_agrees(tensors, sanitized, kernel)


@pytest.mark.parametrize("multiprocessors", ["1", "132"])
def test_chunks_of_several_sizes(sanitized, multiprocessors):
    tensors = [normal(300_001), normal(3), normal(500_003, dtype=torch.bfloat16)]
    tensors[0][123_456] = torch.inf
    assert_agrees(tensors, sanitized, "cuda", multiprocessors)


def test_the_sampling_kernel_gives_the_tokens_of_the_cpu(sanitized):
    spans, dtypes = Spans(torch.device("cpu")), (torch.float32, torch.bfloat16, torch.int8)
    for size in (2, 4, 9, 64, 65, 66, 129, 257, 513, 1025, 2049, 2050, 9001, 70_000, 70_003):
        for dtype in (*dtypes, torch.float16):  # More tensors than one launch takes.
            tensor = normal(size, dtype=dtype)[1:]
            tensor[-1] = torch.inf if dtype is torch.float16 else 1
            spans.add(0, tensor, 0, FORMAT_OF_DTYPE[dtype])
    records = driver.as_kernel(sanitized, "samples").read(spans)()
    tokens = [struct.unpack_from("<2Q", records, at) for at in range(0, len(records), RECORD_BYTES)]
    assert all(on_cpu == on_gpu for on_cpu, on_gpu in tokens)
    assert len(set(tokens)) > 55 and sum(bool(each & NON_FINITE) for each, _ in tokens) == 15


def test_a_launch_with_nothing_to_read(sanitized):
    assert_agrees([torch.empty(0), torch.empty(0, 3)], sanitized, "cuda")


def test_cpu_threads_share_large_and_small_spans(sanitized):
    assert_agrees(
        [normal(9), normal(1_200_001), *normal(400_000).split(9001)], sanitized, "portable"
    )
    permuted = [normal(1100, 1001).t(), normal(3, 400_003).t(), normal(400_003, 3).t()]
    assert_agrees(permuted, sanitized, "portable")


def test_the_last_blocks_of_a_span_over_4_gib(sanitized):
    zeros, tail = 5 << 30, normal(LARGEST_CHUNK // 4 + 1001)

    def read(kernel, offset):
        spans = Spans(tail.device)
        spans.add(0, tail, offset, FORMAT_OF_DTYPE[tail.dtype])
        return Pending(1, [([0], kernel.read(spans))], {}).result()

    last_two_blocks = driver.as_kernel(sanitized, "cuda", "132", "2", leading_zeros=zeros)
    assert_same(read(last_two_blocks, 0), read(reference.KERNEL, zeros))


@pytest.mark.extended
def test_no_data_races(tmp_path):
    program = driver.build(tmp_path, "c++", ["-O1", "-DEMULATE_CUDA", "-fsanitize=thread"])
    tensors = [normal(9), normal(20_001, dtype=torch.bfloat16), normal(5000, dtype=torch.int64)]
    # ThreadSanitizer's fixed memory map does not survive wide address randomisation.
    assert_agrees(tensors, "setarch", "-R", program, "cuda")
    assert_agrees([*tensors, normal(2_000_001)], "setarch", "-R", program, "portable")


@pytest.mark.extended
def test_the_portable_kernel_on_arm(tmp_path):
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    flags = ["-O3", "-static", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
    program = driver.build(tmp_path, compiler, flags, machine="aarch64")
    assert_agrees([tensor for suite in SUITES for tensor in suite()], emulator, program, "portable")


@pytest.mark.extended
def test_the_cpu_kernels_built_by_clang(tmp_path):
    if not shutil.which("clang++"):
        pytest.skip("needs clang")
    program = driver.build(tmp_path, "clang++", ["-O3", "-Wall", "-Wextra", "-Wshadow", "-Werror"])
    for kernel in driver.KERNELS:
        assert_agrees([tensor for suite in SUITES for tensor in suite()], program, kernel)
