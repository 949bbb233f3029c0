"""Read what `save_pretrained` wrote, or one file of weights."""

import json
from pathlib import Path

from launcher.checkpoint.blobs import damaged, file_in
from launcher.checkpoint.foreign.pickles import read_torch_file
from launcher.checkpoint.foreign.source import Source
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import WEIGHT, Key
from launcher.checkpoint.safetensors_file import read_safetensors

_INDEXES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def detect(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix in (".safetensors", ".bin", ".pt", ".pth") else None
    return next((path / name for name in _INDEXES if (path / name).is_file()), None)


def read(index: Path, weights_only: bool) -> Source:
    if index.suffix != ".json":
        tensors = _read_file(index)
    else:
        file_of = json.loads(index.read_bytes())["weight_map"]
        files = {name: _read_file(file_in(index.parent, name, index)) for name in sorted(set(file_of.values()))}
        for name, file in file_of.items():
            if name not in files[file]:
                raise damaged(index.parent / file, f"it lacks {name}, which {index.name} places there")
        tensors = {name: files[file][name] for name, file in file_of.items()}
    kind = "Hugging Face" if index.name in _INDEXES else "state dict"
    return Source(kind, {Key(WEIGHT, name): tensor for name, tensor in tensors.items()})


def _read_file(path: Path) -> dict[str, LazyTensor]:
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
