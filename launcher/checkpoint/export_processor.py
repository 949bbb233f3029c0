"""An export's processor, which treats an image, a recording or a text as training did."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.checkpoint.export_files import TOKENIZER_CONFIG, read_json, write_json
from launcher.checkpoint.folders import Warn
from launcher.errors import first_line
from launcher.models import hub
from launcher.models.processors import PROCESSOR_FILES, load_processor, parts_of, settings_of

_JOINT = "processor_config.json"
_FILES = {"tokenizer": TOKENIZER_CONFIG, "processor": _JOINT}


def copy_processor(name: str, folder: Path) -> None:
    """That of the hub id or folder `name`, if it has one, in the place of the model's own."""
    source = hub.cached_folder(name, None, PROCESSOR_FILES) if name not in ("", "bytes") else None
    if source is None or not _has_processor(source):
        return
    for file in PROCESSOR_FILES:
        (folder / file).unlink(missing_ok=True)
        if (source / file).is_file():
            shutil.copyfile(source / file, folder / file)


def _has_processor(folder: Path) -> bool:
    return any((folder / file).is_file() for file in PROCESSOR_FILES)


def save_settings(settings: Mapping[str, Any], folder: Path, warn: Warn) -> None:
    """Each of `data.processor`, into the file of each part that has such a setting."""
    if not settings:
        return
    try:
        parts = parts_of(load_processor(folder, "AutoProcessor", {}, trusted=False))
    except Exception as error:  # Each backend has errors of its own.
        warn(f"the export's processor does not load ({first_line(error)}), so pass it {dict(settings)} yourself")
        return
    for name, part in parts.items():
        if not (own := {key: value for key, value in settings.items() if key in settings_of(part)}):
            continue
        # transformers 5 keeps the parts' settings in the processor's file, and transformers 4 in one of their own.
        if isinstance((joint := read_json(folder / _JOINT)).get(name), dict):
            write_json(folder / _JOINT, joint | {name: joint[name] | own})
        file = folder / _FILES.get(name, "preprocessor_config.json")
        if file.is_file() or name == "processor":
            write_json(file, read_json(file) | own)
