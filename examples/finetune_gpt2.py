"""Fine-tunes distilgpt2 under DDP while ddpwatch watches. It needs `transformers`.

torchrun --nproc-per-node 2 examples/finetune_gpt2.py --flip-file flip
curl -s 127.0.0.1:9437/metrics | grep ^ddpwatch_diverged    # 0
touch flip                                                  # one bit flips on the last rank
curl -s 127.0.0.1:9437/metrics | grep ^ddpwatch_tensor      # after the next check
"""

import argparse
import os
import pydoc_data.topics
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import ddpwatch

MODEL = "distilbert/distilgpt2"
CONTEXT = 32
BATCH = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="a GPT-2 model's name or folder")
    parser.add_argument("--tiny", action="store_true", help="train a small new model, offline")
    parser.add_argument("--text", type=Path, help="what to learn (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--every", type=int, default=5, help="steps between checks")
    parser.add_argument("--flip-file", type=Path, help="flip a bit as soon as this file exists")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun --nproc-per-node 2")
    if arguments.text and not arguments.text.is_file():
        parser.error(f"--text: {arguments.text} is not a file")
    return arguments


def load(arguments: argparse.Namespace) -> tuple[GPT2LMHeadModel, torch.Tensor]:
    if arguments.text:
        text = arguments.text.read_text(encoding="utf-8", errors="replace")
    else:
        text = "\n".join(pydoc_data.topics.topics.values())
    if arguments.tiny:
        sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 32, "n_layer": 2, "n_head": 2}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        tokens = list(text.encode())
    else:
        model = GPT2LMHeadModel.from_pretrained(arguments.model)
        tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    if len(tokens) <= CONTEXT:
        raise SystemExit(f"--text must hold more than {CONTEXT} tokens")
    return model.train(), torch.tensor(tokens)


def flip_a_bit(model: GPT2LMHeadModel) -> None:
    """Flips one bit, as a faulty memory cell would. The loss will not show it."""
    weight = model.transformer.h[1].mlp.c_fc.weight
    weight.data.view(torch.int32)[3, 5] ^= 1 << 20
    print(f"rank {dist.get_rank()} flipped a bit of transformer.h.1.mlp.c_fc.weight[3, 5]")


def main() -> None:
    arguments = parse_arguments()
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)

    bare, tokens = load(arguments)
    model = DistributedDataParallel(bare.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 if arguments.tiny else 5e-5)

    monitor = ddpwatch.attach(model, optimizer, every=arguments.every)

    windows = tokens.unfold(0, CONTEXT, 1)
    flip_file = arguments.flip_file if rank == dist.get_world_size() - 1 else None
    for step in range(1, arguments.steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))].to(device)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if flip_file and flip_file.exists():
            flip_a_bit(bare)
            flip_file = None
        if rank == 0 and step % arguments.every == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    monitor.detach()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
