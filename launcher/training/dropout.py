"""What `train.dropout` comes to for a model on a layout, and the random keys of a rank's microbatches."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from launcher.comm.groups import Groups
from launcher.config import Config
from launcher.errors import Problem
from launcher.models.blueprint import Blueprint
from launcher.models.initialisation import derive_seed
from launcher.plugin import Plugin, plugins_for
from launcher.randomness.keys import BatchKeys, keys_of
from launcher.shards.layout import TokenShare
from launcher.shards.model_plan import is_inside
from launcher.topology import Degrees
from launcher.topology.axes import STATE_AXIS, TOKEN_AXES, WEIGHT_AXES

_MOST_NAMED = 3


def is_exact(config: Config, degrees: Degrees, blueprint: Blueprint, plugins: Sequence[Plugin] | None = None) -> bool:
    """Whether the model has dropout, and it is the same on every layout."""
    if not blueprint.randomness or config.train.dropout == "fast":
        return False
    if config.train.dropout == "auto" and _has_attention_dropout(blueprint):
        return False
    return not _obstacles(degrees, blueprint, plugins_for(config, degrees) if plugins is None else plugins)


def dropout_problems(config: Config, degrees: Degrees, blueprint: Blueprint) -> Iterator[Problem]:
    if blueprint.trace.draws_outside_torch:
        yield from _outside_torch_problems(config, degrees, blueprint)
    if config.train.dropout != "exact" or not blueprint.randomness:
        return
    if obstacles := _obstacles(degrees, blueprint, plugins_for(config, degrees)):
        fix = "switch that randomness off, or use train.dropout=fast, whose masks depend on the layout"
        yield Problem("train.dropout", f"it cannot be exact: {obstacles}", fix)


def _outside_torch_problems(config: Config, degrees: Degrees, blueprint: Blueprint) -> Iterator[Problem]:
    """Only torch's generator is kept alike on the ranks that share rows, and in a layer's second run."""
    modules, fix = blueprint.draws.outside_torch or [""], "switch that off, draw with torch, or use"
    said = "draws with numpy or Python's random"
    for axis in (*WEIGHT_AXES, *TOKEN_AXES):
        if degrees.size(axis) > 1:
            cause = f"{modules[0] or 'the model'} {said}, so ranks that share a row would compute different things"
            yield Problem(f"parallel.{axis}", cause, f"{fix} parallel.{STATE_AXIS} instead")
    in_layers = [name for name in modules if any(is_inside(name, layer) for layer in blueprint.parts.layers)]
    if config.train.recompute and in_layers:
        cause = f"{in_layers[0]} {said}, so its second run would differ from its first"
        yield Problem("train.recompute", cause, f"{fix} train.recompute=false")


def dropout_warning(config: Config, degrees: Degrees, blueprint: Blueprint) -> str | None:
    if not blueprint.randomness or is_exact(config, degrees, blueprint):
        return None
    said = f"The model has dropout ({', '.join(blueprint.randomness)}), whose masks depend on the layout"
    if config.train.dropout == "fast":
        return f"{said}, since train.dropout=fast."
    if obstacles := _obstacles(degrees, blueprint, plugins_for(config, degrees)):
        return f"{said}. train.dropout=auto falls back to fast, since {obstacles}."
    return f"{said}. train.dropout=exact gives the same weights on every layout, without the fused attention kernel."


def batch_keys(
    seed: int, step: int, rows: Sequence[int], length: int | None, share: TokenShare, groups: Groups
) -> BatchKeys:
    """`rows` are places in the global batch. `length` is that of a padded row, if it is read from left to right."""
    parts = [] if length is None else [np.arange(length)]
    if length is not None and share.select:
        parts.append(share.select(length))
    for axis in share.between_blocks:
        parts.append(np.split(parts[-1], groups.degrees.size(axis))[groups.at[axis]])
    of_rows = keys_of(rows, groups.device, derive_seed(seed, step))
    return BatchKeys(
        of_rows, tuple(keys_of(part, groups.device) for part in parts), groups.degrees.size(*share.between_blocks)
    )


def _has_attention_dropout(blueprint: Blueprint) -> bool:
    # The first test spares most such models the search for their draws.
    in_trace = any(call.options.get("dropout") for call in blueprint.trace.attention.values())
    return in_trace or any(site.is_attention for site in blueprint.draws.sites)


def _obstacles(degrees: Degrees, blueprint: Blueprint, plugins: Sequence[Plugin]) -> str:
    found = list(blueprint.draws.unplaced)
    for plugin in plugins:
        if not plugin.keeps_dropout_exact:
            found.append(f"{type(plugin).__name__} does not declare that it keeps dropout exact")
    for site in blueprint.draws.sites:
        if site.block and site.split_dim is None:
            axes = (*WEIGHT_AXES, *TOKEN_AXES) if blueprint.plan.mixer_of(site.module) else WEIGHT_AXES
            if degrees.size(*axes) > 1:
                found.append(f"ranks split {site.block.home}, and it is not known along which dim {site.module} is cut")
    kinds = list(dict.fromkeys(re.sub(r"\.\d+\b", ".*", one) for one in found))
    return "; ".join(kinds[:_MOST_NAMED]) + (f"; and {len(kinds) - _MOST_NAMED} more" if kinds[_MOST_NAMED:] else "")
