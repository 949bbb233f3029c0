"""The entries of `data.mixture`."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from launcher.config.keys import choose_from
from launcher.config.schema.data import DataConfig, SourceConfig
from launcher.data.sources import CHAT_KEYS
from launcher.errors import Problem, refuse

KeyedSource = tuple[SourceConfig, str]
"""With the config key of its path."""

_SETTINGS = [field.name for field in fields(SourceConfig)]
_CHOICES = {field.name: field.metadata["choices"] for field in fields(SourceConfig) if "choices" in field.metadata}
_NOT_TEXT = {"columns": (dict, "write it as {prompt: COLUMN}"), "csv_quotes": (bool, "use true or false")}


def training_sources(data: DataConfig) -> list[KeyedSource]:
    """Those that have a weight, for an objective that takes no pairs."""
    if not data.mixture:
        return [(data, "data.path")]
    keys = [f"data.mixture[{number}]" for number in range(len(data.mixture))]
    entries = [read_entry(part, key, data, paired=False) for part, key in zip(data.mixture, keys, strict=True)]
    return [(source, f"{key}.path") for (source, weight), key in zip(entries, keys, strict=True) if weight]


def read_entry(part: dict[str, Any], key: str, data: DataConfig, paired: bool) -> tuple[SourceConfig, float]:
    """An entry's source, which takes from `data` the settings that it leaves out, and its weight."""
    refuse(_entry_problems(part, key))
    own: dict[str, Any] = {
        name: value if name in _NOT_TEXT or value is None else str(value) for name, value in part.items()
    }
    weight = float(own.pop("weight", 1))
    kind = own.get("kind", data.kind)
    # A column of text is no use to an entry of chats, nor is a chat template to an entry of text.
    if kind != data.kind or own.keys() & {"column", "columns"}:
        data = replace(data, column=None, columns={})
    if kind == "tokens" or (kind == "text" and not paired):
        data = replace(data, **{name: getattr(SourceConfig, name) for name in CHAT_KEYS})
    return replace(data, **own), weight


def _entry_problems(part: dict[str, Any], key: str) -> Iterator[Problem]:
    known = ["weight", *_SETTINGS]
    for name in part:
        if name not in known:
            yield Problem(f"{key}.{name}", "no such key", choose_from(str(name), known))
    if not part.get("path"):
        yield Problem(f"{key}.path", "is missing", "write each entry as {path: FILE, weight: NUMBER}")
    for name, value in part.items():
        if name in _CHOICES and value not in _CHOICES[name]:
            yield Problem(f"{key}.{name}", f"cannot be {value!r}", choose_from(str(value), _CHOICES[name]))
        elif name in _NOT_TEXT and not isinstance(value, _NOT_TEXT[name][0]):
            yield Problem(f"{key}.{name}", f"cannot be {value!r}", _NOT_TEXT[name][1])
        elif name in ("split", "chat_date") and value is None:
            yield Problem(f"{key}.{name}", "cannot be null", "leave it out")
    weight = part.get("weight", 1)
    if type(weight) not in (int, float) or not 0 <= weight < math.inf:
        yield Problem(f"{key}.weight", f"cannot be {weight!r}", "use a number, at least 0")
