"""The entries of `data.mixture`, checked."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from launcher.config.keys import choose_from
from launcher.config.schema.data import DataConfig, SourceConfig
from launcher.errors import Problem, refuse

_SETTINGS = [field.name for field in fields(SourceConfig)]
_KINDS = ("text", "chat", "tokens")


def read_part(part: dict[str, Any], key: str, data: DataConfig) -> tuple[SourceConfig, float]:
    """An entry's source, which takes from `data` the settings that it leaves out, and its weight."""
    refuse(_problems(part, key))
    own: dict[str, Any] = {name: None if value is None else str(value) for name, value in part.items()}
    weight = float(own.pop("weight", 1))
    # A column of text is no use to an entry of chats.
    inherited = data if own.get("kind", data.kind) == data.kind else replace(data, column=None)
    return replace(inherited, **own), weight


def _problems(part: dict[str, Any], key: str) -> Iterator[Problem]:
    known = ["weight", *_SETTINGS]
    for name in part:
        if name not in known:
            yield Problem(f"{key}.{name}", "no such key", choose_from(str(name), known))
    if not part.get("path"):
        yield Problem(f"{key}.path", "is missing", "write each entry as {path: FILE, weight: NUMBER}")
    if (kind := part.get("kind", "text")) not in _KINDS:
        yield Problem(f"{key}.kind", f"cannot be {kind!r}", choose_from(str(kind), _KINDS))
    weight = part.get("weight", 1)
    if type(weight) not in (int, float) or not 0 <= weight < math.inf:
        yield Problem(f"{key}.weight", f"cannot be {weight!r}", "use a number, at least 0")
