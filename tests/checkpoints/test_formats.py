"""Every format gives back exactly the tensors that were saved."""

import shutil
import zipfile

import pytest
import torch
from torch import nn

from ddpwatch.checkpoints import CheckpointError, open_checkpoint
from tests.checkpoints import samples
from tests.checkpoints.samples import WRITERS, assert_holds, network, weights

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "float8_e4m3fn",
    "float8_e5m2",
]
TORCH_WRITERS = (samples.save_zip, samples.save_legacy)
pytestmark = pytest.mark.usefixtures("tiny_blocks")


@pytest.mark.parametrize("write", WRITERS)
def test_every_dtype_and_odd_shape_survives(write, tmp_path):
    state = {name: (torch.rand(3, 5) * 9).to(getattr(torch, name)) for name in DTYPES}
    state |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 4), "näme/ü": torch.ones(1)}
    assert_holds(write(state, tmp_path / "saved"), state)


@pytest.mark.parametrize("write", TORCH_WRITERS)
def test_views_of_a_storage_are_read_in_logical_order(write, tmp_path):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    state = {
        "transposed": base.transpose(0, 3),
        "sliced": base[1, :, 1:3, ::2],
        "one": base[1, 1, 1:2, 3],
        "expanded": base[0, 0, 0].expand(4, 5),
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "conjugate": torch.randn(9, dtype=torch.complex128).conj(),
        "negated": torch.randn(9, dtype=torch.complex128).conj().imag,
        "parameter": nn.Parameter(torch.randn(3)),
    }
    assert_holds(write(state, tmp_path / "saved"), state)
    assert_holds(state, state)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_any_cuda_device_and_pickle_protocol(protocol, legacy, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    path = tmp_path / "saved"
    torch.save(weights(), path, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    assert b"cuda:7" in path.read_bytes()
    assert_holds(path, weights())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("write", [*TORCH_WRITERS, samples.save_distributed])
def test_tensors_that_were_on_a_real_gpu(write, tmp_path):
    state = network().to(f"cuda:{torch.cuda.device_count() - 1}").state_dict()
    assert_holds(write(state, tmp_path / "saved"), weights())
    assert_holds(state, weights())


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = network()
        self.head = nn.Linear(3, 3, bias=False)
        self.again = self.head
        self.register_buffer("cache", torch.ones(2), persistent=False)
        self.table = torch.ones(4)


@pytest.mark.parametrize("write", TORCH_WRITERS)
def test_a_pickled_module_reads_as_its_state_dict(write, tmp_path):
    model = Holder()
    assert_holds(write(model, tmp_path / "alone"), model.state_dict())
    assert_holds(write({"model": model, "epoch": 3}, tmp_path / "nested"), model.state_dict())
    assert_holds({"model": model}, model.state_dict())
    assert [group.key for group in open_checkpoint(tmp_path / "alone").selection.beside] == [
        "cache",
        "table",
    ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch cannot write them")
def test_torchscript_archives_plain_and_frozen(tmp_path, diff):
    for seed in (0, 1):
        scripted = torch.jit.trace(network(seed).eval(), torch.ones(2, 6))
        scripted.save(f"script_{seed}.pt")
        torch.jit.freeze(scripted).save(f"frozen_{seed}.pt")
    assert_holds(tmp_path / "script_1.pt", weights(1))
    assert diff("frozen_0.pt", "frozen_0.pt").code == 0
    assert diff("frozen_0.pt", "frozen_1.pt").code == 1


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Keeps its values in attributes, as quantisation libraries do."""

    def __new__(cls, levels):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, levels.shape)
        wrapper.levels = levels
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def test_tensor_subclasses_and_attributes(tmp_path):
    values = torch.randn(4)
    noted = nn.Parameter(values.clone())
    noted.no_decay = True
    state = {"tagged": values.as_subclass(Tagged), "noted": noted, "wrapped": Wrapper(values)}
    expected = {"tagged": values, "noted": values, "wrapped.levels": values}
    assert_holds(samples.save_zip(state, tmp_path / "saved"), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("write", TORCH_WRITERS)
def test_quantised_tensors_come_dequantised(write, tmp_path):
    values = torch.randn(3, 4)
    scales, zero_points = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor([1, 2, 3, 4])
    state = {
        "whole": torch.quantize_per_tensor(values, 0.05, 3, torch.qint8),
        "channels": torch.quantize_per_channel(values, scales, zero_points, 1, torch.quint8),
    }
    expected = {name: tensor.dequantize() for name, tensor in state.items()}
    assert_holds(write(state, tmp_path / "saved"), expected)
    assert_holds(state, expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_bsc])
def test_sparse_tensors_stay_sparse(layout, tmp_path):
    dense = torch.randn(4, 6).relu()
    blocks = {"blocksize": (2, 2)} if layout == torch.sparse_bsc else {}
    path = samples.save_zip({"w": dense.to_sparse(layout=layout, **blocks)}, tmp_path / "saved")
    loaded = open_checkpoint(path)["w"].load()
    assert loaded.layout == layout
    assert torch.equal(loaded.to_dense(), dense)


def test_safetensors_metadata_restores_tied_weights(tmp_path):
    model = Holder()
    pytest.importorskip("safetensors.torch").save_model(model, tmp_path / "saved")
    assert_holds(tmp_path / "saved", model.state_dict())


def test_an_archive_that_was_zipped_again_with_compression(tmp_path):
    with (
        zipfile.ZipFile(samples.save_zip(weights(), tmp_path / "plain")) as plain,
        zipfile.ZipFile(tmp_path / "packed", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert_holds(tmp_path / "packed", weights())


def test_an_archive_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(weights(), tmp_path / "saved")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_holds(tmp_path / "saved", weights())


def test_a_folder_of_links_as_in_the_hugging_face_cache(tmp_path):
    blobs = samples.save_sharded(weights(), tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    torch.save(samples.optimizer_state(), snapshot / "optimizer.pt")
    assert_holds(snapshot, weights())
    assert_holds(snapshot / "model.safetensors.index.json", weights())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_again(encoding, tmp_path):
    index = samples.save_sharded(weights(), tmp_path / "saved") / "model.safetensors.index.json"
    index.write_text("\r\n" + index.read_text(), encoding=encoding)
    assert_holds(index, weights())


def test_reading_ignores_the_default_device(tmp_path):
    path = samples.save_zip({"w": torch.ones(2), "empty": torch.ones(0)}, tmp_path / "saved")
    with torch.device("meta"):
        checkpoint = open_checkpoint(path)
        assert {checkpoint[name].load().device.type for name in checkpoint.names} == {"cpu"}


def test_a_file_replaced_after_opening_is_not_mixed_with_the_old_one(tmp_path):
    path = samples.save_zip(weights(0), tmp_path / "latest.pt")
    checkpoint = open_checkpoint(path)
    shutil.move(samples.save_zip({"model": weights(1)}, tmp_path / "next.pt"), path)
    with pytest.raises(CheckpointError, match=r"latest\.pt: 0\.weight: the file changed"):
        checkpoint["0.weight"].load()
