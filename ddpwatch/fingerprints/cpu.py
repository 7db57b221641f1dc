"""The compiled CPU kernels."""

from functools import partial

import torch

from ddpwatch import _native
from ddpwatch.fingerprints.spans import Kernel, Poll, Spans


def _read(name: str, spans: Spans) -> Poll:
    records = _native.cpu_read(
        name, spans.table, torch.get_num_threads(), spans.rows, spans.strides
    )
    return lambda: records


KERNELS = {
    name: Kernel(name, partial(_read, name), takes_strides=True)
    for name, usable in _native.cpu_kernels().items()
    if usable
}
"""The kernels that this processor can run, fastest first."""
