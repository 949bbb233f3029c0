"""Read a stock torch.distributed.checkpoint folder."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

from launcher.checkpoint.blobs import damaged, file_in
from launcher.checkpoint.foreign.pickles import read_pickle, read_torch_file
from launcher.checkpoint.foreign.source import ForeignCheckpoint, assemble, common_step
from launcher.checkpoint.lazy import LazyTensor, Part
from launcher.checkpoint.manifest import WEIGHT, Key
from launcher.checkpoint.safetensors_file import is_safetensors, read_safetensors
from launcher.errors import Problem, RequestError

_OPTIMIZER_STATE = re.compile(r"(?:.*?\.)??state\.(?P<name>.+)\.(?P<slot>\w+)")


def detect(path: Path) -> Path | None:
    return path / ".metadata" if (path / ".metadata").is_file() else None


def read(index: Path, weights_only: bool) -> ForeignCheckpoint:
    metadata = read_pickle(index).state
    stored = _read_tensors(index, metadata)
    paths = metadata.get("planner_data") or {}

    # A state dict's own names are the last step of each path, unless two dicts share names.
    state = {key: match for key in stored if (match := _OPTIMIZER_STATE.fullmatch(key))}
    short = {key: str(paths.get(key, [key])[-1]) for key in stored}
    known = {*short.values(), *stored}
    state = {key: match for key, match in state.items() if match["name"] in known or match["name"].isdigit()}
    names = {key: short[key] for key in stored if key not in state}
    if len(set(names.values())) < len(names):
        names = {key: key for key in names}
    tensors = {Key(WEIGHT, name): stored[key] for key, name in names.items()}
    source = ForeignCheckpoint("DCP", tensors)
    if others := metadata["state_dict_metadata"].keys() - stored.keys():
        source.notes.append(f"{len(others)} entries are not tensors, such as {min(others)}, and were left out")
    if weights_only or not state:
        return source

    steps = []
    for key, match in state.items():
        weight = tensors.get(Key(WEIGHT, match["name"]))
        if weight and match["slot"] == "step":
            steps.append(stored[key])
        elif weight and weight.shape == stored[key].shape:
            tensors[Key(match["slot"], match["name"])] = stored[key]
        else:
            # Such as state that is keyed by position. As a tensor of its own, it is listed as unmatched.
            tensors[Key(WEIGHT, key)] = stored[key]
    if not steps and any(key.slot == "exp_avg" for key in tensors):
        cause = "it holds Adam's moments and no `step` tensors, without which Adam cannot go on"
        raise RequestError(Problem(str(index), cause, "pass --weights-only"))
    step = common_step(index, steps)
    source.counters = {"step": step, "optimizer_step": step}
    return source


def _read_tensors(index: Path, metadata: dict[str, Any]) -> dict[str, LazyTensor]:
    entries = {key: entry.state for key, entry in metadata["state_dict_metadata"].items() if entry.state}
    in_safetensors = cache(read_safetensors)
    sizes = {(key, c.state["offsets"]): c.state["sizes"] for key, entry in entries.items() for c in entry["chunks"]}
    places = {(at.state["fqn"], at.state.get("offset")): place.state for at, place in metadata["storage_data"].items()}
    parts: dict[str, list[Part]] = defaultdict(list)
    for (key, offset), size in sizes.items():
        if 0 in size:
            continue
        place = places[key, offset]
        path = file_in(index.parent, place["relative_path"], index)
        if place.get("transform_descriptors"):
            raise ValueError(f"{key} is stored through {place['transform_descriptors']}")
        if is_safetensors(path, place["offset"]):
            chunk = in_safetensors(path, place["offset"])[key]
        else:
            chunk = read_torch_file(path, place["offset"], place["length"])
        if chunk.shape != size:
            raise damaged(path, f"a shard of {key} has the shape {list(chunk.shape)}, not {list(size)}")
        parts[key] += chunk.placed(offset)
    return {
        key: assemble(index, key, entry["size"], entry["properties"].state[0], parts[key])
        for key, entry in entries.items()
    }
