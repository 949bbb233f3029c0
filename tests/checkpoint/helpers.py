"""Make, read and damage checkpoints. Reading goes through the script in the docs, not through the product."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

from launcher.checkpoint import Key, Metadata
from launcher.checkpoint.manifest import ShardFile, chunks_of
from launcher.checkpoint.safetensors_file import read_safetensors
from launcher.checkpoint.stream import Stream
from launcher.cli.main import main
from launcher.shards import Box, even_ranges

DATA = Path(__file__).parents[1] / "data_files"
DOCS = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text()
_script = {}
exec(re.search(r"```python\n(.*?)```", DOCS, re.DOTALL)[1], _script)
rebuild = _script["rebuild"]


def launch(*argv):
    return main([str(word) for word in argv])


def manifest(folder):
    """With each tensor's `chunks` beside it, as in format 1."""
    document = json.loads((folder / "manifest.json").read_text())
    for entry in document["tensors"]:
        if "tiling" in entry:
            entry["chunks"] = document["tilings"][entry["tiling"]]
    return document


def tensors_of(folder):
    keys = (Key(entry["slot"], entry["name"]) for entry in manifest(folder)["tensors"])
    return {key: rebuild(folder, key.name, key.slot) for key in keys}


def weights_of(folder):
    return {key.name: tensor for key, tensor in tensors_of(folder).items() if key.slot == "weight"}


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def with_adam(weights):
    """Weights with made-up Adam state."""
    generator = torch.Generator().manual_seed(0)
    state = {Key("weight", name): tensor for name, tensor in weights.items()}
    for name, tensor in weights.items():
        for slot in ("exp_avg", "exp_avg_sq") if tensor.is_floating_point() else ():
            state[Key(slot, name)] = torch.rand(tensor.shape, generator=generator)
    return state


def sample_state():
    generator = torch.Generator().manual_seed(1)
    shapes = {"embed": (101, 8), "norm": (7,), "experts": (3, 5, 4), "scale": ()}
    weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return with_adam(weights | {"half": weights["embed"].bfloat16(), "count": torch.tensor([3, 4])})


def write_checkpoint(folder, state, metadata=None, ranks=2):
    """A checkpoint in which each tensor is cut along its last dim."""
    folder.mkdir(parents=True)
    scratch = folder / "scratch"
    save_file({"/".join(key): tensor.contiguous().clone() for key, tensor in state.items()}, scratch)
    tensors = {Key(*label.split("/", 1)): tensor for label, tensor in read_safetensors(scratch).items()}
    chunks = [[] for _ in range(ranks)]
    for key, tensor in tensors.items():
        whole, last = Box.whole(tensor.shape), len(tensor.shape) - 1
        cut = [whole.along(last, span) for span in even_ranges(tensor.shape[-1], ranks)] if tensor.shape else [whole]
        for rank, box in enumerate(cut):
            chunks[rank] += chunks_of(key, tensor.dtype, box)
    files = [ShardFile(rank, mine) for rank, mine in enumerate(chunks)]
    Stream().write_checkpoint(folder, metadata or Metadata(counters={"step": 7}), tensors, files)
    scratch.unlink()
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def flip(path, at=-5):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])
