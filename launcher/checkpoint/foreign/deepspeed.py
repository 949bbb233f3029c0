"""Read a DeepSpeed ZeRO 1-3 checkpoint, without DeepSpeed. Tried on files of DeepSpeed 0.20."""

import re
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

from launcher.checkpoint.blobs import damaged, file_in, reading
from launcher.checkpoint.foreign.pickles import read_torch_file
from launcher.checkpoint.foreign.source import ForeignCheckpoint, common_step
from launcher.checkpoint.lazy import LazyTensor, concatenate
from launcher.checkpoint.manifest import WEIGHT, Key
from launcher.errors import Problem, RequestError

_OPTIMIZER_FILES = "*zero_pp_rank_*_optim_states.pt"
_MODEL_PARALLEL_FILES = ("*expert_*", "expp_*", "layer_*", "*mp_rank_01*")
Shapes = dict[str, Sequence[int]]


def detect(path: Path) -> Path | None:
    """The optimizer file of the first rank, in the folder of a tag or of the tag that `latest` names."""
    if (latest := path / "latest").is_file():
        with reading(latest):
            path = file_in(path, latest.read_text(errors="replace").strip(), latest)
        if not path.is_dir():
            raise damaged(latest, f"it names {path.name}, which is missing")
    found = next(path.glob(_OPTIMIZER_FILES), None)
    return found and _of_rank(found, 0)


def read(index: Path, weights_only: bool) -> ForeignCheckpoint:
    folder = index.parent
    other = [file for pattern in _MODEL_PARALLEL_FILES for file in folder.glob(pattern)]
    if other:
        cause = "it is also cut by tensor, pipeline or expert parallelism, in a way that only its model's code knows"
        raise RequestError(Problem(str(other[0]), cause, "convert it to a Hugging Face folder, and import that"))
    first = read_torch_file(index)["optimizer_state_dict"]
    counts = first["partition_count"]
    world = max(counts) if isinstance(counts, list) else counts
    ranks = [first, *(read_torch_file(_of_rank(index, rank))["optimizer_state_dict"] for rank in range(1, world))]
    stage_3 = "fp32_flat_groups" in first
    prefix = "zero_pp_rank_0_" if stage_3 else ""
    model_file = folder / f"{prefix}mp_rank_00_model_states.pt"
    model = read_torch_file(model_file)

    # slot -> rank -> that rank's part of each flat group
    masters = "fp32_flat_groups" if stage_3 else "single_partition_of_fp32_groups"
    slots = {WEIGHT: [rank[masters] for rank in ranks]}
    states = [] if weights_only else [_group_states(rank) for rank in ranks]
    if states and states[0]:
        for slot, value in states[0][0].items():
            if slot != "step" and isinstance(value, LazyTensor):
                slots[slot] = [[state[slot] for state in rank] for rank in states]

    tensors: dict[Key, LazyTensor] = {}
    for slot, partitions in slots.items():
        if stage_3:
            found = _partitioned_by_parameter(partitions, model["param_shapes"])
        else:
            found = _partitioned_by_group(partitions, model["param_shapes"], first.get("param_alignment_paddings"))
        tensors |= {Key(slot, name): tensor for name, tensor in found}
    aliases = dict(model.get("shared_params") or {})
    for name, tensor in _untrained(model_file, model, world if stage_3 else None):
        if name not in aliases:
            tensors.setdefault(Key(WEIGHT, name), tensor)
    source = ForeignCheckpoint("DeepSpeed ZeRO", tensors, aliases=aliases)
    if states:
        updates = model["global_steps"] - model.get("skipped_steps", 0)
        step = common_step(index, (state.get("step", updates) for state in states[0]))
        source.counters = {"step": model["global_steps"], "samples": model["global_samples"], "optimizer_step": step}
        if first.get("dynamic_loss_scale"):
            source.counters["loss_scale"] = first["loss_scaler"].state["cur_scale"]
    return source


def _of_rank(path: Path, rank: int) -> Path:
    return path.with_name(re.sub(r"zero_pp_rank_\d+", f"zero_pp_rank_{rank}", path.name))


def _group_states(rank: dict[str, Any]) -> list[dict[str, Any]]:
    saved = rank.get("base_optimizer_state") or rank.get("optimizer_state_dict") or []
    if isinstance(saved, list):
        return saved
    return [saved["state"][index] for index in sorted(saved["state"])]


def _partitioned_by_group(
    partitions: list[list[LazyTensor]], groups: list[Shapes], paddings: list[list[int]] | None
) -> Iterator[tuple[str, LazyTensor]]:
    """Stages 1 and 2 lay a group's parameters end to end, and give each rank a run of the whole."""
    for group, (shapes, runs) in enumerate(zip(groups, zip(*partitions, strict=True), strict=True)):
        flat, start = concatenate(runs, 0), 0
        for position, (name, shape) in enumerate(shapes.items()):
            yield name, _shaped(flat.narrow(0, range(start, start + prod(shape))), shape)
            start += prod(shape) + (paddings[group][position] if paddings else 0)
        if not 0 <= flat.numel - start < 2 * len(partitions):
            raise ValueError(f"group {group} holds {flat.numel} elements, and its parameters have {start}")


def _partitioned_by_parameter(
    partitions: list[list[LazyTensor]], groups: list[Shapes]
) -> Iterator[tuple[str, LazyTensor]]:
    """Stage 3 gives each rank an equal run of every parameter, and lays those end to end."""
    flats, start = [concatenate(runs, 0) for runs in partitions], 0
    for name, shape in (item for shapes in groups for item in shapes.items()):
        length = -(-prod(shape) // len(flats))
        yield name, _shaped(concatenate([flat.narrow(0, range(start, start + length)) for flat in flats], 0), shape)
        start += length
    if any(flat.numel != start for flat in flats):
        raise ValueError(f"a rank holds {flats[0].numel} elements, and its parameters have {start}")


def _untrained(model_file: Path, model: dict[str, Any], stage_3_world: int | None) -> Iterator[tuple[str, LazyTensor]]:
    """Buffers and frozen parameters, which have no master copy."""
    for name, tensor in (model["module"] or {}).items():
        if isinstance(tensor, LazyTensor) and (stage_3_world is None or name in model["buffer_names"]):
            yield name, tensor
    if stage_3_world and model.get("frozen_param_shapes"):
        ranks = [read_torch_file(_of_rank(model_file, rank))["frozen_param_fragments"] for rank in range(stage_3_world)]
        for name, shape in model["frozen_param_shapes"].items():
            yield name, _shaped(concatenate([rank[name] for rank in ranks], 0), shape)


def _shaped(flat: LazyTensor, shape: Sequence[int]) -> LazyTensor:
    parts = tuple(flat.narrow(0, range(prod(shape))).unflattened(shape))
    if sum(part.box.numel for part in parts) != prod(shape):
        raise ValueError(f"too few elements for the shape {list(shape)}")
    return LazyTensor(flat.dtype, tuple(shape), parts)
