"""Export a folder for `from_pretrained`: the one that the run started from, with the trained tensors replaced."""

import json
from pathlib import Path
from typing import Any

from launcher.checkpoint.casting import cast_weights
from launcher.checkpoint.export_check import check_export
from launcher.checkpoint.export_files import copy_description, write_json
from launcher.checkpoint.export_model import ExportedModel
from launcher.checkpoint.export_options import ExportOptions
from launcher.checkpoint.export_padding import save_padding
from launcher.checkpoint.export_processor import copy_processor, save_settings
from launcher.checkpoint.export_source import BaseModelFolder, find_base
from launcher.checkpoint.export_tokenizer import chat_of, save_stops, save_template, save_tokenizer
from launcher.checkpoint.folders import Warn
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import Checkpoint, Metadata
from launcher.checkpoint.origin import origin_of
from launcher.checkpoint.safetensors_file import lay_out
from launcher.checkpoint.stream import Stream
from launcher.config import tasks
from launcher.models import hub

_FILE_BYTES = 5 * 10**9


def export_hf(checkpoint: Checkpoint, folder: Path, options: ExportOptions, stream: Stream, warn: Warn) -> list[str]:
    """Returns what there is to tell of the result."""
    metadata = checkpoint.metadata
    if not metadata.hf_config:
        warn(f"{checkpoint.path} was imported without a model, so the export has no config.json")
        _write_weights(folder, cast_weights(checkpoint.weights, options.dtype, metadata.cuts), stream)
        return ["Not checked: there is no model to load the tensors into"]
    base, scratch = find_base(metadata, options.source, warn), folder / "merged.tmp"
    model = ExportedModel(checkpoint, base, options.dtype, scratch, stream, warn)
    _write_weights(folder, model.tensors, stream)
    if model.config is not None:
        write_json(folder / hub.CONFIG, model.config)
    said = list(model.notes)
    run = metadata.config.get("model", {})
    if not run.get("input_shape") and run.get("task") != tasks.CUSTOM:
        said += _describe(metadata, base, folder, options.tokenizer, model.config is not None, warn)
    if not options.check:
        said.append("Not checked, as asked")
    elif model.blueprint is None:
        said.append("Not checked: loading the export would run code of the model's own")
    else:
        said.append(check_export(folder, model.blueprint, model.weights, options.most_memory))
    scratch.unlink(missing_ok=True)
    return said


def export_chat(metadata: Metadata, folder: Path, options: ExportOptions, warn: Warn) -> Any:
    """Write the tokenizer beside adapters, whose base model may have another chat template or none. Returns it."""
    origin, name = origin_of(metadata), metadata.tokenizer
    if origin and origin.path == name:
        name = options.source or str(hub.cached_folder(origin.path, origin.revision) or name)
    tokenizer = save_tokenizer(
        options.tokenizer or name, folder, is_copied=False, required=bool(options.tokenizer), warn=warn
    )
    copy_processor(options.tokenizer or name, folder)
    _save_inputs(metadata, tokenizer, folder, warn)
    return tokenizer


def _describe(
    metadata: Metadata, base: BaseModelFolder | None, folder: Path, named: str | None, is_hf: bool, warn: Warn
) -> list[str]:
    """Write all the files beside the weights and the config."""
    origin, name, left_out = origin_of(metadata), named or metadata.tokenizer, []
    is_the_sources = bool(base and not named and name in ("", base.origin.path, origin and origin.path))
    if base and is_the_sources:
        name = str(base.folder.resolve())
    if base and is_hf:
        left_out = copy_description(base.folder, folder, with_tokenizer=is_the_sources)
    copy_processor(name, folder)
    tokenizer = None
    if named or metadata.config.get("model", {}).get("task") != tasks.IMAGE_CLASSIFICATION:
        tokenizer = save_tokenizer(name, folder, is_the_sources and is_hf, required=bool(named), warn=warn)
    _save_inputs(metadata, tokenizer, folder, warn)
    said = [f"Left out of {base.origin.path}: {', '.join(left_out)}"] if base and left_out else []
    if is_hf and metadata.config.get("model", {}).get("task") == tasks.REWARD:
        said += save_padding(metadata, tokenizer, folder, warn)
    return said


def _save_inputs(metadata: Metadata, tokenizer: Any, folder: Path, warn: Warn) -> None:
    """Write the processor's settings, the chat template and the stop tokens that the run used."""
    data = metadata.config.get("data", {})
    if metadata.config.get("model", {}).get("task") not in tasks.TEXT_ONLY and not data.get("_target_"):
        save_settings(data.get("processor") or {}, folder, warn)
    chat = chat_of(metadata, warn)
    if chat:
        save_template(chat["template"], tokenizer, folder)
    if chat.get("stop_token_ids"):
        save_stops(chat["stop_token_ids"], chat["template"], tokenizer, folder)
    elif metadata.chat:
        warn("the replies that were learnt end in no special token, so nothing tells a server where to stop")


def _write_weights(folder: Path, tensors: dict[str, LazyTensor], stream: Stream) -> None:
    groups: list[list[str]] = [[]]
    room = _FILE_BYTES
    for name, tensor in tensors.items():
        if tensor.nbytes > room and groups[-1]:
            groups.append([])
            room = _FILE_BYTES
        groups[-1].append(name)
        room -= tensor.nbytes
    files = {f"model-{number:05}-of-{len(groups):05}.safetensors": names for number, names in enumerate(groups, 1)}
    if len(groups) == 1:
        files = {"model.safetensors": groups[0]}
    layouts = [
        (folder / file, lay_out({name: (tensors[name].dtype, tensors[name].shape) for name in names}))
        for file, names in files.items()
    ]
    stream.write_files(layouts, lambda _, name: tensors[name])
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, names in files.items() for name in names},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
