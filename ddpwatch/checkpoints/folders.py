"""Which file in a folder is the checkpoint, and which files an index may point to."""

import re
from pathlib import Path, PureWindowsPath

from ddpwatch.checkpoints.errors import Unusable

METADATA = ".metadata"

# In the order in which transformers, diffusers and peft look for them.
_USUAL_NAMES = (
    METADATA,
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# What trainers save beside the weights, and the "._" twins that macOS adds to copied files.
_NO_WEIGHTS = ("optimizer", "scheduler", "scaler", "sampler", "rng_state", "training_args", "._")
_MAX_TAG = 255
_RANK_PIECE = re.compile(r"shard-\d+-model-")


def names_in(folder: Path) -> list[str]:
    return sorted(p.name for p in folder.iterdir() if not p.name.startswith(_NO_WEIGHTS))


def usual_file(folder: Path, names: list[str]) -> Path | None:
    return next((folder / name for name in _USUAL_NAMES if name in names), None)


def latest_folder(folder: Path, names: list[str]) -> Path | None:
    """DeepSpeed saves into a folder for each step, and names the last in a file."""
    if "latest" not in names or not (folder / "latest").is_file():
        return None
    tag = (folder / "latest").read_bytes()[:_MAX_TAG].decode("utf-8-sig", "replace").strip()
    return listed_file(folder, tag) if tag.strip("./") else None


def weight_files(names: list[str]) -> list[str]:
    return [name for name in names if name.endswith(_SUFFIXES)]


def only_file(folder: Path, names: list[str]) -> Path:
    if any(name.endswith(".distcp") for name in names):
        raise Unusable(_why_no_metadata(names))
    candidates = [name for name in names if name.endswith(".index.json")] or weight_files(names)
    if len(candidates) == 1:
        if "-of-" in candidates[0] and "-of-00001" not in candidates[0]:
            raise Unusable(f"holds the shard {candidates[0]}, but not the others or their index")
        return folder / candidates[0]
    if any(map(_RANK_PIECE.match, candidates)):
        raise Unusable(
            "holds each rank's pieces of the tensors; join them with torch's "
            "HuggingFaceStorageWriter(..., enable_consolidation=True)"
        )
    if candidates:
        raise Unusable(f"holds several checkpoints and no index ({_some(candidates)}); name one")
    if inner := [name for name in names if (folder / name).is_dir() and name[0] != "."]:
        raise Unusable(f"holds no weights itself; name one of its folders ({_some(inner)})")
    raise Unusable("a folder with no weights in it")


def _why_no_metadata(names: list[str]) -> str:
    if per_rank := [name for name in names if name.endswith(METADATA)]:
        return (
            "a distributed checkpoint saved with use_collectives=False, which has no index of "
            f"the whole model; name one rank's ({_some(per_rank)})"
        )
    return (
        f"a distributed checkpoint without its {METADATA} file: "
        "the save did not finish, or a copy left out hidden files"
    )


def listed_file(folder: Path, relative: str) -> Path:
    """Judges the text of the path and follows links: the Hugging Face cache is made of links."""
    # Windows' rules know both separators and drive letters, so they are the stricter ones.
    parsed = PureWindowsPath(relative)
    if parsed.anchor or ".." in parsed.parts:
        raise Unusable(f"lists {relative}, which is outside its folder")
    if not (folder / relative).exists():
        raise Unusable(f"lists {relative}, which is missing")
    return folder / relative


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
