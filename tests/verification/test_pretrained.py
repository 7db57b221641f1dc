"""Loads by Transformers, whose files may have other names and forms than its models."""

import copy
import os

import pytest
import torch
from torch import nn

import ddpwatch
from ddpwatch import Status
from ddpwatch.cli import main
from tests.ranks import run_ranks
from tests.verification.models import agreed, assert_holds, wrong_ranks
from tests.verification.test_one_process import text
from tests.verification.test_recipes import PRETRAINED

transformers = pytest.importorskip("transformers", minversion="5")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("ignore")

BERT, GPT2, T5 = "google-bert/bert-base-uncased", "distilbert/distilgpt2", "google-t5/t5-small"
SIZES = {"hidden_size": 16, "intermediate_size": 12, "vocab_size": 20}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def save_tiny(model, folder):
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model.save_pretrained(folder)
    return str(folder)


def tiny_twin(name, folder):
    """A small model whose file has the same oddities as the one on the Hub."""
    if name == BERT:
        model, extra = transformers.BertForPreTraining(transformers.BertConfig(**SIZES)), {}
    elif name == GPT2:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))
        extra = {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}
    else:
        config = transformers.T5Config(vocab_size=20, d_model=16, d_kv=8, d_ff=12, num_layers=1)
        model = transformers.T5ForConditionalGeneration(config)
        key = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
        extra = {key: torch.randn(32, 8)}
    path = f"{save_tiny(model, folder)}/model.safetensors"
    state = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value.clone()
        for key, value in safetensors.load_file(path).items()
    }
    safetensors.save_file(state | extra, path, {"format": "pt"})
    return str(folder)


def downloaded(name):
    download = pytest.importorskip("huggingface_hub").snapshot_download
    return download(name, allow_patterns=["config.json", "model.safetensors"])


@pytest.fixture(params=["tiny", pytest.param("real", marks=pytest.mark.extended)])
def folder_of(request, tmp_path):
    if request.param == "tiny":
        return lambda name: tiny_twin(name, tmp_path)
    return downloaded


@pytest.mark.parametrize(
    ("name", "kind", "other_heads"),
    [
        (BERT, "BertForPreTraining", False),
        (BERT, "BertForMaskedLM", True),
        (BERT, "BertModel", True),
        (GPT2, "GPT2LMHeadModel", False),
        (GPT2, "GPT2Model", False),
        (T5, "T5ForConditionalGeneration", False),
        (T5, "T5EncoderModel", False),
    ],
)
def test_a_right_load_passes_and_one_wrong_element_fails(folder_of, name, kind, other_heads):
    model = getattr(transformers, kind).from_pretrained(folder := folder_of(name))
    report = ddpwatch.verify(model, folder, strict=True)
    assert (report.status, report.coverage) == (Status.IN_SYNC, 1), report
    assert ["has no place for" in warning for warning in report.warnings] == [True] * other_heads
    last, weight = [each for each in model.named_parameters() if each[1].dim() == 1][-1]
    weight.data = weight.data.clone()
    weight.data[1] += 1
    (finding,) = ddpwatch.verify(model, folder).findings
    assert (finding.name, finding.index) == (last, (1,))


def test_layer_norms_that_load_state_dict_skipped(folder_of):
    folder = folder_of(BERT)
    model = transformers.BertForPreTraining(transformers.AutoConfig.from_pretrained(folder))
    model.load_state_dict(safetensors.load_file(f"{folder}/model.safetensors"), strict=False)
    report = ddpwatch.verify(model, folder)
    assert report.status is Status.DIVERGED
    assert set(wrong_ranks(report)) == {name for name in model.state_dict() if "LayerNorm" in name}


def test_a_prefix_that_made_load_state_dict_skip_everything(folder_of):
    folder = folder_of(GPT2)
    model = transformers.GPT2Model(transformers.AutoConfig.from_pretrained(folder))
    model.load_state_dict(safetensors.load_file(f"{folder}/model.safetensors"), strict=False)
    assert set(wrong_ranks(ddpwatch.verify(model, folder))) == set(model.state_dict())


def test_the_recipe(folder_of):
    names = {"ddpwatch": ddpwatch, "transformers": transformers, "folder": folder_of(GPT2)}
    exec(PRETRAINED, names)
    assert_holds(names["report"])


def test_strict_still_fails_a_model_with_fewer_layers(folder_of):
    model = transformers.BertModel.from_pretrained(folder := folder_of(BERT), num_hidden_layers=0)
    report = ddpwatch.verify(model, folder, strict=True)
    assert "missing from the model: bert.encoder.layer.0" in text(report)


def test_a_model_inside_another_and_a_manifest_of_the_file(tmp_path):
    model = transformers.BertForPreTraining.from_pretrained(tiny_twin(BERT, tmp_path))
    assert main(["manifest", str(tmp_path), "-o", str(tmp_path / "m.json")]) == 0
    for subject in (nn.ModuleDict({"encoder": model}), {"policy": model}, [model]):
        assert_holds(ddpwatch.verify(subject, tmp_path, strict=True))
        assert_holds(ddpwatch.verify(subject, tmp_path / "m.json"))


@pytest.mark.parametrize("family", ["gpt_neox", "granitemoe", "nomic_bert"])
def test_tensors_that_are_renamed_or_split_on_loading(tmp_path, family):
    config = transformers.AutoConfig.for_model(family, **SIZES)
    auto = transformers.AutoModel if "bert" in family else transformers.AutoModelForCausalLM
    built = auto.from_config(config)
    loaded = auto.from_pretrained(save_tiny(built, tmp_path))
    assert set(safetensors.load_file(tmp_path / "model.safetensors")) != set(built.state_dict())
    for model in (built, loaded):
        assert_holds(ddpwatch.verify(model, tmp_path, strict=True))
        assert_holds(ddpwatch.verify(model, copy.deepcopy(built.state_dict()), strict=True))
    for weight in built.parameters():
        weight.data += 1
    assert set(wrong_ranks(ddpwatch.verify(built, tmp_path))) == set(dict(built.named_parameters()))


def sharded_load(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    config = transformers.distributed.DistributedConfig(fsdp_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
    assert isinstance(model, torch.distributed.fsdp.FSDPModule)
    return ddpwatch.verify(model, folder, strict=True)


@pytest.mark.extended
def test_a_load_into_fsdp2(tmp_path):
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    folder = save_tiny(transformers.LlamaForCausalLM(config), tmp_path)
    assert_holds(agreed(run_ranks(sharded_load, 2, folder)))
