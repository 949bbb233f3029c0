"""Requests past reason. Each limit is far above any real run, and is checked before the request has cost anything."""

import os
import re
from collections.abc import Iterator
from functools import cache
from math import prod
from typing import Any

import psutil
from hydra.core.override_parser.types import Override, RangeSweep

from launcher.config.schema import Config
from launcher.errors import Problem, RequestError

MOST_DEPTH = 24
"""Of lists and mappings inside each other."""
MOST_VALUES = 100_000
"""In a file or a config, once its aliases and interpolations are spelt out."""
_MOST_RANK_TOKENS = 2**27
_MOST_LAYERS = 4096
_MOST_MODEL_NUMBER = 2**28
_MOST_POINTS = 100_000
_RANKS_A_CORE, _LEAST_RANK_BYTES = 64, 100 << 20
_INTERPOLATION = re.compile(r"\$\{(?:oc\.select:)?\s*(\.*)([\w.\[\]-]+)\s*[},]")


class PastReason(Problem):
    """Ends the checks at once, where another problem lets them go on to the model and the data."""


def above_limit(key: str, value: float, limit: int) -> PastReason:
    return PastReason(key, f"{value:,} is above the limit of {limit:,}", f"use {limit} or less")


def model_size_problems(config: Config) -> Iterator[Problem]:
    """Even a model without weights has a Python object for each layer, and often for each expert."""
    for key, value in _leaves(config.model.config, ("model", "config")):
        counts_modules = re.fullmatch(r"(n|num)_(\w+_)?layers?|\w+coder_layers", key[-1])
        is_size = re.search(r"(_size|_dim|_embd|_heads?|_experts)$", key[-1])
        most = _MOST_LAYERS if counts_modules else _MOST_MODEL_NUMBER if is_size else None
        if most and isinstance(value, int | float) and value > most:
            yield above_limit(".".join(key), value, most)


def rank_batch_problems(config: Config, data_parallel_size: int) -> Iterator[Problem]:
    """A rank holds all its samples of a step in host memory."""
    rows, length = config.train.global_batch // data_parallel_size, config.data.seq_len
    if rows * length > _MOST_RANK_TOKENS and not config.model.input_shape:
        cause = f"a rank would read {rows:,} x {length:,} tokens in a step, and the limit is {_MOST_RANK_TOKENS:,}"
        yield Problem("train.global_batch", cause, "lower it or data.seq_len, or use more ranks")


def check_ranks_here(ranks: int) -> None:
    """Refuse more ranks than this machine could start."""
    cores, memory = os.cpu_count() or 1, psutil.virtual_memory().total
    if ranks > (most := min(_RANKS_A_CORE * cores, memory // _LEAST_RANK_BYTES)):
        rule = f"{_RANKS_A_CORE} for each of its {cores} cores, with {_LEAST_RANK_BYTES >> 20} MiB each"
        cause = f"{ranks:,} ranks are asked of this machine, whose limit is {most:,}: {rule}"
        fix = "lower the degrees, or use more nodes; `launch plan` and `launch verify` judge a large layout here"
        raise RequestError(Problem("parallel", cause, fix))


def sweep_size_problems(overrides: list[Override]) -> Iterator[Problem]:
    """Hydra lists all points of a grid before the first one starts."""
    if (points := prod(map(_count, overrides))) > _MOST_POINTS:
        yield Problem("--multirun", f"the grid has {points:,} points, and the limit is {_MOST_POINTS:,}", "thin it out")


def _count(override: Override) -> int:
    sweep = override.value()
    if isinstance(sweep, RangeSweep):
        return max(0, -int((sweep.start - sweep.stop) // sweep.step)) if sweep.step else 1  # type: ignore[operator]
    return len(getattr(sweep, "list", [None]))


def interpolation_problems(tree: Any) -> Iterator[Problem]:
    """OmegaConf resolves a `${key}` anew each time, so a few lines that refer to each other can take years."""
    references = {}
    for key, value in _leaves(tree, ()):
        if isinstance(value, str) and (found := _INTERPOLATION.findall(value)):
            references[key] = [(*(key[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", to)) for dots, to in found]
    visiting: set[tuple[str, ...]] = set()

    @cache
    def cost(target: tuple[str, ...]) -> int:
        if target in visiting:  # OmegaConf reports a cycle itself.
            return 0
        visiting.add(target)
        inside = [key for key in references if key[: len(target)] == target or target[: len(key)] == key]
        return 1 + sum(cost(further) for key in inside for further in references[key])

    for key in references:
        if cost(key) > MOST_VALUES:
            cause = f"its ${{...}} lead to more than the limit of {MOST_VALUES:,} look-ups"
            yield Problem(".".join(key), cause, "write the values out")
            return


def _leaves(tree: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(tree, dict | list):
        yield path, tree
        return
    for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _leaves(value, (*path, str(name)))
