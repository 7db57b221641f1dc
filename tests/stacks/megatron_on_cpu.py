"""megatron-core assumes CUDA. Without a GPU, this gives it the CPU under that name."""

import contextlib
import importlib
import sys

import torch
import torch.distributed as dist

_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")


def _on_cpu(factory):
    def make(*args, device=None, **kwargs):
        return factory(*args, device="cpu" if "cuda" in str(device) else device, **kwargs)

    return make


def _type(tensor, *args, real=torch.Tensor.type, **kwargs):
    found = real(tensor, *args, **kwargs)
    return f"torch.cuda.{found.removeprefix('torch.')}" if isinstance(found, str) else found


def _all_gather(outputs, own, group=None, async_op=False):
    """Gloo's own refuses tensors of unequal sizes."""
    outputs[dist.get_rank(group)].copy_(own)
    for rank, output in zip(
        dist.get_process_group_ranks(group or dist.group.WORLD), outputs, strict=True
    ):
        dist.broadcast(output, rank, group)


class _Uncoalesced(contextlib.AbstractContextManager):
    """Gloo cannot coalesce collectives. This waits for those that were started within it."""

    current = None

    def __init__(self, *_, **__):
        self.works = []

    def __enter__(self):
        _Uncoalesced.current, self.all_reduce = self, dist.all_reduce
        dist.all_reduce = lambda *args, **kwargs: self.note(self.all_reduce(*args, **kwargs))
        return self

    def __exit__(self, *_):
        dist.all_reduce = self.all_reduce

    def note(self, work):
        self.works += filter(None, [work])

    def wait(self):
        for work in self.works:
            work.wait()

    @staticmethod
    def noting(collective):
        def start(output, own, *args, **kwargs):
            _Uncoalesced.current.note(collective(output, own.clone(), *args, **kwargs))

        return start


@contextlib.contextmanager
def patched():
    """Import Megatron within it. The patches stay for the rest of the process."""
    if on_cpu := not torch.cuda.is_available():
        for name in _FACTORIES:
            setattr(torch, name, _on_cpu(getattr(torch, name)))
        torch.cuda.current_device = lambda: "cpu"
        torch.cuda.synchronize = torch.cuda.is_current_stream_capturing = lambda *_: False
        torch.cuda.current_stream = lambda *_: None
        torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
        torch.Tensor.type, dist.all_gather = _type, _all_gather
    # Megatron offers Muon only beside a module that no published emerging-optimizers has.
    soap = importlib.import_module("emerging_optimizers.soap")
    sys.modules.setdefault("emerging_optimizers.legacy_soap", soap)
    yield
    from megatron.core.distributed import param_and_grad_buffer as buffers
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None  # It is undefined without Transformer Engine.
    if on_cpu:
        CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
        buffers._coalescing_manager = _Uncoalesced
        for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
            setattr(buffers, name, _Uncoalesced.noting(getattr(buffers, name)))
