"""Weights that a model declares tied, at attach and in `verify`."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpwatch
from tests.fsdp.jobs import mesh, outcomes
from tests.progress.models import assert_no_page, assert_warned
from tests.training import sgd

transformers = pytest.importorskip("transformers", minversion="5")
pytestmark = pytest.mark.filterwarnings("ignore")

PAIR = "lm_head.weight and model.embed_tokens.weight"


def llama(change=lambda model: None, *, tied=True):
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=tied, **sizes)
    change(model := transformers.LlamaForCausalLM(config))
    return model


def untie(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())


def through_meta(model):
    saved = {name: each.clone() for name, each in model.state_dict().items()}
    model.to("meta").to_empty(device="cpu").load_state_dict(saved)
    model.model.rotary_emb = llama().model.rotary_emb


def tied_again(model):
    through_meta(model)
    model.tie_weights()


def on_purpose(model):
    untie(model)
    model.config.tie_word_embeddings = False


def with_cast_head(model):
    untie(model)
    model.lm_head.double()


def in_one_memory(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.data)


def as_in_version_4(model):
    del model.all_tied_weights_keys
    untie(model)


def codes(subject, **options):
    saved = subject.state_dict() if isinstance(subject, nn.Module) else {}
    return ddpwatch.verify(subject, saved or ddpwatch.manifest(subject), **options).warning_codes


@pytest.mark.parametrize("change", [untie, through_meta, as_in_version_4])
def test_verify_names_a_broken_tie(change):
    model = llama(change)
    report = ddpwatch.verify(model, ddpwatch.manifest(model))
    assert (report.status, report.warning_codes) == ("in_sync", ("tie_broken",))
    assert PAIR in report.warnings[0] and "tie_weights()" in str(report)
    assert codes(model) == codes({"policy": model}) == codes([model]) == ("tie_broken",)
    assert codes(model, ignore=["lm_head.*"]) == ()


@pytest.mark.parametrize("change", [tied_again, on_purpose, with_cast_head, in_one_memory])
def test_verify_passes_over_a_tie_that_holds_or_was_given_up(change):
    assert codes(llama(change)) == codes(llama(tied=False)) == codes(llama().model) == ()


def test_a_head_may_be_tied_to_the_decoder_alone():
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.T5GemmaConfig(encoder=sizes, decoder=dict(sizes), vocab_size=20)
    model = transformers.T5GemmaForConditionalGeneration(config)
    assert codes(model) == ()
    del model.all_tied_weights_keys  # As in version 4.
    assert codes(model) == ()
    model.lm_head.out_proj.weight = nn.Parameter(model.lm_head.out_proj.weight.detach().clone())
    assert codes(model) == ("tie_broken",)


WRAPPERS = {
    "DDP": DDP,
    "inside a model": lambda model: DDP(nn.ModuleDict({"policy": model})),
    "fully_shard": lambda model: fully_shard(model, mesh=mesh()),
    "FSDP1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
}


def attaching(wrap, change, **options):
    def run(rank, watch):
        watch(model := wrap(llama(change)), sgd(model), **options)

    return run


JOBS = {
    (name, change.__name__): attaching(wrap, change)
    for name, wrap in WRAPPERS.items()
    for change in (through_meta, tied_again)
}
JOBS["ignored"] = attaching(DDP, untie, ignore=["lm_head.*"])


@pytest.fixture(scope="module")
def found():
    return outcomes(__name__, "JOBS", 2)


@pytest.mark.parametrize("name", WRAPPERS)
def test_attach_names_a_broken_tie(found, name):
    assert_warned(found[name, "through_meta"][0], "tie_broken", "lm_head.weight and ")
    assert_no_page(found[name, "tied_again"][0])


def test_ignore_silences_it(found):
    assert_no_page(found["ignored"][0])
