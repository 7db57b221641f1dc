"""One of two ranks that save sharded tensors: sharded_job.py FOLDER RANK."""

import importlib.util
import inspect
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from ddpwatch.checkpoints import CheckpointError, open_checkpoint


def main(folder: Path, rank: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.load(folder / "whole.pt")
    placements = {"rows": Shard(0), "columns": Shard(1), "one_row": Shard(0), "copy": Replicate()}
    state = {name: distribute_tensor(whole[name], mesh, [p]) for name, p in placements.items()}
    spec = ChunkShardingSpec(dim=0, placements=["rank:0/cpu", "rank:1/cpu"])
    state["old"] = sharded_tensor.zeros(spec, *whole["old"].shape)
    state["old"].local_shards()[0].tensor.copy_(whole["old"].chunk(2)[rank])
    dcp.save({"model": state, "step": 3}, checkpoint_id=folder / "saved")
    if "use_collectives" in inspect.signature(dcp.save).parameters:
        own = {"w": torch.full((2,), float(rank))}
        dcp.save(own, checkpoint_id=folder / "per_rank", use_collectives=False)
        if importlib.util.find_spec("safetensors"):
            writer = dcp.HuggingFaceStorageWriter(str(folder / "pieces"), save_distributed=True)
            dcp.save({"rows": state["rows"]}, storage_writer=writer)
    state["partial"] = DTensor.from_local(whole["copy"], mesh, [Partial()])
    torch.save(state, folder / f"rank_{rank}.pt")
    if rank == 1:  # Alone, so that a collective would have no partner.
        open_checkpoint(folder / "saved")["columns"].load()
        checkpoint, answers = open_checkpoint(state), {}
        for name in checkpoint.names:
            try:
                answers[name] = checkpoint[name].load().tolist()
            except CheckpointError as error:
                answers[name] = str(error)
        (folder / "live.json").write_text(json.dumps(answers))
    dist.barrier()
    os._exit(0)  # Nothing here tests gloo's teardown.


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
