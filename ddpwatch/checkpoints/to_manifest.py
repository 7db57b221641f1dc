"""Makes the manifest of a checkpoint, a block of one tensor at a time."""

from collections.abc import Hashable
from dataclasses import replace

from ddpwatch.checkpoints.checkpoint import Checkpoint, read_source
from ddpwatch.checkpoints.diff.progress import ProgressBar
from ddpwatch.checkpoints.diff.sides import select_keys
from ddpwatch.checkpoints.errors import CheckpointError
from ddpwatch.checkpoints.manifest import Fingerprinted, Manifest
from ddpwatch.checkpoints.optimizer_state import with_saved_state
from ddpwatch.checkpoints.selection import further_models
from ddpwatch.core.state_names import is_state


def manifest_of_file(
    path: str, dtype: str | None, key: str, bar: ProgressBar, *, state: bool
) -> tuple[Manifest, list[str]]:
    """Also returns the keys of the further models, which it leaves out."""
    label, contents = read_source(path)
    (selection,) = select_keys([(label, contents)], (key,))
    selection = with_saved_state(selection) if state else selection
    checkpoint = Checkpoint(label, contents.format, selection)
    if state and not any(map(is_state, checkpoint.names)):
        raise CheckpointError(
            f"{label}: holds no optimizer state under the names of its parameters. Where it "
            "only numbers them, call ddpwatch.manifest(model, optimizer) in the job"
        )
    # All that can fail without reading a value comes first, not after minutes of work.
    specs = {name: checkpoint.spec(name) for name in checkpoint.names}
    bar.expect(sum(spec.numel for spec in specs.values()))
    read: dict[Hashable, Fingerprinted] = {}
    for name, spec in specs.items():
        with bar.task(spec.numel):
            if (identity := checkpoint.identity(name)) in read:
                continue
            if dtype not in (None, spec.dtype) and spec.floating and not is_state(name):
                if checkpoint.recorded(name):
                    raise CheckpointError(f"{label}: a manifest holds no values to cast")
                spec = replace(spec, dtype=dtype or spec.dtype)
            cast = spec.dtype if spec.floating else None
            read[identity] = Fingerprinted(spec, checkpoint.fingerprint(name, cast), name)
    made = Manifest({name: read[checkpoint.identity(name)] for name in specs}, contents.ignored)
    return made, sorted(further_models(selection))
