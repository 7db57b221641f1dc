"""A training script that knows nothing of ddpwatch, for `ddpwatch run`. Rank 1's rate is wrong."""

import sys

import torch
import torch.distributed as dist

device = torch.device(sys.argv[1])
dist.init_process_group(sys.argv[2])
if device.type == "cuda":
    torch.cuda.set_device(dist.get_node_local_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8, device=device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 / (1 + dist.get_rank()))
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(4, 8, device=device)).square().mean().backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
