"""The files that describe a model, copied from its source folder into an export."""

import json
import shutil
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from launcher.errors import Problem, RequestError
from launcher.models import hub

TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = (
    *("tokenizer*", "*.model", "*.tiktoken", "vocab*", "merges.txt", "*_tokens*.json", "tekken.json"),
    *("chat_template*", "additional_chat_templates"),
)
# These describe how the source was quantised or trained, which is no longer true of the export.
_OUTDATED = ("*quant*config.json", "recipe.yaml", "trainer_state.json", "*_results.json", "events.out.tfevents.*")
_MOST_BYTES = 200 << 20


def matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def copy_description(source: Path, folder: Path, with_tokenizer: bool) -> list[str]:
    """Returns the names of what is left out, apart from the files that the export has its own of."""
    replaced = {hub.CONFIG, *hub.WEIGHT_FILES, *hub.weight_files(source)}
    left_out = []
    for path in sorted(source.iterdir()):
        name = path.name
        if name.startswith(".") or name in replaced or name == "__pycache__":
            continue
        if not with_tokenizer and matches(name, TOKENIZER_FILES):
            continue
        is_wanted = not matches(name, (*hub.WEIGHT_PATTERNS, *_OUTDATED))
        if path.is_dir() and (name == "additional_chat_templates" or (path / "__init__.py").is_file()):
            shutil.copytree(path, folder / name, copy_function=shutil.copyfile)
        elif path.is_file() and is_wanted and path.stat().st_size <= _MOST_BYTES:
            shutil.copyfile(path, folder / name)
        else:
            left_out.append(f"{name}/" if path.is_dir() else name)
    return left_out


def read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        # The file is a copy in a folder that is about to be removed, so its path would not help.
        fix = "restore it in the folder of the model or its tokenizer"
        raise RequestError(Problem(file.name, f"it cannot be read as JSON: {error}", fix)) from error


def write_json(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def set_special_token(folder: Path, role: str, token: str) -> None:
    """Name the token for a `role` such as `eos_token` in each of the tokenizer's files that lists them."""
    write_json(folder / TOKENIZER_CONFIG, read_json(folder / TOKENIZER_CONFIG) | {role: token})
    if (file := folder / "special_tokens_map.json").is_file():
        write_json(file, read_json(file) | {role: token})
