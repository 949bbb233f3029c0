"""A config is never changed once it is composed. These make another one, and say how it differs."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from launcher.config.schema import Config


def changed(config: Config, values: dict[str, Any]) -> Config:
    """A copy of the config with keys such as `train.steps` set."""
    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in values.items():
        section, _, name = key.partition(".")
        sections[section][name] = value
    return replace(config, **{name: _with(getattr(config, name), keys) for name, keys in sections.items()})


def _with(section: Any, values: dict[str, Any]) -> Any:
    """A section that is a dict, as `plugins` is, takes dotted keys of any depth."""
    if not isinstance(section, dict):
        return replace(section, **values)
    for key, value in values.items():
        name, _, rest = key.partition(".")
        section = section | {name: _with(section.get(name) or {}, {rest: value}) if rest else value}
    return section


def as_overrides(values: dict[str, Any]) -> list[str]:
    return [f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in values.items()]


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values under dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def value_of(config: Config, key: str) -> Any:
    section, _, name = key.partition(".")
    return getattr(getattr(config, section), name)
