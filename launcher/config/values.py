"""A tree of plain values -> `Config`, with every wrong key and value reported, not only the first."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from types import NoneType
from typing import Any, get_args, get_origin

from launcher.config.keys import SchemaKey, canonical, children, choose_from, schema_keys, unknown_key
from launcher.config.limits import above_limit
from launcher.config.schema import Config
from launcher.config.schema.nccl import NcclSettings
from launcher.errors import Problem, RequestError, collect

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
_PLURALS = {int: "whole numbers", float: "numbers", str: "texts", dict: "mappings", list: "lists"}
_BOUNDS = {"least": "at least", "above": "above", "most": "at most"}


def build_config(tree: Mapping[Any, Any], problems: list[Problem]) -> Config:
    """The config that `tree` describes. A key that is wrong adds to `problems` and keeps its default."""
    config = Config()
    for key, value in _entries(tree, "", problems):
        with collect(problems):
            _assign(config, key, _checked(key, value))
    return config


def describe(key: SchemaKey) -> str:
    """The values that a key takes, in words."""
    limits = key.field.metadata
    if "choices" in limits:
        return ", ".join(_spelt(limits["choices"]))
    if "words" in limits:
        return f"true, false, {', '.join(limits['words'])}, or a whole number"
    hint = key.types[0]
    if get_origin(hint) is list:
        (item,) = get_args(hint)
        words = f"a list of {_PLURALS[get_origin(item) or item]}"
    else:
        words = _TYPE_NAMES[get_origin(hint) or hint]
    bounds = " and ".join(f"{said} {limits[bound]}" for bound, said in _BOUNDS.items() if limits.get(bound) is not None)
    if bounds:
        words += f", {bounds}"
    if _takes_auto(key):
        words += ", or auto"
    if NoneType in key.types:
        words += ", or null"
    return words


def _entries(tree: Mapping[Any, Any], prefix: str, problems: list[Problem]) -> Iterator[tuple[SchemaKey, Any]]:
    for leaf, value in tree.items():
        name = canonical(f"{prefix}{leaf}")
        if name in schema_keys():
            yield schema_keys()[name], value
        elif isinstance(value, Mapping) and (value or children(name)):
            yield from _entries(value, f"{name}.", problems)
        elif not children(name):
            problems.append(unknown_key(name))
        elif value is not None:
            fix = f"set the keys under it: {', '.join(children(name))}"
            problems.append(Problem(name, f"is a section, and cannot be {value!r}", fix))


def _assign(config: Config, key: SchemaKey, value: Any) -> None:
    *sections, leaf = key.name.split(".")
    if key.section is not NcclSettings:
        setattr(reduce(getattr, sections, config), leaf, value)
    elif value is not None:
        setattr(config.nccl.setdefault(sections[1], NcclSettings()), leaf, value)


def _checked(key: SchemaKey, given: Any) -> Any:
    if (given is None and NoneType in key.types) or (given == "auto" and _takes_auto(key)):
        return given
    if key.section is NcclSettings and given in (-1, ""):  # PaddlePaddle's way to leave a setting out.
        return None
    limits = key.field.metadata
    with suppress(ValueError, OverflowError):
        value = _switch_or_count(given, limits["words"]) if "words" in limits else _convert(given, key.types[0])
        if limits.get("limit") and value > limits["limit"]:
            raise RequestError(above_limit(key.name, value, limits["limit"]))
        if _within(value, limits):
            return value
    fix = f"use {describe(key)}"
    if key.is_free:
        fix += f", as in {key.name}.NAME={'NUMBER' if get_args(key.types[0])[1] is float else 'VALUE'}"
    if "choices" in limits:
        fix = choose_from(str(given), _spelt(limits["choices"]))
    raise RequestError(Problem(key.name, f"cannot be {'null' if given is None else repr(given)}", fix))


def _spelt(choices: tuple[Any, ...]) -> list[str]:
    return ["null" if choice is None else str(choice) for choice in choices]


def _takes_auto(key: SchemaKey) -> bool:
    return str in key.types and not key.is_text and "words" not in key.field.metadata


def _switch_or_count(value: Any, words: tuple[str, ...]) -> Any:
    if value in words:
        return value
    return int(value) if str(value).isdigit() else _convert(value, bool)


def _convert(value: Any, hint: Any) -> Any:
    container = get_origin(hint)
    if container is list and isinstance(value, list | tuple):
        return [_convert(item, get_args(hint)[0]) for item in value]
    if container is dict and (value is None or isinstance(value, Mapping)):
        return {name: _convert(item, get_args(hint)[1]) for name, item in (value or {}).items()}
    if hint is Any:
        return value
    if hint is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if type(value) in (str, int, float):
        if hint is str and value != "":
            return str(value)
        if hint is float and math.isfinite(float(value)):
            return float(value)
        if hint is int and float(value).is_integer():  # `1e4` steps is a whole number.
            return int(value) if str(value).isdigit() else int(float(value))
    raise ValueError(value)


def _within(value: Any, limits: Mapping[str, Any]) -> bool:
    least, above, most = (limits.get(bound) for bound in _BOUNDS)
    return (
        value in limits.get("choices", [value])
        and (least is None or value >= least)
        and (above is None or value > above)
        and (most is None or value <= most)
    )
