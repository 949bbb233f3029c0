"""A URL is not a path. `Path` would make `s3://bucket` into a local folder, which is lost with its node."""

import os
import re
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from launcher.config.schema import Config
from launcher.errors import Problem, refuse

# The well-known schemes count with one slash too, as they are after a pass through `Path`.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://|(s3a?|gc?s|az|abfss?|hdfs|https?|hf):/")
_HUB_DATASET = "hf://datasets/"
_READ = "download it, and name the copy"
_MODEL = "use a hub id such as org/name, or download it and name the folder"
_FIXES = {
    "run.dir": "name a folder, and copy the checkpoints to the store with checkpoint.mirror=URL",
    "checkpoint.resume": "use checkpoint.mirror=URL, from which a run without checkpoints resumes; or download it",
    "data.cache_dir": "name a folder that every node sees",
    "data.path": _READ,
    "data.validation_path": _READ,
    "data.chat_template": _READ,
    "script": _READ,
    "model.path": _MODEL,
    "model.tokenizer": _MODEL,
    "model.lora.path": _MODEL,
    "objective.teacher": _MODEL,
}


def url_problems(key: str, value: object, fix: str = "name a local path") -> Iterator[Problem]:
    if not isinstance(value, str) or not _URL.match(value):
        return
    if value.startswith("file://"):
        fix = f"write {value.removeprefix('file://')}"
    yield Problem(key, f"{value} is a URL, and this needs a path on a mounted file system", fix)


def local_path(text: str) -> Path:
    """An argument of a command."""
    refuse(url_problems("command line", text, "name a local path, and copy it with the store's own tool"))
    return Path(text).expanduser()


def output_problems(key: str, value: object) -> Iterator[Problem]:
    """For a key that says where runs are written."""
    return url_problems(key, value, _FIXES["run.dir"])


def path_problems(config: Config) -> Iterator[Problem]:
    given: list[tuple[str, object, str]] = [(key, attrgetter(key)(config), fix) for key, fix in _FIXES.items()]
    given += [
        ("data.mixture", part.get(key), _READ) for part in config.data.mixture for key in ("path", "chat_template")
    ]
    if not config.data.cache_dir:
        given.append(("LAUNCHER_DATA_CACHE", os.environ.get("LAUNCHER_DATA_CACHE"), _FIXES["data.cache_dir"]))
    for key, value, fix in given:
        if fix != _READ or not str(value).startswith(_HUB_DATASET):
            yield from url_problems(key, value, fix)
