"""Small models, and writers that save them with the real libraries."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from ddpwatch.checkpoints import open_checkpoint


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))


def weights(seed=0):
    return dict(network(seed).state_dict())


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def optimizer_state(seed=0):
    model = network(seed)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 6)).square().sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def save_zip(state, path):
    torch.save(state, path)
    return path


def save_legacy(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)
    return path


def save_safetensors(state, path):
    pytest.importorskip("safetensors.torch").save_file(state, path)
    return path


def save_distributed(state, path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.save(state, checkpoint_id=path)
    return path


def save_sharded(state, path, write=save_safetensors, stem="model", suffix="safetensors"):
    path.mkdir()
    homes = {name: f"{stem}-{n % 2 + 1:05}-of-00002.{suffix}" for n, name in enumerate(state)}
    for shard in set(homes.values()):
        write({name: state[name] for name in state if homes[name] == shard}, path / shard)
    (path / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": homes}))
    return path


def save_sharded_bin(state, path):
    return save_sharded(state, path, save_zip, "pytorch_model", "bin")


WRITERS = (
    save_zip,
    save_legacy,
    save_safetensors,
    save_distributed,
    save_sharded,
    save_sharded_bin,
)


def raw_bytes(tensor):
    return bytes(tensor.clone(memory_format=torch.contiguous_format).untyped_storage())


def assert_holds(source: Path | dict, expected):
    checkpoint = open_checkpoint(source)
    assert sorted(checkpoint.names) == sorted(expected)
    for name, tensor in expected.items():
        loaded = checkpoint[name].load()
        assert (loaded.dtype, loaded.shape) == (tensor.dtype, tensor.shape), name
        assert raw_bytes(loaded) == raw_bytes(tensor), name
        assert b"".join(map(raw_bytes, checkpoint[name].blocks())) == raw_bytes(tensor), name
