"""Put a model into a manifest, and lists of names into messages."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.checkpoint.manifest import Metadata
from launcher.config.schema.model import ModelConfig

if TYPE_CHECKING:
    from launcher.models.blueprint import Blueprint

_WRAPPERS = ("model", "transformer", "language_model", "layers", "h")


def describe_model(metadata: Metadata, blueprint: Blueprint, model: ModelConfig) -> Metadata:
    """`metadata`, with all that reshard and export need to know of the model."""
    tokenizer = model.tokenizer or model.path or ""
    if tokenizer not in ("", "bytes") and (folder := Path(tokenizer).expanduser()).is_dir():
        tokenizer = str(folder.resolve())
    config = metadata.config
    if "model" in config:
        config = config | {"model": config["model"] | {"lora": asdict(blueprint.lora)}}
    return replace(
        metadata,
        config=config,
        hf_config=architecture_of(blueprint),
        tokenizer=tokenizer,
        aliases=blueprint.aliases,
        cuts=blueprint.plan.cuts(),
    )


def architecture_of(blueprint: Blueprint) -> dict[str, Any]:
    return config_values(blueprint.hf_config)


def config_values(config: Any) -> dict[str, Any]:
    """What config.json would hold, defaults included."""
    return json.loads(config.to_json_string(use_diff=False))


def listed(items: Sequence[str], most: int = 20) -> str:
    """A single item as it is, and several on a line each."""
    if len(items) <= 1:
        return items[0]
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return "".join(f"\n    {item}" for item in (*items[:most], *more))


def some(names: list[str]) -> str:
    """The first three, on one line."""
    return "; ".join(names[:3]) + (f", and {len(names) - 3} more" if len(names) > 3 else "")


def parts_of(names: list[str]) -> str:
    """Many tensors in a few words."""
    return ", ".join(dict.fromkeys(map(_stem, names)))


def _stem(name: str) -> str:
    """Enough of a name to tell which part of a model it is in."""
    words = name.split(".")
    length = next((index for index, word in enumerate(words) if word not in _WRAPPERS), 0) + 1
    return name if len(words) <= length + 1 else ".".join([*words[:length], "*"])
