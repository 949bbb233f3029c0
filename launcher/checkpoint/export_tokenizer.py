"""An export's tokenizer, with the chat template that was trained with and the tokens that were learnt as stops."""

import re
import shutil
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from launcher.checkpoint.export_files import (
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    matches,
    read_json,
    set_special_token,
    write_json,
)
from launcher.checkpoint.folders import Warn
from launcher.checkpoint.manifest import Metadata
from launcher.errors import Problem, RequestError, first_line
from launcher.models import hub

_GENERATION = "generation_config.json"


def byte_tokenizer() -> Any:
    backend = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def save_tokenizer(name: str, folder: Path, is_copied: bool, required: bool, warn: Warn) -> Any:
    """Returns the tokenizer, or None. If it `is_copied`, its files are in the folder already."""
    try:
        tokenizer = byte_tokenizer() if name == "bytes" else _load(name)
    except Exception as error:  # Each backend has errors of its own, and `tokenizers` raises a bare Exception.
        cause = f"no tokenizer could be loaded from {name}: {first_line(error)}"
        if required:
            raise RequestError(Problem("--tokenizer", cause, "name a hub id or a folder")) from error
        if not (is_copied and read_json(folder / TOKENIZER_CONFIG).get("auto_map")):
            warn(f"{cause if name else 'the model has no tokenizer'}; the export has none (--tokenizer adds one)")
        return None
    if not is_copied:
        tokenizer.save_pretrained(folder)
        _add_original_files(name, folder)
    _name_for_both_versions(folder)
    return tokenizer


def _load(name: str) -> Any:
    if not name or (Path(name).is_absolute() and not Path(name).is_dir()):
        raise FileNotFoundError("there is no such folder")
    tokenizer = AutoTokenizer.from_pretrained(_folder_of(name) or name, trust_remote_code=False)
    # For a folder with a model alone, transformers makes up a tokenizer with an empty vocabulary.
    if not set(tokenizer.encode("a b", add_special_tokens=False)) - set(tokenizer.all_special_ids):
        raise FileNotFoundError("it has no tokenizer files")
    return tokenizer


def _folder_of(name: str) -> Path | None:
    return None if name == "bytes" else hub.cached_folder(name, None, (TOKENIZER_CONFIG, "tokenizer.json"))


def _add_original_files(name: str, folder: Path) -> None:
    """Converters read files that `save_pretrained` no longer writes, such as tokenizer.model."""
    source = _folder_of(name)
    if source is None:
        return
    for file in source.iterdir():
        is_lacking = matches(file.name, TOKENIZER_FILES) and not (folder / file.name).exists()
        # The generation settings name this tokenizer's tokens.
        if file.is_file() and (is_lacking or file.name == _GENERATION):
            shutil.copyfile(file, folder / file.name)


def _name_for_both_versions(folder: Path) -> None:
    """transformers 4 fails on two things that transformers 5 writes."""
    settings = read_json(folder / TOKENIZER_CONFIG)
    changed = dict(settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        changed["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        changed["additional_special_tokens"] = changed.pop("extra_special_tokens")
    if changed != settings:
        write_json(folder / TOKENIZER_CONFIG, changed)


def chat_of(metadata: Metadata, warn: Warn) -> dict[str, Any]:
    """A checkpoint of the first release knows only where the template's file was."""
    data = metadata.config.get("data", {})
    file = data.get("chat_template")
    kinds = [part.get("kind", data.get("kind")) for part in data.get("mixture") or [data]]
    if metadata.chat or not file or "chat" not in kinds:
        return metadata.chat
    again = "train one more step with this version to record it"
    if not Path(file).expanduser().is_file():
        warn(f"the export lacks the chat template, since {file} is not here and the checkpoint has no copy; {again}")
        return {}
    warn(f"the chat template is {file} as it is now, and the checkpoint does not say which token ends a reply; {again}")
    return {"template": Path(file).expanduser().read_text(encoding="utf-8-sig"), "stop_token_ids": []}


def save_template(template: str, tokenizer: Any, folder: Path) -> None:
    """In the place of every template that came with the model, unless it is one of the tokenizer's own."""
    own = getattr(tokenizer, "chat_template", None)
    if template in (own.values() if isinstance(own, dict) else [own]):
        return
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    (folder / "chat_template.json").unlink(missing_ok=True)
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for name in (TOKENIZER_CONFIG, "processor_config.json"):
        if "chat_template" in (settings := read_json(folder / name)):
            write_json(folder / name, settings | {"chat_template": template})


def save_stops(stops: list[int], template: str, tokenizer: Any, folder: Path) -> None:
    """`generate` and vLLM read the generation settings. llama.cpp reads the tokenizer's settings and config.json."""
    config = read_json(folder / hub.CONFIG)
    text_config = config.get("text_config") or {}
    keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    defaults = {key: one[key] for one in (text_config, config) for key in keys if one.get(key) is not None}
    generation = read_json(folder / _GENERATION) or defaults
    known = generation.get("eos_token_id")
    if not isinstance(known, list):
        known = [] if known is None else [known]
    if set(stops) <= set(known):
        return
    # With this mark, transformers would make the settings anew from config.json.
    generation.pop("_from_model_config", None)
    write_json(folder / _GENERATION, generation | {"eos_token_id": list(dict.fromkeys([*stops, *known]))})
    if stops[0] in known:
        return
    if config:
        inner = {"text_config": text_config | {"eos_token_id": stops[0]}} if text_config else {}
        write_json(folder / hub.CONFIG, config | inner | {"eos_token_id": stops[0]})
    # A template that spells out `eos_token` would give other text.
    if tokenizer is not None and not re.search(r"\beos_token\b", template):
        set_special_token(folder, "eos_token", tokenizer.convert_ids_to_tokens(stops[0]))
