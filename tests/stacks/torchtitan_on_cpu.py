"""torchtitan's real trainers with tiny models, and stand-ins for what a CPU lacks."""

import dataclasses
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from tests.stacks.harness import STEPS, forget_meshes, tokens

_CPU = mock.Mock(
    device_count=lambda: 1,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda _: defaultdict(int),
)
_AS_ACCELERATOR = {
    "_get_available_device_type": lambda: "cpu",
    "_get_device_module": lambda _: _CPU,
}
with mock.patch.multiple("torch._utils", **_AS_ACCELERATOR):
    from torchtitan.tools import utils

from torchtitan import trainer as trainer_module  # noqa: E402
from torchtitan.components.checkpointer import CheckpointManager  # noqa: E402
from torchtitan.components.data.loader import BaseDataLoader  # noqa: E402
from torchtitan.components.data.types import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.components.tokenizer import BaseTokenizer  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.experiments.graph_trainer.configs import to_graph_trainer_config  # noqa: E402
from torchtitan.experiments.graph_trainer.llama3 import GraphTrainerLlama3Model  # noqa: E402
from torchtitan.experiments.graph_trainer.qwen3 import GraphTrainerQwen3Model  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan.models.llama3 import flavors as llama3  # noqa: E402
from torchtitan.models.qwen3 import flavors as qwen3  # noqa: E402
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel  # noqa: E402

WIDTH, VOCABULARY, LENGTH, TOKENS = 32, 128, 8, 32


def _attend(query, key, value, *_, **__):
    """Causal attention over documents that all have the same length."""
    heads = (each.unflatten(0, (-1, LENGTH)).transpose(1, 2) for each in (query, key, value))
    query, key, value = heads
    mask = torch.full((LENGTH, LENGTH), -torch.inf, dtype=query.dtype).triu(1)
    return ((query @ key.mT + mask).softmax(-1) @ value).transpose(1, 2).flatten(0, 1)


def _all_to_all(outputs, inputs, group):
    """Gloo's own refuses tensors of unequal sizes."""
    sizes, received = [len(each) for each in outputs], torch.cat(outputs)
    dist.all_to_all_single(received, torch.cat(inputs), sizes, [len(x) for x in inputs], group)
    torch._foreach_copy_(outputs, received.split(sizes))


attention._varlen_attn, dist.all_to_all = _attend, _all_to_all
utils.get_local_device = lambda: torch.device("cpu")
trainer_module.dist_utils.set_pg_timeouts = lambda **_: None
trainer_module.time = mock.Mock(wraps=trainer_module.time, sleep=lambda _: None)
FSDPModule.set_gradient_divide_factor = lambda *_: None  # Gloo cannot scale as it sums.


class NoTokenizer(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()

    encode = decode = get_vocab_size = None


class Batches(BaseDataLoader):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, dp_rank, **_):
        self.rank = dp_rank

    def __iter__(self):
        for x in (tokens(self.rank, step) for step in range(STEPS)):
            yield TokenizedTrainingMicrobatch(
                input=x.flatten(),
                labels=x.roll(1, 1).flatten(),
                positions=torch.arange(TOKENS) % LENGTH,
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def _model(parallelism, experts):
    """Shrinks Llama's debug model or, with experts, Qwen's."""
    flavors, flavor = (qwen3, "debugmodel_moe") if experts else (llama3, "debugmodel")
    model = flavors.build_model_config(flavor, parallelism=parallelism, seq_len=LENGTH)
    sizes = {"n_layers": 1, "dim": WIDTH, "n_heads": 4, "attn_backend": "varlen"}
    sizes["rope"] = dataclasses.replace(model.layers[0].attention.rope, dim=WIDTH // 4)
    sizes["enable_sp"] = parallelism.enable_sequence_parallel
    if experts:
        sizes |= {"n_kv_heads": 4, "head_dim": WIDTH // 4, "enable_ep": True}
        layers = qwen3._build_qwen3_moe_layers(moe_hidden_dim=16, num_experts=4, top_k=2, **sizes)
        for layer in layers:
            layer.feed_forward.load_balance_coeff = 1e-3
    else:
        layers = llama3._build_llama3_layers(hidden_dim=64, **sizes)
    model.layers, model.dim, model.vocab_size = layers, WIDTH, VOCABULARY
    model.tok_embeddings.num_embeddings = model.lm_head.out_features = VOCABULARY
    model.tok_embeddings.embedding_dim = model.lm_head.in_features = WIDTH
    model.norm.normalized_shape, model.local_compile_regions = WIDTH, []
    return model


def trainer_for(*, simple=False, steps=STEPS, checkpoints=None, **degrees):
    """With `simple`, it is the graph trainer, which uses SimpleFSDP."""
    forget_meshes()
    parallelism = ParallelismConfig(**{f"{key}_degree": n for key, n in degrees.items()})
    config, experts = (
        llama3_debugmodel(LENGTH, parallelism=parallelism),
        "expert_parallel" in degrees,
    )
    config.model = _model(parallelism, experts)
    config.loss.loss_fn.global_vocab_size = VOCABULARY
    config.tokenizer = NoTokenizer.Config()
    config.dataloader = Batches.Config(max_num_documents=TOKENS // LENGTH)
    config.training.num_tokens_per_microbatch_per_dp_rank, config.training.steps = TOKENS, steps
    config.training.mixed_precision_param, config.debug.seed = "float32", 0
    if checkpoints:
        config.checkpointer = CheckpointManager.Config(folder=checkpoints, interval=1)
    if simple:
        model = GraphTrainerQwen3Model if experts else GraphTrainerLlama3Model
        config = to_graph_trainer_config(config, model.Config)
    return config.build()
