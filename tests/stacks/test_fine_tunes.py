"""Healthy fine-tunes of real models get no warning, although each parameter is judged early."""

import functools

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.fsdp.jobs import mesh
from tests.progress.jobs import run
from tests.progress.models import NOT_TRAINING, assert_no_page, assert_warned, trainable
from tests.ranks import ROOT, run_ranks
from tests.verification.test_pretrained import BERT, GPT2, downloaded

transformers = pytest.importorskip("transformers", minversion="5")
peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.stacks, pytest.mark.extended]

STEPS = 26
"""The first step has a rate of 0, so the parameters are judged one check later than otherwise."""


def gpt2(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def with_lora(folder):
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(folder), config)


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def encoder(folder):
    """The loss does not use its pooler."""
    return transformers.AutoModel.from_pretrained(folder)


def experts(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(vocab_size=256, num_local_experts=32, **sizes, head_dim=8)
    return transformers.MixtralForCausalLM(config)


def in_bf16(folder):
    """It is small, since most CPUs multiply bfloat16 slowly."""
    return experts(folder).bfloat16()


WRAPPERS = {
    "DDP": functools.partial(DDP, find_unused_parameters=True),
    "fully_shard": lambda model: fully_shard(model, mesh=mesh()),
    "mixed": lambda m: fully_shard(m, mesh=mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
}


def _fine_tune(rank, build, folder, wrapper):
    def job(rank, watch):
        model = WRAPPERS[wrapper](build(folder).train())
        optimizer = torch.optim.AdamW(trainable(model), 5e-5)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 5, 2 * STEPS)
        watch(model, optimizer)
        text = torch.tensor(list((ROOT / "README.md").read_bytes()))
        for tokens in text[: 2 * STEPS * 16].view(STEPS, 2, 1, 16)[:, rank]:
            labels = tokens[:, 0] % 2 if build is classifier else tokens
            optimizer.zero_grad()
            if build is encoder:
                model(tokens).last_hidden_state[..., 0].square().mean().backward()
            else:
                model(tokens, labels=labels).loss.backward()
            optimizer.step()
            scheduler.step()

    return run(job)


def fine_tune(build, name, wrapper):
    return run_ranks(_fine_tune, 2, build, name and downloaded(name), wrapper)[0].value


@pytest.mark.parametrize("wrapper", ["DDP", "fully_shard"])
@pytest.mark.parametrize(
    ("build", "name", "notes"),
    [(gpt2, GPT2, 0), (with_lora, GPT2, 0), (classifier, BERT, 0), (encoder, BERT, 1)],
)
def test_a_pretrained_model(build, name, notes, wrapper):
    assert_no_page(fine_tune(build, name, wrapper), notes)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_mixture_of_experts(wrapper):
    assert_no_page(fine_tune(experts, None, wrapper))


def test_but_the_norms_of_a_model_in_bf16_do_not_train():
    assert_warned(fine_tune(in_bf16, None, "DDP"), NOT_TRAINING, "layernorm.weight", "rounds away")
