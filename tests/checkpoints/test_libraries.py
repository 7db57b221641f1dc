"""Checkpoints as Lightning and transformers write them."""

import argparse

import pytest
import torch

import ddpwatch
from ddpwatch.cli import main
from tests.checkpoints import samples
from tests.verification.models import assert_holds, wrong_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_lightning_checkpoint_against_the_bare_network(diff):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.model = samples.network()

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = Task(argparse.Namespace(rate=0.1))
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", logger=False)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(4, 6), batch_size=4))
    trainer.save_checkpoint("last.ckpt")
    result = diff("last.ckpt", task.model.state_dict())
    assert result.code == 0
    assert "optimizer_states (18 tensors)" in result.out
    assert diff("last.ckpt", samples.weights()).code == 1


def test_hugging_face_folders_with_tied_weights(diff, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=16, vocab_size=99, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained("single")
    model.save_pretrained("sharded", max_shard_size="8KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 1
    distributed = samples.save_distributed({"model": model.state_dict()}, tmp_path / "distributed")
    result = diff(model.state_dict(), "single", "sharded", distributed)
    assert result.code == 0
    assert "single omits tied weights: lm_head.weight = transformer.wte.weight" in result.out
    assert diff("sharded", distributed).code == 0
    model.lm_head.weight.data[3, 5] += 1
    found = diff("sharded", model.state_dict(), "--json").differences
    assert {name: found[name]["first_index"] for name in found} == {
        "transformer.wte.weight": [3, 5]
    }


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "phimoe"])
def test_experts_that_transformers_splits_on_disk(diff, family):
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 16, "intermediate_size": 12, "moe_intermediate_size": 12}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_local_experts": 3, "num_experts": 3, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=20, **sizes, **counts, **experts)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained("saved")
    assert main(["manifest", "saved", "-o", "split.json"]) == 0
    assert any(".experts.2." in name for name in ddpwatch.Manifest.load("split.json"))
    ddpwatch.manifest(model).save("fused.json")
    for saved in ("saved", "split.json"):
        assert_holds(report := ddpwatch.verify(model, saved, strict=True))
        assert report.coverage == 1
    assert (
        diff("saved", model.state_dict(), "fused.json").code
        == diff("saved", "split.json").code
        == 0
    )
    assert "manifest of separate experts" in diff("split.json", "fused.json").trouble

    block = model.model.layers[0].mlp.experts
    block.gate_up_proj.data[2, 13, 5] += 1
    assert ddpwatch.verify(model, "saved").findings[0].index == (2, 13, 5)
    (finding,) = ddpwatch.verify(model, "split.json").findings
    assert ".experts.2." in finding.name and finding.index == (1, 5)
    for weight in block.parameters():
        weight.data.zero_()
    fused = {f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
    assert set(wrong_ranks(ddpwatch.verify(model, "saved"))) == fused
    assert set(diff(model.state_dict(), "saved", "--json").differences) == fused


def test_a_state_dict_in_a_tuple(diff):
    model = samples.network()
    torch.save((model.state_dict(), 3), "epoch.pt")
    torch.save([torch.tensor(3), model.state_dict()], "list.pt")
    assert diff("epoch.pt", model.state_dict(), "list.pt").code == 0
    assert_holds(ddpwatch.verify(model, "epoch.pt", strict=True))
