"""Makes the manifest of a checkpoint, reading one block of one tensor at a time."""

from collections.abc import Hashable
from dataclasses import replace

from ddpwatch.checkpoints.checkpoint import open_checkpoint
from ddpwatch.checkpoints.errors import CheckpointError
from ddpwatch.checkpoints.manifest import Extras, Fingerprinted, Manifest
from ddpwatch.checkpoints.progress import ProgressBar
from ddpwatch.checkpoints.selection import further_models, with_saved_state
from ddpwatch.core.text import is_state


def manifest_of_file(
    path: str, dtype: str | None, key: str, bar: ProgressBar, *, state: bool
) -> tuple[Manifest, list[str]]:
    """Returns the manifest, and the keys of the further models that it leaves out."""
    checkpoint = open_checkpoint(path).under_key(key)
    if state:
        selection = with_saved_state(checkpoint.selection, checkpoint.optimizer_entries())
        checkpoint = checkpoint.with_selection(selection)
        if not any(map(is_state, checkpoint.names)):
            raise CheckpointError(
                f"{path}: holds no optimizer state under the names of its parameters. Where it "
                "only numbers them, call ddpwatch.manifest(model, optimizer) in the job"
            )
    tensors = {name: checkpoint[name] for name in checkpoint.names}
    # Reading the specs finds an unreadable tensor now, and not after minutes of work.
    bar.expect(sum(tensor.spec.numel for tensor in tensors.values()))
    read: dict[Hashable, Fingerprinted] = {}
    for name, tensor in tensors.items():
        with bar.task((spec := tensor.spec).numel):
            if tensor.identity in read:
                continue
            if dtype and dtype != spec.dtype and spec.floating and not is_state(name):
                if not tensor.has_values:
                    raise CheckpointError(f"{path}: a manifest holds no values to cast")
                spec = replace(spec, dtype=dtype)
            fingerprint = tensor.read_fingerprint(spec.dtype if spec.floating else None)
            read[tensor.identity] = Fingerprinted(spec, fingerprint, name)
    rows = {name: read[tensor.identity] for name, tensor in tensors.items()}
    # Only a fault is passed on: nothing here has shown that the files are as they were saved.
    extras = Extras(save=checkpoint.contents.save if checkpoint.saved_during else None)
    made = Manifest(rows, checkpoint.contents.ignored, extras=extras)
    return made, sorted(further_models(checkpoint.selection))
