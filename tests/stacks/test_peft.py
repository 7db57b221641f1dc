"""Adapters as the real PEFT saves them."""

import pytest
import torch

import ddpwatch
from ddpwatch.cli import main
from tests.verification.models import assert_holds, wrong_ranks

pytestmark = [pytest.mark.stacks, pytest.mark.filterwarnings("ignore")]

CONFIGS = {
    "LoRA": lambda peft: peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]),
    "DoRA": lambda peft: peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
    "with a head": lambda peft: peft.LoraConfig(
        target_modules=["v_proj"], modules_to_save=["lm_head"]
    ),
    "IA3": lambda peft: peft.IA3Config(),
    "prompt": lambda peft: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.fixture
def peft(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    import peft

    return peft


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 12, "vocab_size": 20}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_adapter_against_its_own_model(peft, kind):
    model = peft.get_peft_model(llama(), CONFIGS[kind](peft))
    model.save_pretrained("adapter")
    torch.save(model.state_dict(), "whole.pt")
    assert_holds(report := ddpwatch.verify(model, "adapter"))
    assert 0 < report.coverage < 1 and report.compared_tensors >= len(trained(model))
    assert main(["diff", "adapter", "whole.pt"]) == main(["diff", "whole.pt", "adapter"]) == 0
    assert ddpwatch.verify(model, "adapter", strict=True).status == "diverged"
    assert main(["manifest", "adapter", "-o", "adapter.json"]) == 0
    assert_holds(ddpwatch.verify(peft.get_peft_model_state_dict(model), "adapter.json"))

    for parameter in trained(model).values():
        parameter.data += 1
    torch.save(model.state_dict(), "whole.pt")
    assert set(wrong_ranks(ddpwatch.verify(model, "adapter"))) == set(trained(model))
    assert main(["diff", "adapter", "whole.pt"]) == 1


def test_each_of_several_adapters_goes_by_its_folder(peft):
    model = peft.get_peft_model(llama(), CONFIGS["DoRA"](peft))
    model.add_adapter("critic", CONFIGS["DoRA"](peft))
    model.save_pretrained("adapters")
    model.get_parameter(
        "base_model.model.model.layers.0.self_attn.q_proj.lora_B.critic.weight"
    ).data += 1
    assert_holds(ddpwatch.verify(model, "adapters"))
    assert ddpwatch.verify(model, "adapters/critic").diverged_tensors == 1


def test_an_adapter_that_transformers_added_itself(peft):
    model = llama()
    model.add_adapter(CONFIGS["DoRA"](peft), "mine")
    model.save_pretrained("adapter")
    assert_holds(ddpwatch.verify(model, "adapter"))
    assert main(["manifest", "adapter", "-o", "adapter.json"]) == 0
    assert_holds(ddpwatch.verify(trained(model), "adapter.json"))


def test_a_lost_adapter_weight_is_no_base_weight(peft):
    from safetensors.torch import load_file

    model = peft.get_peft_model(llama(), CONFIGS["DoRA"](peft))
    model.save_pretrained("adapter")
    state = {
        n: t for n, t in load_file("adapter/adapter_model.safetensors").items() if "_B" not in n
    }
    assert "LACKS 1 tensor" in ddpwatch.verify(model, state).warnings[0]
    assert "is a PEFT adapter" in ddpwatch.verify(llama(), "adapter").warnings[0]
