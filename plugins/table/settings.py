"""The keys under `plugins.table`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

from launcher import Config, Problem
from launcher.toolkit import RequestError, choose_from

KEY = "plugins.table"
OPTIMIZERS = ("sgd", "adagrad", "adam")


@dataclass(frozen=True)
class TableSettings:
    """docs/tables.md says what each means."""

    optimizer: str
    host: bool
    any_ids: tuple[str, ...] = ()
    admit_after: int = 1
    admit_probability: float = 1.0
    evict_every: int = 100
    decay: float = 1.0
    click_weight: float = 1.0
    min_score: float = 0.0
    max_age: int | None = None

    @property
    def sweeps(self) -> bool:
        """Whether a pass over all rows, every `evict_every` steps, can change any."""
        return self.decay < 1 or self.min_score > 0 or self.max_age is not None


def _is_count(value: Any) -> bool:
    return type(value) is int and 1 <= value < 2**24


def _is_share(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= 1


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < inf


def _is_patterns(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(one, str) for one in value)


_COUNT = (_is_count, f"give a whole number from 1 to {2**24 - 1:,}")
_SHARE = (_is_share, "give a number above 0 and at most 1")
_AMOUNT = (_is_amount, "give a number from 0 up")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "optimizer": (lambda value: value in OPTIMIZERS, f"use one of {', '.join(OPTIMIZERS)}"),
    "host": (lambda value: isinstance(value, bool), "give true or false"),
    "any_ids": (_is_patterns, "give a list of patterns for the tables' names, such as [users,items]"),
    "admit_after": _COUNT,
    "admit_probability": _SHARE,
    "evict_every": _COUNT,
    "decay": _SHARE,
    "click_weight": _AMOUNT,
    "min_score": _AMOUNT,
    "max_age": _COUNT,
}
_OF_ALL_TABLES = ("optimizer", "host", "any_ids")


def given_settings(config: Config) -> dict[str, Any]:
    """A key that is null has its default."""
    return {key: value for key, value in (config.plugins.get("table") or {}).items() if value is not None}


def settings_problems(config: Config) -> Iterator[Problem]:
    if not isinstance(config.plugins.get("table") or {}, dict):
        yield Problem(KEY, f"cannot be {config.plugins['table']!r}", f"set its keys, as in {KEY}.optimizer=adagrad")
        return
    given = given_settings(config)
    for key, value in given.items():
        if key not in _RULES:
            yield Problem(f"{KEY}.{key}", "there is no such key", choose_from(key, list(_RULES)))
        elif not _RULES[key][0](value):
            yield Problem(f"{KEY}.{key}", f"cannot be {value!r}", _RULES[key][1])
        elif key not in _OF_ALL_TABLES and not given.get("any_ids"):
            cause = "it is for tables that admit and evict ids, and none does"
            yield Problem(f"{KEY}.{key}", cause, f"name those with {KEY}.any_ids=[NAME]")
    if given.get("admit_after", 1) != 1 and given.get("admit_probability", 1) != 1:
        yield Problem(f"{KEY}.admit_probability", "admit_after already says when an id is admitted", "set only one")
    if "evict_every" in given and not given.keys() & {"decay", "min_score", "max_age"}:
        yield Problem(f"{KEY}.evict_every", "nothing decays or is evicted", "also set decay, min_score or max_age")
    if "click_weight" in given and "min_score" not in given:
        yield Problem(f"{KEY}.click_weight", "no row is evicted by its score", f"also set {KEY}.min_score")


def read_settings(config: Config) -> TableSettings:
    if problems := list(settings_problems(config)):
        raise RequestError(*problems)
    is_sgd = config.optim.name == "sgd" and not config.optim._target_
    values = {"optimizer": "sgd" if is_sgd else "adam", "host": config.parallel.offload} | given_settings(config)
    return TableSettings(**values | {"any_ids": tuple(values.get("any_ids", ()))})  # type: ignore[arg-type]
