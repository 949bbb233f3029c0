"""Find a model's tensors among imported ones, under the model's own names or those that Hugging Face saves."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from launcher.checkpoint.compare import largest_difference
from launcher.checkpoint.lazy import LazyTensor, Part
from launcher.checkpoint.manifest import WEIGHT
from launcher.checkpoint.mapping import Slots, each_slot
from launcher.checkpoint.stream import Stream
from launcher.models.blueprint import Blueprint
from launcher.models.pretrained import SavedPart, saved_parts
from launcher.shards import Box

# Constants that older versions of transformers saved, and that the models now compute.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$", r"(^|\.)position_ids$")


@dataclass
class Match:
    tensors: dict[str, Slots] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    computed: list[str] = field(default_factory=list)


def match_model(blueprint: Blueprint, tensors: dict[str, Slots], fresh: Collection[str], stream: Stream) -> Match:
    match, used = Match(), set()
    prefix = blueprint.model.base_model_prefix + "."
    for name, saved in saved_parts(blueprint).items():
        shape = blueprint.shapes[name]
        names = [name, *(alias for alias, stored in blueprint.aliases.items() if stored == name)]
        ways = [*([SavedPart(key, Box.whole(shape), tuple(range(len(shape))))] for key in names), saved]
        ways += [[replace(part, name=part.name.removeprefix(prefix)) for part in parts] for parts in ways]
        found = [parts for parts in ways if parts and all(part.name in tensors for part in parts)]
        found = list({parts[0].name: parts for parts in found}.values())
        used |= {part.name for parts in found for part in parts}
        if name in fresh:
            continue
        if not found:
            match.missing.append(name)
            continue
        try:
            first, *copies = (
                each_slot([tensors[p.name] for p in parts], partial(_join, shape, parts)) for parts in found
            )
        except ValueError as error:
            match.misfits.append(f"{name}: {error}")
            continue
        match.tensors[name] = max([first, *copies], key=len)
        for parts, copy in zip(found[1:], copies, strict=True):
            if largest_difference(first[WEIGHT], copy[WEIGHT], stream):
                match.misfits.append(f"{parts[0].name} differs from {found[0][0].name}, and the model ties them")
    ignored = [*_COMPUTED, *(getattr(blueprint.model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    for name in sorted(tensors.keys() - used):
        (match.computed if any(re.search(pattern, name) for pattern in ignored) else match.unused).append(name)
    return match


def _join(shape: tuple[int, ...], parts: Sequence[SavedPart], tensors: Sequence[LazyTensor]) -> LazyTensor:
    placed: list[Part] = []
    for part, tensor in zip(parts, tensors, strict=True):
        if tensor.shape != part.shape:
            raise ValueError(f"{part.name} has the shape {list(tensor.shape)}, and the model needs {list(part.shape)}")
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"{part.name} is {tensor.dtype}, and {parts[0].name} is {tensors[0].dtype}")
        dims = [part.dims.index(dim) if dim in part.dims else None for dim in range(len(shape))]
        placed += tensor.rearranged(dims).placed(part.box.offset)
    return LazyTensor(tensors[0].dtype, shape, tuple(placed))
