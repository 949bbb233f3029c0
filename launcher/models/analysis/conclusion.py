"""From what the trace and the probes have found to the `ModelPlan`."""

from __future__ import annotations

import re
from collections import defaultdict
from math import prod
from typing import TYPE_CHECKING

from launcher.compat.transformers import fp32_patterns
from launcher.models.adapter_names import BASE_LAYER, is_adapter, plain_name, target_of
from launcher.models.analysis.flow import CannotCut, find_carried
from launcher.models.analysis.mixers import find_mixers
from launcher.models.analysis.parts import why_not_a_chain
from launcher.models.analysis.sequence import find_region
from launcher.models.analysis.splits import Splits
from launcher.models.lora import adapted_cuts
from launcher.models.patterns import SPATIAL
from launcher.shards.model_plan import FIRST, LAST, Carried, Cut, ModelPlan, Region, is_inside, parents

if TYPE_CHECKING:
    from launcher.models.blueprint import Blueprint

# A cost is the multiplications that a token takes. An embedding has none, but a dense gradient and an update.
_EMBEDDING_DISCOUNT = 8
# The backward pass takes twice what the forward pass does.
_PASSES = 3


def conclude(blueprint: Blueprint, splits: Splits) -> ModelPlan:
    parts, trace = blueprint.parts, blueprint.trace
    tensors = _tensor_cuts(blueprint, splits)
    costs = _place(blueprint, tensors)
    carried, no_stages = _carried(blueprint)
    region = None
    text = blueprint.text_parts
    if trace.reads_tokens and not why_not_a_chain(trace, text.layers) and not parts.uneven_experts:
        region, parameters = find_region(text, trace, blueprint.patterns, splits)
        _mark_region(blueprint, tensors, region, parameters)
    hidden = getattr(trace.calls[text.layers[0]][0].output, "shape", ()) if parts.layers else ()
    return ModelPlan(
        shapes=blueprint.shapes,
        tensors=tensors,
        layer_costs=[_scaled(blueprint, name, costs[index]) for index, name in enumerate(parts.layers)],
        first_cost=costs[FIRST],
        last_cost=costs[LAST],
        reads_tokens=blueprint.tokens_in_trace is not None,
        hidden_shape=list(hidden[1 if blueprint.tokens_in_trace is None else 2 :]),
        carried=carried,
        no_stages=no_stages,
        mixers=find_mixers(blueprint.model, text, trace, blueprint.plain_attention, splits.blocks),
        units=_units(blueprint, tensors),
        blocks=splits.blocks,
        experts=splits.experts,
        splits_vocabulary=splits.vocabulary,
        region=region,
        spatial=blueprint.patterns.named(SPATIAL),
        whole=_left_whole(blueprint, tensors, splits),
        overruled=splits.overruled,
        unmet_styles=splits.unmet_styles,
        fingerprint=blueprint.fingerprint,
    )


def _carried(blueprint: Blueprint) -> tuple[list[Carried], str | None]:
    tokens = blueprint.tokens_in_trace or 1
    try:
        return find_carried(blueprint.model, blueprint.parts, blueprint.trace, blueprint.trace_again, tokens), None
    except CannotCut as error:
        return [], str(error)


def _scaled(blueprint: Blueprint, layer: str, cost: int) -> int:
    """For a token of the last stack. A tower has as many patches to it as in the row that was traced."""
    last = blueprint.parts.stacks[-1]
    if layer in last:
        return cost
    mine, theirs = (prod(getattr(blueprint.trace.calls[name][0].input, "shape", ())[:-1]) for name in (layer, last[0]))
    is_trained = any(weight.requires_grad for weight in blueprint.model.get_submodule(layer).parameters())
    return max(1, cost * mine // theirs // (1 if is_trained else _PASSES))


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
        if stored in blueprint.apart:
            cut["apart"] = True
        dtypes = [dtype for dtype, patterns in kept_in_fp32.items() if _matches(patterns, plain_name(name))]
        if dtypes and not is_adapter(name):
            cut["fp32_under"] = dtypes
        if stored in blueprint.buffers:
            cut["buffer"] = True
        elif _is_stacked_by_expert(blueprint, name):
            cut["expert"] = True
    return tensors


def _is_stacked_by_expert(blueprint: Blueprint, name: str) -> bool:
    """A module inside the experts, such as a norm, may have a row for each of them too."""
    if (experts := _experts_around(blueprint, name)) is None:
        return False
    if experts == name.rpartition(".")[0]:
        return True
    shape = blueprint.shapes[blueprint.aliases.get(name, name)]
    return len(shape) > 1 and shape[0] == blueprint.model.get_submodule(experts).num_experts


def _experts_around(blueprint: Blueprint, name: str) -> str | None:
    return next((module for module in parents(name) if module in blueprint.parts.experts), None)


def _matches(patterns: list[str], name: str) -> bool:
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def _place(blueprint: Blueprint, tensors: dict[str, Cut]) -> dict[int | str, int]:
    """Write down where each tensor is used, and return the cost of each place."""
    parts = blueprint.parts
    place_of: dict[str, int | str] = {name: index for index, name in enumerate(parts.layers)}
    place_of |= dict.fromkeys(parts.before, FIRST) | dict.fromkeys(parts.after, LAST) | dict(parts.between)
    costs: dict[int | str, int] = defaultdict(int)
    for name in (*blueprint.shapes, *blueprint.aliases):
        stored = blueprint.aliases.get(name, name)
        cut, shape = tensors[stored], blueprint.shapes[stored]
        cost = prod(shape)
        if cut.get("buffer") or cut.get("apart"):
            cost = 0
        elif cut.get("expert") and (experts := _experts_around(blueprint, name)):
            cost = cost * blueprint.trace.experts_per_token(experts) // shape[0]
        elif parts.embedding and is_inside(name, parts.embedding):
            cost //= _EMBEDDING_DISCOUNT
        for module in parents(name):
            if module in place_of:
                cut["place"] = [*cut.get("place", ()), place_of[module]]
                costs[place_of[module]] += cost
    for name in (*blueprint.shapes, *blueprint.aliases) if blueprint.inputs else ():
        # Every stage runs a module that has no place, and so needs its weight, though another module shares that.
        if name.rpartition(".")[0] in blueprint.trace.calls and place_of.keys().isdisjoint(parents(name)):
            tensors[blueprint.aliases.get(name, name)].pop("place", None)
    return costs


def _mark_region(blueprint: Blueprint, tensors: dict[str, Cut], region: Region, parameters: set[str]) -> None:
    left_out = {*blueprint.parts.layers, *dict(blueprint.parts.between)} - set(region.layers)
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
        if name not in blueprint.buffers and name not in blueprint.apart and (unit := next(holders, None)):
            units[unit].append(name)
    return units


def _left_whole(blueprint: Blueprint, tensors: dict[str, Cut], splits: Splits) -> dict[str, str]:
    """Without those that nobody would split: vectors, routers, adapters, tables of positions and idle towers."""
    parts, whole = blueprint.parts, {}
    small = {*parts.routers, *(parts.before if splits.vocabulary else ())}
    used = blueprint.trace.sources(blueprint.trace.logits)
    for name, cut in tensors.items():
        shape, module = blueprint.shapes[name], plain_name(name).rpartition(".")[0]
        is_cut = cut.keys() & {"sections", "first_rank_only", "buffer", "in_block", "apart"}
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
