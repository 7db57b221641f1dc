"""The compiled kernels and the other code in csrc/.

A *table* holds four numbers for each span of memory: its address, its length in bytes,
its offset in the tensor's logical bytes, and its format. A *record* is a packed `Sums`.

Spans of a shard also have *rows*: two numbers each, the `row_bytes` and `pitch` of csrc/span.h.
Spans of tensors that are not contiguous have *strides*, which only `Tensors.add_spans` makes.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

SPAN_ALIGNMENT: int
"""The offset of a span without rows is a multiple of this."""

LONGEST_ROW: int
"""In bytes."""

CHECKSUM_REQUEST: int
"""Added to a span's format, asks for its checksum in place of its fingerprint."""

SCALAR_BYTES: int
"""A tensor of at most this size gets a fingerprint, which gives its value, and never a checksum."""

CUDA_BUILD: str | None
"""The toolkit and architectures of the CUDA kernel. If None, the `cuda_` functions are absent."""

def cpu_kernels() -> dict[str, bool]:
    """Maps each kernel built, fastest first, to whether this processor can run it."""

def cpu_read(
    kernel: str,
    table: array[int],
    threads: int,
    /,
    rows: list[int] = ...,
    strides: list[bytes] = ...,
) -> bytes:
    """Returns a record for each span. Releases the GIL."""

def combine(count: int, parts: list[tuple[list[int], bytes]], /) -> tuple[bytes, bytes, list[int]]:
    """Adds each part's records to the tensors at its positions.

    Returns `count` records, their packed hashes, and the positions that hold a NaN or an Inf.
    """

class Tensors:
    """Finds the memory of tensors of the two `plain_types`, of which torch.Tensor is the first.

    `example` is any tensor, and `library` the `dlopen` handle of torch's extension module.
    """

    def __init__(
        self,
        plain_types: tuple[type, type],
        example: Any,
        library: int,
        formats: dict[Any, int],
        without_overrides: Callable[[], Any],
        /,
    ) -> None: ...
    def add_spans(
        self, tensors: Sequence[Any], checksums: bool, spans_for: Callable[[Any, bool], Any], /
    ) -> list[int]:
        """Adds each tensor that a kernel can read in place, and returns the others' positions.

        `spans_for(device, strided)` gives the `Spans` to add to, or None to have those left out.
        """

    def registered_in(self, modules: list[Any], /) -> tuple[list[Any], int] | None:
        """Returns the parameters and buffers in these modules and below them, and a hash.

        It covers the names, the identities of modules and tensors, and each tensor's shape, dtype
        and `requires_grad`. None if one of those cannot be read.
        """

class SampleReader:
    """Writes a token of each of some tensors (csrc/sample.h) into its column of a row.

    `rows` is the address of 64-bit words. On `device` the work is only queued, and word 1 then
    gets the index of the last word that it will write.
    `ddpwatch.fingerprints.samples.Request` describes a request.
    """

    def __init__(
        self,
        tensors: Tensors,
        requests: Sequence[tuple[int, int, tuple[object, ...]]],
        rows: int,
        device: int,
        stream_of: Callable[[int], int] | None,
        /,
    ) -> None: ...
    def read(self, values: list[Any], start: int, /) -> None:
        """Into the row at word `start`. None has a token, and what is unreadable has none."""

class OptimizerState:
    """Tells when a watched optimizer's state or groups change. It takes weak references.

    `holders` are the torch optimizers that are sampled, and `stateful` all that keep state. `even`
    says that every rank keeps state for the same parameters.
    """

    last_size: int
    """The `size` after its last update."""
    planned_size: int
    """The `size` for which its reader was made."""

    def __init__(
        self, bit: int, even: bool, holders: list[Any], stateful: list[Any], /
    ) -> None: ...
    def size(self) -> int:
        """Returns the number of parameters that have a state."""

class StepRecorder:
    """Writes the step history's rows into a `RowMemory`. `columns` is `core.step_history`."""

    start: int
    """The word at which the present step's row begins."""
    measures: bool
    """Whether `callbacks.measure` gets the first layer's gradient of a step's first pass."""
    at_update: int | None
    """The count of collectives at this step's update. `at_last_update` is the last step's."""
    at_last_update: int

    def __init__(
        self,
        columns: Any,
        memory: Any,
        callbacks: Any,
        first_layer: list[SampleReader],
        last_layers: list[SampleReader],
        /,
    ) -> None: ...
    def begin_row(self, step: int, /) -> None: ...
    def before_update(
        self,
        state: OptimizerState | None,
        reader: SampleReader | None,
        values: list[Any],
        collectives: int | None,
        replayed: bool,
        /,
    ) -> bool:
        """Returns False, and writes nothing, unless the groups and the state's size fit."""

    def after_update(
        self, state: OptimizerState, reader: SampleReader | None, weights: list[Any], /
    ) -> None:
        """`reader` is the one that `before_update` had, and `weights` are its first values."""

    def end_step(self) -> None:
        """Completes the row, and begins the next."""

    def end_ordinary_step(
        self, state: OptimizerState, reader: SampleReader, weights: list[Any], /
    ) -> None:
        """`after_update` and `end_step`. An error goes to `callbacks.on_fault`."""

    def on_gradient(
        self, find: Callable[[Any], Any], owner: Any, source: int, group: Any, /
    ) -> None:
        """Samples `find(owner)`. Source 0 is the first layer.

        `group` is None, or a weak reference to the process group on which the rest of this backward
        pass reduces the gradients. An error goes to `callbacks.on_fault`.
        """

def flag_is_set(address: int, /) -> bool:
    """Whether the byte there is not 0. Makes no CUDA call."""

def cuda_buffer_bytes(spans: int, /) -> int:
    """The size that `cuda_launch` needs of both its buffers."""

def cuda_results_offset(spans: int, /) -> int:
    """Where the records start in the pinned buffer. They reach to `cuda_buffer_bytes`."""

def cuda_launch(
    table: array[int],
    device: int,
    stream: int,
    pinned: int,
    scratch: int,
    /,
    rows: list[int] = ...,
    strides: list[bytes] = ...,
) -> None:
    """Queues the read. The pinned buffer's first byte is 0 until the records have arrived in it."""
