"""Adapters as the real PEFT saves them."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import ddpwatch
from ddpwatch.cli import main
from tests.fsdp.jobs import mesh
from tests.ranks import ROOT, run_ranks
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


def perturbed(model):
    for parameter in trained(model).values():
        parameter.data += torch.randn_like(parameter) / 10
    return model


def send(model):
    """Follows the recipe of docs/manifests.md."""
    page = (ROOT / "docs/manifests.md").read_text().split("### With LoRA\n")[1]
    exec(
        page.split("```python\n")[1].split("```")[0],
        names := {"ddpwatch": ddpwatch, "torch": torch, "model": model},
    )
    return ddpwatch.Manifest.from_dict(names["message"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind != "prompt"])
def test_an_engine_verifies_only_with_the_merged_weights(peft, kind, dtype):
    base = llama().to(dtype)
    unmerged = copy.deepcopy(base).bfloat16()
    model = perturbed(peft.get_peft_model(base, CONFIGS[kind](peft)))
    before, message = ddpwatch.manifest(model), send(model)
    assert ddpwatch.manifest(model) == before
    assert ("merged=True" in str(ddpwatch.verify(unmerged, before))) == (kind != "IA3")

    model.merge_adapter()
    assert send(model) == message
    engine = model.merge_and_unload().bfloat16()
    report, stale = ddpwatch.verify(engine, message), ddpwatch.verify(unmerged, message)
    assert_holds(report)
    assert report.coverage == stale.coverage == 1
    changed = {n for n, t in engine.state_dict().items() if not t.equal(unmerged.state_dict()[n])}
    assert set(wrong_ranks(stale)) == changed != set()


def test_so_are_adapters_on_several_parameters_of_one_module(peft):
    model = torch.nn.ModuleDict({"experts": torch.nn.Module()})
    for name in ("up", "down"):
        setattr(model.experts, name, torch.nn.Parameter(torch.randn(2, 6, 4)))
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.up", "experts.down"])
    message = send(model := perturbed(peft.get_peft_model(model, config)))
    assert_holds(ddpwatch.verify(model.merge_and_unload().bfloat16(), message))


def sharded_lora(rank):
    import peft

    model = perturbed(peft.get_peft_model(llama(), CONFIGS["LoRA"](peft)))
    expected = ddpwatch.manifest(copy.deepcopy(model).merge_and_unload(), dtype=torch.bfloat16)
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=mesh())
    return send(model) == expected


def test_a_sharded_model_is_described_as_merged_too():
    assert [rank.value for rank in run_ranks(sharded_lora, 2)] == [True, True]


def test_merged_needs_an_adapter_and_no_optimizer(peft):
    with pytest.raises(ValueError, match="needs a model with PEFT layers"):
        ddpwatch.manifest(llama(), merged=True)
    model = peft.get_peft_model(llama(), CONFIGS["LoRA"](peft))
    with pytest.raises(ValueError, match="leave out the optimizer"):
        ddpwatch.manifest(model, torch.optim.Adam(model.parameters()), merged=True)
