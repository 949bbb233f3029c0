"""The peft adapter at `model.lora.path`, from which a run takes its LoRA settings and their first values."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from launcher.config.schema.model import LoraConfig
from launcher.errors import Problem, RequestError, first_line
from launcher.models import hub
from launcher.models.adapter_names import (
    PEFT_CONFIG,
    PEFT_PREFIX,
    PEFT_WEIGHTS,
    STACKED,
    is_adapter,
    partner_of,
    peft_name,
    plain_name,
)
from launcher.shards import Box

_KEY = "model.lora.path"
_MERGE_IT = "merge it with peft's merge_and_unload(), save the result, and name that as model.path"
# Any other setting that is switched on may change what the adapter computes, as `use_dora` and `alpha_pattern` do.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "fan_in_fan_out", "bias", "modules_to_save"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("ensure_weight_tying", "inference_mode", "runtime_config", "megatron_core", "qalora_group_size", "eva_config"),
}
# The other ways to initialise an adapter change the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class StartingAdapter:
    def __init__(self, path: str) -> None:
        self._path, folder = path, _folder(path)
        self._file = folder / PEFT_WEIGHTS
        try:
            self._settings: dict[str, Any] = dict(json.loads((folder / PEFT_CONFIG).read_bytes()))
            with safe_open(self._file, "pt") as file:
                self._shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            raise self._refusal(f"cannot be read: {first_line(error)}", "save it again with peft") from error
        self._check_settings()
        self._keys: dict[str, str] = {}
        self._model_shapes: Mapping[str, tuple[int, ...]] = {}

    def settings(self, given: LoraConfig) -> LoraConfig:
        """`given`, with the adapter's rank and scale."""
        values = self._settings
        own = {"r": values["r"], "alpha": float(values["lora_alpha"]), "rslora": bool(values.get("use_rslora"))}
        for key, value in own.items():
            if getattr(given, key) not in (value, getattr(LoraConfig, key)):
                cause = f"is {getattr(given, key)}, and the adapter at {self._path} was trained with {value}"
                raise RequestError(Problem(f"model.lora.{key}", cause, "leave it out"))
        return replace(given, **own)

    def targets(self, allowed: Sequence[str]) -> list[str]:
        """Those of the modules and experts' weights that it adapts."""
        found = (re.match(r"(.*)\.lora_(embedding_)?[AB]\b", key) for key in self._shapes)
        modules = {re.sub(r"(\.base_layer)+$", "", one[1].removeprefix(PEFT_PREFIX)) for one in found if one}
        weights = self._settings.get("target_parameters") or ()
        return [
            name
            for name in allowed
            if name in modules or (name.rpartition(".")[0] in modules and _is_named(name, weights))
        ]

    def trained(self, model: nn.Module) -> list[str]:
        """The model's own parameters that were trained with it. Unasked, peft also saves an adapted embedding."""
        held = {plain_name(key).removeprefix(PEFT_PREFIX) for key in self._shapes}
        has_biases = self._settings.get("bias", "none") != "none"
        return [
            name
            for name, _ in model.named_parameters(remove_duplicate=False)
            if plain_name(name) in held and (self._is_copy(name) or (has_biases and name.endswith("bias")))
        ]

    def fit(self, shapes: Mapping[str, tuple[int, ...]], aliases: Mapping[str, str], stacked: Sequence[str]) -> None:
        """Find the place of each of its tensors in the model. `stacked` are the experts' weights that it adapts."""
        by_key = {peft_name(name, stacked): name for name in (*shapes, *aliases)}
        # The run may adapt a module that the adapter holds whole.
        by_key = {plain_name(key): name for key, name in by_key.items() if not is_adapter(name)} | by_key
        found: dict[str, list[str]] = defaultdict(list)
        for key, shape in self._shapes.items():
            if key not in by_key:
                cause = f"holds {key.removeprefix(PEFT_PREFIX)}, for which the model has no place"
                raise self._refusal(cause, f"name the model that it was trained on, or {_MERGE_IT}")
            name = aliases.get(by_key[key], by_key[key])
            if shape != (wanted := peft_shape(name, shapes[name])):
                cause = f"holds {name} as {list(shape)}, and the model needs {list(wanted)}"
                raise self._refusal(cause, "name the model that it was trained on, with the same model.config")
            found[name].append(key)
        for name, keys in found.items():
            if name in aliases.values():
                self._check_tie([name, *(alias for alias in aliases if aliases[alias] == name)], keys)
            if (other := partner_of(name)) and other not in found:
                raise self._refusal(f"holds {name} and not {other}", "save it again with peft")
        self._keys, self._model_shapes = {name: keys[0] for name, keys in found.items()}, shapes

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def values(self, name: str, box: Box) -> Tensor:
        values, shape = self._read(self._keys[name]), self._model_shapes[name]
        if name.endswith(STACKED.up):
            experts, outputs, rank = shape
            return values.view(outputs, rank, experts).permute(2, 0, 1)[box.slices]
        return values.view(shape)[box.slices]

    def notes(self, base: str | None, lora: LoraConfig, names: Collection[str], resumes: bool) -> Iterator[str]:
        """What the run does otherwise than the adapter's files say. `names` are the model's tensors."""
        if resumes:
            yield f"the adapter at {self._path} gives only its settings: the weights are the checkpoint's"
            return
        if (theirs := self._settings.get("base_model_name_or_path")) and theirs != base:
            yield f"the adapter at {self._path} says that it was trained on {theirs}, and model.path is {base}"
        if (dropout := self._settings.get("lora_dropout")) and dropout != lora.dropout:
            yield f"the adapter's dropout of {dropout} is not used: model.lora.dropout is {lora.dropout}"
        if new := [name for name in names if is_adapter(name) and name not in self]:
            yield f"{len(new) // 2} adapters are not at {self._path} and start anew, such as {new[0]}"

    def _check_settings(self) -> None:
        values = self._settings
        if values.get("peft_type") != "LORA":
            raise self._refusal(f"is of the type {values.get('peft_type')}, not LORA", _MERGE_IT)
        rank, alpha = values.get("r"), values.get("lora_alpha")
        if not (isinstance(rank, int) and isinstance(alpha, int | float) and rank > 0 and alpha > 0):
            raise self._refusal(f"has r={rank} and lora_alpha={alpha}", "save it again with peft")
        understood = set(_UNDERSTOOD)
        if values.get("init_lora_weights") in _PLAIN_STARTS:
            understood.add("init_lora_weights")
        if values.get("ensure_weight_tying") and any(".lora_embedding_" in key for key in self._shapes):
            cause = "has ensure_weight_tying=True, and a run trains the head's adapter apart from the embedding's"
            raise self._refusal(cause, f"set it to false in {PEFT_CONFIG}, which starts from the same logits")
        if others := [f"{key}={value}" for key, value in values.items() if value and key not in understood]:
            raise self._refusal(f"is more than plain LoRA: it has {', '.join(others)}", _MERGE_IT)
        if not any(".lora_" in key for key in self._shapes):
            raise self._refusal("holds no LoRA matrices", "save it again with peft")

    def _check_tie(self, names: list[str], keys: list[str]) -> None:
        """peft trains a copy of each of `modules_to_save`, which is not tied to anything unless it was told to be."""
        is_apart = any(map(self._is_copy, names)) and not self._settings.get("ensure_weight_tying")
        first = self._read(keys[0])
        if (is_apart and len(keys) < len(names)) or not all(first.equal(self._read(key)) for key in keys[1:]):
            cause = f"was trained with {' and '.join(map(plain_name, names))} apart, and the model ties them"
            raise self._refusal(cause, f"{_MERGE_IT}, with tie_word_embeddings=false in its config.json")

    def _is_copy(self, name: str) -> bool:
        modules = self._settings.get("modules_to_save") or ()
        return any(f".{module}." in f".{plain_name(name)}" for module in modules)

    def _read(self, key: str) -> Tensor:
        with safe_open(self._file, "pt") as file:
            return file.get_tensor(key)

    def _refusal(self, cause: str, fix: str) -> RequestError:
        return RequestError(Problem(_KEY, f"the adapter at {self._path} {cause}", fix))


def peft_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """peft holds the experts' adapters as [experts x rank, in] and [out, rank x experts]."""
    if name.endswith(STACKED.down):
        return (shape[0] * shape[1], shape[2])
    if name.endswith(STACKED.up):
        return (shape[1], shape[2] * shape[0])
    return shape


def _is_named(name: str, ends: Collection[str]) -> bool:
    return any(f".{name}".endswith(f".{end}") for end in ends)


def _folder(path: str) -> Path:
    folder = hub.cached_folder(path, None, (PEFT_WEIGHTS,))
    if folder is None:
        try:
            folder = Path(snapshot_download(path, allow_patterns=[PEFT_CONFIG, PEFT_WEIGHTS]))
        except Exception as error:  # The errors of the HTTP library differ between versions of the hub's client.
            cause = f"there is no folder {path}, and the hub does not give it: {first_line(error)}"
            fix = "name a folder or a hub id; a run that has a checkpoint can go on with the other model.lora keys"
            raise RequestError(Problem(_KEY, cause, fix)) from error
    for name in (PEFT_CONFIG, PEFT_WEIGHTS):
        if not (folder / name).is_file():
            fix = "name a folder that peft's save_pretrained or `launch export --format peft` wrote"
            raise RequestError(Problem(_KEY, f"{path} has no {name}", fix))
    return folder
