"""Read a PaddlePaddle distributed checkpoint, without Paddle. Tried on files of PaddlePaddle 3.3.1."""

from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

from launcher.checkpoint.blobs import damaged, file_in
from launcher.checkpoint.dtypes import BY_NAME, ITEMSIZE
from launcher.checkpoint.foreign.pickles import read_arrays, read_pickle
from launcher.checkpoint.foreign.source import ForeignCheckpoint, assemble
from launcher.checkpoint.lazy import LazyTensor, Part
from launcher.checkpoint.manifest import WEIGHT, Key
from launcher.checkpoint.safetensors_file import is_safetensors, read_safetensors
from launcher.shards import Box


def detect(path: Path) -> Path | None:
    """Saves into one folder are numbered, and the last one counts."""
    numbered = [index for index in path.glob("*.metadata") if index.stem.isdecimal()]
    return max(numbered, key=lambda index: int(index.stem), default=None)


def read(index: Path, weights_only: bool) -> ForeignCheckpoint:
    metadata = read_pickle(index).state
    files = {(at.state["tensor_key"], _place(at.state)): name for at, name in metadata["storage_metadata"].items()}
    read_file = cache(_read_file)
    tensors = {}
    for name, records in metadata["state_dict_metadata"].items():
        shards = {_place(record.state): record.state for record in records}
        first = next(iter(shards.values()))
        dtype = BY_NAME[first["dtype"].replace("uint16", "bfloat16")]
        parts: list[Part] = []
        for place, shard in shards.items():
            path = file_in(index.parent, files[name, place], index)
            if name not in read_file(path):
                raise damaged(path, f"it lacks {name}, which {index.name} places there")
            parts += _parts(path, name, read_file(path)[name], shard, dtype)
        ends = [Box(tuple(shard["global_offset"]), tuple(shard["local_shape"])).end for shard in shards.values()]
        shape = first.get("global_shape") or [max(along) for along in zip(*ends, strict=True)]
        tensors[Key(WEIGHT, name)] = assemble(index, name, shape, dtype, parts)
    return ForeignCheckpoint("PaddlePaddle", tensors)


def _place(record: dict[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(record["global_offset"]), tuple(record.get("flattened_range") or ())


def _parts(path: Path, name: str, stored: LazyTensor, shard: dict[str, Any], dtype: str) -> list[Part]:
    (offset, flat), size = _place(shard), tuple(shard["local_shape"])
    fits = (stored.shape == (flat[1] - flat[0],) and flat[1] <= prod(size)) if flat else stored.shape == size
    # NumPy has no bf16 or fp8, so those are stored as integers of the same width.
    disguised = dtype.startswith(("BF", "F8")) and ITEMSIZE[dtype] == ITEMSIZE[stored.dtype]
    if not fits or (stored.dtype != dtype and not disguised):
        found = f"{stored.dtype}{list(stored.shape)}"
        raise damaged(path, f"its shard of {name} is {found}, which the metadata does not say")
    local = stored.unflattened(size, flat[0]) if flat else stored.parts
    return [replace(part, box=part.box.moved(offset), dtypes=(dtype,)) for part in local]


def _read_file(path: Path) -> dict[str, LazyTensor]:
    return read_safetensors(path) if is_safetensors(path) else read_arrays(path)
