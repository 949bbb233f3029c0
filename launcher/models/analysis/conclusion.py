"""From what the trace and the probes have found to the `ModelPlan`."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import partial
from math import prod
from typing import TYPE_CHECKING

from launcher.compat.transformers import fp32_patterns
from launcher.models.adapter_names import BASE_LAYER, target_of
from launcher.models.analysis.flow import CannotCut, find_carried
from launcher.models.analysis.mixers import find_mixers
from launcher.models.analysis.sequence import find_region
from launcher.models.analysis.splits import Splits
from launcher.models.analysis.trace import trace_model
from launcher.models.lora import adapted_cuts, is_adapter, plain_name
from launcher.shards.model_plan import FIRST, LAST, Carried, Cut, ModelPlan, Region, is_inside, parents

if TYPE_CHECKING:
    from launcher.models.blueprint import Blueprint

# A cost is the multiplications that a token takes. An embedding has none, but a dense gradient and an update.
_EMBEDDING_DISCOUNT = 8


def conclude(blueprint: Blueprint, splits: Splits) -> ModelPlan:
    parts, trace = blueprint.parts, blueprint.trace
    tensors = _tensor_cuts(blueprint, splits)
    costs = _place(blueprint, tensors)
    region = None
    if trace.reads_tokens and not parts.not_a_chain:
        region, parameters = find_region(parts, trace, blueprint.patterns, splits)
        _mark_region(blueprint, tensors, region, parameters)
    hidden = getattr(trace.calls[parts.layers[0]][0].output, "shape", ()) if parts.layers else ()
    carried, no_stages = _carried(blueprint)
    return ModelPlan(
        shapes=blueprint.shapes,
        tensors=tensors,
        layer_costs=[costs[index] for index in range(len(parts.layers))],
        first_cost=costs[FIRST],
        last_cost=costs[LAST],
        reads_tokens=trace.reads_tokens,
        hidden_shape=list(hidden[2 if trace.reads_tokens else 1 :]),
        carried=carried,
        no_stages=no_stages,
        mixers=find_mixers(blueprint.model, parts, trace, blueprint.plain_attention, splits.blocks),
        units=_units(blueprint, tensors),
        blocks=splits.blocks,
        experts=splits.experts,
        splits_vocabulary=splits.vocabulary,
        region=region,
        whole=_left_whole(blueprint, tensors, splits),
        overruled=splits.overruled,
        unmet_styles=splits.unmet_styles,
        fingerprint=blueprint.fingerprint,
    )


def _carried(blueprint: Blueprint) -> tuple[list[Carried], str | None]:
    retrace = partial(trace_model, blueprint.model, blueprint.config.input_shape)
    try:
        return find_carried(blueprint.model, blueprint.parts, blueprint.trace, retrace), None
    except CannotCut as error:
        return [], str(error)


def _tensor_cuts(blueprint: Blueprint, splits: Splits) -> dict[str, Cut]:
    split = adapted_cuts(blueprint.model, splits.cuts, blueprint.adapted)
    split = {blueprint.aliases.get(name, name): cut for name, cut in split.items()}
    tensors = {name: split.get(name, Cut()).copy() for name in blueprint.shapes}
    kept_in_fp32 = fp32_patterns(blueprint.model)
    for name in (*blueprint.shapes, *blueprint.aliases):
        stored = blueprint.aliases.get(name, name)
        cut = tensors[stored]
        if stored in blueprint.frozen:
            cut["frozen"] = True
        dtypes = [dtype for dtype, patterns in kept_in_fp32.items() if _matches(patterns, plain_name(name))]
        if dtypes and not is_adapter(name):
            cut["fp32_under"] = dtypes
        if stored in blueprint.buffers:
            cut["buffer"] = True
        elif name.rpartition(".")[0] in blueprint.parts.experts:
            cut["expert"] = True
    return tensors


def _matches(patterns: list[str], name: str) -> bool:
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def _place(blueprint: Blueprint, tensors: dict[str, Cut]) -> dict[int | str, int]:
    """Write down where each tensor is used, and return the cost of each place."""
    parts = blueprint.parts
    place_of: dict[str, int | str] = {name: index for index, name in enumerate(parts.layers)}
    place_of |= dict.fromkeys(parts.before, FIRST) | dict.fromkeys(parts.after, LAST)
    costs: dict[int | str, int] = defaultdict(int)
    for name in (*blueprint.shapes, *blueprint.aliases):
        stored = blueprint.aliases.get(name, name)
        cut, shape = tensors[stored], blueprint.shapes[stored]
        cost = prod(shape)
        if cut.get("buffer"):
            cost = 0
        elif cut.get("expert"):
            cost = cost * blueprint.trace.experts_per_token(name.rpartition(".")[0]) // shape[0]
        elif parts.embedding and is_inside(name, parts.embedding):
            cost //= _EMBEDDING_DISCOUNT
        for module in parents(name):
            if module in place_of:
                cut["place"] = [*cut.get("place", ()), place_of[module]]
                costs[place_of[module]] += cost
    return costs


def _mark_region(blueprint: Blueprint, tensors: dict[str, Cut], region: Region, parameters: set[str]) -> None:
    left_out = set(blueprint.parts.layers) - set(region.layers)
    for name in (*blueprint.shapes, *blueprint.aliases):
        cut = tensors[blueprint.aliases.get(name, name)]
        # The trace shows an adapted layer as its plain weight.
        traced = next((f"{module}.weight" for module in parents(name) if module in blueprint.adapted), name)
        if found := target_of(name):
            traced = found[0] + found[1].weight
        if traced in parameters:
            cut["by_sequence"] = True
        elif left_out.intersection(parents(name)):
            cut["by_sequence"] = False


def _units(blueprint: Blueprint, tensors: dict[str, Cut]) -> dict[str, list[str]]:
    """Each layer is a unit, as is an embedding that the head does not share, and each module of `model.plan.units`."""
    parts = blueprint.parts
    chosen = {*blueprint.patterns.units, *parts.layers}
    table = f"{parts.embedding}{BASE_LAYER if parts.embedding in blueprint.adapted else ''}.weight"
    if tensors.get(table, {}).get("place") == [FIRST]:
        chosen.add(parts.embedding or "")
    units: dict[str, list[str]] = {name: [] for name in blueprint.trace.calls if name in chosen}
    for name in blueprint.shapes:
        # A tensor that several modules share must be there for all of them.
        aliases = [alias for alias, stored in blueprint.aliases.items() if stored == name]
        holders = (unit for unit in parents(name) if unit in units and all(is_inside(one, unit) for one in aliases))
        if name not in blueprint.buffers and (unit := next(holders, None)):
            units[unit].append(name)
    return units


def _left_whole(blueprint: Blueprint, tensors: dict[str, Cut], splits: Splits) -> dict[str, str]:
    """Without those that nobody would split: vectors, routers, adapters, tables of positions and idle towers."""
    parts, whole = blueprint.parts, {}
    small = {*parts.routers, *(parts.before if splits.vocabulary else ())}
    used = blueprint.trace.sources(blueprint.trace.logits)
    for name, cut in tensors.items():
        shape, module = blueprint.shapes[name], plain_name(name).rpartition(".")[0]
        is_cut = cut.keys() & {"sections", "first_rank_only", "buffer", "in_block"}
        if is_cut or len(shape) < 2 or min(shape) < 2 or is_adapter(name):
            continue
        if module in small or any(is_inside(name, tower) for tower in blueprint.idle):
            continue
        if blueprint.patterns.keeps_whole(module):
            whole[name] = "it has the style replicated"
        elif module not in blueprint.trace.calls and plain_name(name) not in used:
            whole[name] = "the model does not use it on these inputs"
        else:
            whole[name] = splits.reasons.get(module, "it is in no pair of linear layers, one feeding the other")
    return whole
