"""Read what `save_pretrained` wrote, or one file of weights."""

import json
from pathlib import Path

from launcher.checkpoint.blobs import damaged, file_in
from launcher.checkpoint.foreign.pickles import read_torch_file
from launcher.checkpoint.foreign.source import ForeignCheckpoint
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import WEIGHT, Key
from launcher.checkpoint.safetensors_file import read_safetensors

PUBLISHED = "Hugging Face"
_INDEXES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def detect(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix in (".safetensors", ".bin", ".pt", ".pth") else None
    return next((path / name for name in _INDEXES if (path / name).is_file()), None)


def read(index: Path, weights_only: bool) -> ForeignCheckpoint:
    if index.suffix != ".json":
        tensors = read_file(index)
    else:
        file_of = json.loads(index.read_bytes())["weight_map"]
        files = {name: read_file(file_in(index.parent, name, index)) for name in sorted(set(file_of.values()))}
        for name, file in file_of.items():
            if name not in files[file]:
                raise damaged(index.parent / file, f"it lacks {name}, which {index.name} places there")
        tensors = {name: files[file][name] for name, file in file_of.items()}
    source = ForeignCheckpoint(PUBLISHED if index.name in _INDEXES else "state dict", {})
    if source.kind == PUBLISHED and (index.parent / "config.json").is_file():
        # Imported here because this loads torch, which a source without a config.json does not need.
        from launcher.checkpoint.published.quantised import dequantised
        from launcher.models.hub import stored_config

        source.config = stored_config(index.parent)
        tensors, source.notes = dequantised(index.parent, source.config, tensors)
    source.tensors = {Key(WEIGHT, name): tensor for name, tensor in tensors.items()}
    return source


def read_file(path: Path) -> dict[str, LazyTensor]:
    if path.suffix == ".safetensors":
        return read_safetensors(path)
    return _flattened(read_torch_file(path))


def _flattened(tree: dict[object, object], prefix: str = "") -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            tensors |= _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, LazyTensor):
            tensors[f"{prefix}{name}"] = value
    return tensors
