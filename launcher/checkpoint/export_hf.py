"""Export a folder for `from_pretrained`, with the names that `save_pretrained` would give the tensors."""

import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from launcher.checkpoint.casting import cast_weights
from launcher.checkpoint.describe import listed
from launcher.checkpoint.dtypes import TORCH_NAME
from launcher.checkpoint.export_lora import merged_weights
from launcher.checkpoint.folders import Warn
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import Checkpoint
from launcher.checkpoint.safetensors_file import lay_out
from launcher.checkpoint.stream import Stream
from launcher.config.schema.model import ModelConfig
from launcher.errors import Problem, RequestError
from launcher.models.blueprint import Blueprint
from launcher.models.pretrained import saved_parts

_FILE_BYTES = 5 * 10**9


def export_hf(
    source: Checkpoint, folder: Path, dtype: str | None, tokenizer: str | None, stream: Stream, warn: Warn
) -> None:
    if not source.about.hf_config:
        warn(f"{source.path} was imported without a model, so the export has no config.json")
        _write_weights(folder, cast_weights(source.weights, dtype, source.about.cuts), stream)
        return
    model, scratch = source.about.config.get("model", {}), folder / "merged.tmp"
    weights = merged_weights(source, scratch, stream)
    tensors = cast_weights(weights, dtype, source.about.cuts)
    if model.get("trust_remote_code") and source.about.hf_config.get("auto_map"):
        _point_to_code(source.about.hf_config, model["path"], folder)
    elif not model.get("_target_"):
        blueprint = _blueprint(source, weights, folder)
        tensors = dict(_saved_tensors(cast_weights(weights, dtype, blueprint.cuts()), blueprint))
        config = blueprint.hf_config
        config.architectures = [type(blueprint.model).__name__]
        config.dtype = TORCH_NAME[max(tensors.values(), key=lambda tensor: tensor.numel).dtype]
        config.save_pretrained(folder)
    if not model.get("input_shape"):
        _save_tokenizer(tokenizer or source.about.tokenizer, folder, required=bool(tokenizer), warn=warn)
    _write_weights(folder, tensors, stream)
    scratch.unlink(missing_ok=True)


def _point_to_code(hf_config: dict[str, Any], origin: str, folder: Path) -> None:
    """An export runs no code that came with a model. It copies a folder's, and refers to a hub model's."""
    classes = hf_config["auto_map"]
    if Path(origin).is_dir():
        for file in Path(origin).glob("*.py"):
            shutil.copyfile(file, folder / file.name)
    else:
        classes = {kind: name if "--" in name else f"{origin}--{name}" for kind, name in classes.items()}
    (folder / "config.json").write_text(json.dumps(hf_config | {"auto_map": classes}, indent=2), encoding="utf-8")


def _blueprint(source: Checkpoint, weights: dict[str, LazyTensor], folder: Path) -> Blueprint:
    (folder / "config.json").write_text(json.dumps(source.about.hf_config), encoding="utf-8")
    blueprint = Blueprint(ModelConfig(path=str(folder)))
    stored = {name: tensor.shape for name, tensor in weights.items()}
    if odd := sorted({name for name, _ in stored.items() ^ blueprint.shapes.items()}):
        cause = f"the installed transformers builds this model with other tensors: {listed(odd)}"
        raise RequestError(Problem(str(source.path), cause, "use the version that saved it, or --format dcp"))
    return blueprint


def _saved_tensors(weights: dict[str, LazyTensor], blueprint: Blueprint) -> Iterator[tuple[str, LazyTensor]]:
    for name, parts in saved_parts(blueprint).items():
        if sum(part.box.numel for part in parts) != weights[name].numel or not parts:
            yield name, weights[name]
        else:
            yield from ((part.name, weights[name].window(part.box).rearranged(part.dims)) for part in parts)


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


def _save_tokenizer(name: str, folder: Path, required: bool, warn: Warn) -> None:
    """Also the generation settings that lie beside it, since they name the tokens that end a reply."""
    try:
        tokenizer = _byte_tokenizer() if name == "bytes" else _load_tokenizer(name)
    except Exception as error:  # Each backend has errors of its own, and `tokenizers` raises a bare Exception.
        cause = f"no tokenizer could be loaded from {name}: {str(error).strip().partition(chr(10))[0]}"
        if required:
            raise RequestError(Problem("--tokenizer", cause, "name a hub id or a folder")) from error
        warn(f"{cause if name else 'the model has no tokenizer'}; the export has none (--tokenizer adds one)")
        return
    tokenizer.save_pretrained(folder)
    if name != "bytes":
        with suppress(OSError, ValueError):
            GenerationConfig.from_pretrained(name).save_pretrained(folder)


def _load_tokenizer(name: str) -> Any:
    if not name or (Path(name).is_absolute() and not Path(name).is_dir()):
        raise FileNotFoundError("there is no such folder")
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # For a folder with a model alone, transformers makes up a tokenizer with an empty vocabulary.
    if not set(tokenizer.encode("a b", add_special_tokens=False)) - set(tokenizer.all_special_ids):
        raise FileNotFoundError("it has no tokenizer files")
    return tokenizer


def _byte_tokenizer() -> Any:
    backend = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=backend)
