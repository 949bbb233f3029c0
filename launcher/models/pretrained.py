"""Where the model's tensors lie in Hugging Face's safetensors files, and reading boxes of them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from launcher.errors import Problem, RequestError
from launcher.models.blueprint import Blueprint
from launcher.models.recipes import locate_view
from launcher.models.tuning import is_adapter, plain_name
from launcher.shards import Box

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_RANDOM_START = "or start from random weights with model.pretrained=false"


@dataclass(frozen=True)
class SavedPart:
    """A tensor in the files, which is `box` of one of the model's. `dims` gives the model's dim behind each of its."""

    name: str
    box: Box
    dims: tuple[int | None, ...]
    fused: tuple[Box, tuple[int, ...]] | None = None
    """If the saved tensor holds other tensors too: the box of it that this one fills, and its shape."""

    @property
    def shape(self) -> tuple[int, ...]:
        if self.fused:
            return self.fused[1]
        return tuple(1 if dim is None else self.box.size[dim] for dim in self.dims)

    def slices(self, box: Box) -> tuple[slice, ...]:
        """Where a box of the model's tensor, inside `self.box`, lies in the saved one."""
        inner = box.within(self.box)
        offset, size = (
            tuple(new if dim is None else values[dim] for dim in self.dims)
            for values, new in ((inner.offset, 0), (inner.size, 1))
        )
        return Box(offset, size).moved(self.fused[0].offset if self.fused else [0] * len(size)).slices

    def to_model(self, saved: Tensor, size: tuple[int, ...]) -> Tensor:
        """Values in the saved tensor's order of dims, as a box of `size` in the model's."""
        order = sorted(range(len(self.dims)), key=lambda index: self.dims[index] or 0)
        return saved.permute(order).reshape(size)


def saved_parts(blueprint: Blueprint, fused: bool = False) -> dict[str, list[SavedPart]]:
    """How `save_pretrained` stores each tensor: renamed, or one tensor for each expert and projection.

    A tensor that it stores as anything but boxes of itself has no parts. With `fused`, those may lie end to end with
    other tensors in one.
    """
    blanks = {name: torch.empty(shape, device="meta") for name, shape in blueprint.shapes.items()}
    saved = {plain_name(name): blank for name, blank in blanks.items() if not is_adapter(name)}
    views = _KeepViews()
    if isinstance(blueprint.model, PreTrainedModel):
        with views:
            saved = revert_weight_conversion(blueprint.model, saved)
    names = {id(blank): name for name, blank in blanks.items()}
    parts: dict[str, list[SavedPart]] = {name: [] for name in blanks}
    for saved_name, tensor in saved.items():
        for view, box in (fused and views.joined.get(tensor)) or [(tensor, None)]:
            name = names.get(id(view if view._base is None else view._base))
            if name and (place := locate_view(view, blanks[name])):
                parts[name].append(SavedPart(saved_name, *place, (box, tuple(tensor.shape)) if box else None))
    return parts


def fetch_weights(path: str) -> Path:
    """The folder that holds the safetensors files of a hub id or a folder, downloaded if need be."""
    if Path(path).is_dir():
        return Path(path)
    try:
        # Ranks must not each ask the hub: the check before launch has filled the cache.
        for name in (_SINGLE, _INDEX):
            cached = try_to_load_from_cache(path, name)
            if isinstance(cached, str) and all(file.is_file() for file in _weight_files(Path(cached).parent)):
                return Path(cached).parent
        return Path(snapshot_download(path, allow_patterns=["config.json", "model*.safetensors", _INDEX]))
    except Exception as error:
        cause = f"cannot fetch the weights of {path!r}: {str(error).strip().splitlines()[0]}"
        fix = f"name a folder or a hub id (for a gated model run `hf auth login`), {_RANDOM_START}"
        raise RequestError(Problem("model.path", cause, fix)) from error


class PretrainedWeights:
    """The weights at `path`, checked against the model's tensors."""

    def __init__(self, path: str, blueprint: Blueprint) -> None:
        if getattr(blueprint.hf_config, "quantization_config", None):
            cause = f"the weights at {path} are quantised, and would be read without their scales"
            raise RequestError(Problem("model.path", cause, f"use the model's bf16 weights, {_RANDOM_START}"))
        self._files: dict[str, Any] = {}
        for file in _weight_files(fetch_weights(path)):
            try:
                opened = safe_open(file, framework="pt")
            except (OSError, SafetensorError) as error:
                fix = f"save or download the model again, as safetensors, {_RANDOM_START}"
                raise RequestError(Problem(str(file), f"cannot read the weights: {error}", fix)) from error
            self._files |= dict.fromkeys(opened.keys(), opened)
        self._prefix = getattr(blueprint.model, "base_model_prefix", "") + "."
        self._parts: dict[str, list[SavedPart]] = {}
        faults = []
        for name, converted in saved_parts(blueprint, fused=True).items():
            shape = blueprint.shapes[name]
            names = [plain_name(name), *(alias for alias, stored in blueprint.aliases.items() if stored == name)]
            as_is = ([SavedPart(key, Box.whole(shape), tuple(range(len(shape))))] for key in names)
            parts = next(filter(None, map(self._find, (converted, *as_is))), [])
            self._parts[name] = parts
            if not parts and name not in blueprint.buffers and not is_adapter(name):
                faults.append(f"{name} is missing")
            for part in parts:
                if (found := tuple(self._files[part.name].get_slice(part.name).get_shape())) != part.shape:
                    faults.append(f"{part.name} is {list(found)} there and {list(part.shape)} in the model")
        if faults:
            more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
            cause = f"the weights at {path} do not fit the model: {'; '.join(faults[:3])}{more}"
            raise RequestError(Problem("model.config", cause, f"undo the changes to model.config, {_RANDOM_START}"))

    def __contains__(self, name: str) -> bool:
        return bool(self._parts[name])

    def read_into(self, name: str, box: Box, target: Tensor) -> None:
        """Fill `target` with `box` of the model's tensor `name`, reading nothing else."""
        for part in self._parts[name]:
            if common := part.box.intersect(box):
                file = self._files[part.name]
                saved = file.get_slice(part.name)[part.slices(common)] if part.dims else file.get_tensor(part.name)
                target[common.within(box).slices].copy_(part.to_model(saved, common.size))

    def _find(self, parts: list[SavedPart]) -> list[SavedPart]:
        # A base model was saved without the causal LM's prefix.
        for prefix in ("", self._prefix):
            if all(part.name.removeprefix(prefix) in self._files for part in parts):
                return [replace(part, name=part.name.removeprefix(prefix)) for part in parts]
        return []


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).is_file() or not (folder / _INDEX).is_file():
        return [folder / _SINGLE]
    try:
        return [
            folder / name for name in sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        ]
    except (ValueError, KeyError) as error:
        problem = Problem(str(folder / _INDEX), f"it is not an index of weights: {error}", "save the model again")
        raise RequestError(problem) from error


class _KeepViews(TorchFunctionMode):
    """Turns copies into views, so that each result still shows where it came from."""

    def __init__(self) -> None:
        super().__init__()
        self.joined: dict[Tensor, list[tuple[Tensor, Box | None]]] = {}
        """What each result of `torch.cat` was made of, and where in it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.contiguous, Tensor.clone, torch.clone):
            return args[0]
        result = func(*args, **kwargs or {})
        if func is torch.cat:
            dim = (args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)) % result.ndim
            edges = pairwise(accumulate((part.shape[dim] for part in args[0]), initial=0))
            boxes = (Box.whole(result.shape).along(dim, range(*edge)) for edge in edges)
            self.joined[result] = list(zip(args[0], boxes, strict=True))
        return result
