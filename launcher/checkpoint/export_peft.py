"""A LoRA run as peft stores one: its adapters, and every other tensor that is no longer the base model's."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.checkpoint.casting import cast_weights
from launcher.checkpoint.describe import some
from launcher.checkpoint.export_files import write_json
from launcher.checkpoint.export_hf import export_chat
from launcher.checkpoint.export_lora import lora_of, targets_in
from launcher.checkpoint.export_model import ExportedModel
from launcher.checkpoint.export_options import ExportOptions
from launcher.checkpoint.export_padding import save_adapter_padding
from launcher.checkpoint.export_source import NAME_IT, find_base
from launcher.checkpoint.folders import Warn
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import Checkpoint
from launcher.checkpoint.origin import origin_of
from launcher.checkpoint.safetensors_file import lay_out
from launcher.checkpoint.stream import Stream
from launcher.config import tasks
from launcher.errors import Problem, RequestError
from launcher.models.adapter_names import (
    OF_LINEAR,
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    STACKED,
    is_adapter,
    peft_name,
    plain_name,
)
from launcher.models.lora import Targets, lora_alpha, stacked_targets
from launcher.models.starting_adapter import peft_shape
from launcher.shards.model_plan import parents

_TASK_TYPES = {
    tasks.CAUSAL_LM: "CAUSAL_LM",
    tasks.REWARD: "SEQ_CLS",
    tasks.SEQUENCE_CLASSIFICATION: "SEQ_CLS",
    tasks.TOKEN_CLASSIFICATION: "TOKEN_CLS",
    tasks.SEQ2SEQ: "SEQ_2_SEQ_LM",
}


def export_peft(source: Checkpoint, folder: Path, options: ExportOptions, stream: Stream, warn: Warn) -> list[str]:
    """Returns what there is to tell of the result."""
    targets = targets_in(source)
    if not targets:
        raise RequestError(Problem("--format", f"{source.path} has no LoRA adapters", "use --format hf"))
    metadata, stacked = source.metadata, stacked_targets(targets)
    weights = cast_weights(source.weights, options.dtype, metadata.cuts)
    changed = _changed(source, folder, options.source, stream, warn)
    weights |= {alias: weights[name] for alias, name in metadata.aliases.items() if not is_adapter(alias)}
    others = [name for name in weights if metadata.aliases.get(name, name) in changed]
    copies = _modules_to_save(others, weights, targets)
    # peft wants all of a module that it keeps a copy of.
    tensors = {
        peft_name(name, stacked): _as_in_peft(name, tensor)
        for name, tensor in weights.items()
        if is_adapter(name) or name in others or name.rpartition(".")[0] in copies
    }
    layout = lay_out({name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()})
    stream.write_files([(folder / PEFT_WEIGHTS, layout)], lambda _, name: tensors[name])

    cuts, model, lora = metadata.cuts["tensors"], metadata.config["model"], lora_of(source)
    linears = [name for name, kind in targets.items() if kind is OF_LINEAR]
    settings = {
        "peft_type": "LORA",
        **_how_to_load(model),
        "base_model_name_or_path": model["path"],
        "revision": model.get("revision"),
        "r": lora.r,
        "lora_alpha": lora_alpha(lora),
        "use_rslora": lora.rslora,
        "lora_dropout": lora.dropout,
        "target_modules": [name for name in targets if name not in stacked],
        "target_parameters": stacked or None,
        "modules_to_save": copies or None,
        "fan_in_fan_out": any(cuts[name + OF_LINEAR.up].get("in_by_out") for name in linears),
    }
    write_json(folder / PEFT_CONFIG, settings)
    tokenizer = None if model.get("input_shape") else export_chat(metadata, folder, options, warn)
    said = [f"Beside the adapters it holds: {some([plain_name(name) for name in others])}"] if others else []
    if model.get("config") and not model.get("type"):
        said.append(f"Its base model needs the run's changes to the config: {model['config']}")
    if model.get("task") == tasks.REWARD and not model["_target_"]:
        said += save_adapter_padding(metadata, tokenizer, folder, warn)
    return said


def _changed(source: Checkpoint, folder: Path, named: str | None, stream: Stream, warn: Warn) -> set[str]:
    """A weight that is frozen now may have been trained before, in an adapter or a run that this one started from."""
    cuts = {name: cut for name, cut in source.metadata.cuts["tensors"].items() if not is_adapter(name)}
    base = find_base(source.metadata, named, warn=lambda _: None)
    if base and base.saved and (named or not base.has_changed()):
        tensors = {key: tensor for key, tensor in source.tensors.items() if not is_adapter(key.name)}
        plain = ExportedModel(replace(source, tensors=tensors), base, None, folder / "unused", stream, lambda _: None)
        if plain.as_in_source is not None:
            return {name for name in cuts if plain_name(name) not in plain.as_in_source}
    origin = origin_of(source.metadata)
    if origin and origin.has_weights:
        cause = f"{origin.path} no longer holds the weights that the run started from"
        warn(f"{cause}, so the frozen weights are taken to be the base model's, unchecked; {NAME_IT}")
    else:
        warn("the run did not load its base model from a folder or the hub, and the adapter fits only that model")
    return {name for name, cut in cuts.items() if cut.get("buffer") or not cut.get("frozen")}


def _modules_to_save(changed: Collection[str], names: Collection[str], targets: Targets) -> list[str]:
    """The modules that peft can keep a copy of. It loads any other tensor into the base model itself."""
    holders: dict[str, set[str]] = defaultdict(set)
    for name in names:
        for module in parents(name):
            holders[module].add(name.rpartition(".")[0])
    adapted = {name.rpartition(".")[0] if kind is STACKED else name for name, kind in targets.items()}
    return [
        module
        for module in dict.fromkeys(plain_name(name).rpartition(".")[0] for name in changed)
        if module not in adapted
        and holders.get(module) == {module}
        # peft takes a name to mean every module whose name ends so.
        and not any(other.endswith(f".{module}") for other in holders)
    ]


def _as_in_peft(name: str, tensor: LazyTensor) -> LazyTensor:
    shape = peft_shape(name, tensor.shape)
    return (tensor.rearranged((1, 2, 0)) if name.endswith(STACKED.up) else tensor).reshaped(shape)


def _how_to_load(model: dict[str, Any]) -> dict[str, Any]:
    """peft has a class for each of some tasks. For the others, `AutoPeftModel` is told which class builds the base."""
    task = model.get("task") or tasks.CAUSAL_LM
    if model["_target_"] or task == tasks.CUSTOM:
        return {"task_type": None}
    if task in _TASK_TYPES:
        return {"task_type": _TASK_TYPES[task]}
    auto_class = {"base_model_class": tasks.AUTO_CLASSES[task], "parent_library": "transformers"}
    return {"task_type": None, "auto_mapping": auto_class}
