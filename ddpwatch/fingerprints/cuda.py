"""The compiled CUDA kernel. torch provides its memory and its stream."""

import torch

from ddpwatch import _native
from ddpwatch.fingerprints.faults import capturing, wait_for
from ddpwatch.fingerprints.pinned import Pool
from ddpwatch.fingerprints.spans import Kernel, Poll, Queued, Spans

_REINSTALL = "`DDPWATCH_CUDA=1 pip install --no-cache-dir --force-reinstall --no-deps .`"

pool = Pool()


def refuse_capture() -> None:
    if capturing():
        raise RuntimeError(
            "tensors cannot be fingerprinted while a CUDA graph is being captured; "
            "do it before or after the capture"
        )


def obstacle() -> str | None:
    """Returns why this build or this torch rules the kernel out, if either does."""
    if torch.version.hip:
        return "ddpwatch has no kernel for AMD GPUs"
    if _native.CUDA_BUILD is None:
        return f"ddpwatch was built without it; reinstall with {_REINSTALL}"
    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    return None


def advice(*, transient: bool) -> str:
    """Says what to do about a failed known-answer test."""
    if not transient:
        return "Test this GPU with `ddpwatch info` and a hardware diagnostic"
    return (
        f"It will be tried again. If the driver or the GPU does not suit this build "
        f"({_native.CUDA_BUILD}), set CUDA_HOME to a toolkit that does, and run {_REINSTALL}"
    )


def _read(spans: Spans) -> Poll:
    count = len(spans.positions)
    nbytes = _native.cuda_buffer_bytes(count)
    with torch.cuda.device(spans.device):
        # torch reuses freed memory in stream order, so this may be dropped before the launch runs.
        scratch = torch.empty(nbytes, dtype=torch.uint8, device=spans.device)
        stream = torch.cuda.current_stream()
        transfer = pool.lend(range(_native.cuda_results_offset(count), nbytes))
        try:
            _native.cuda_launch(
                spans.table,
                spans.device.index,
                stream.cuda_stream,
                transfer.address,
                scratch.data_ptr(),
                spans.rows,
            )
        except RuntimeError:
            pool.abandon(transfer)
            raise
    return Queued(transfer.poll, lambda: wait_for(stream))


KERNEL = Kernel("cuda", _read)
