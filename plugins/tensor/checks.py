"""Why mp cannot train a model exactly."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from launcher import Config, Problem
from launcher.toolkit import Degrees, ModelPlan, lay_out

from .cuts import is_left_to_ep

if TYPE_CHECKING:
    from launcher import Blueprint


log = logging.getLogger(__name__)
_MOST_SHOWN = 3


def layout_problems(plan: ModelPlan, degrees: Degrees) -> Iterator[Problem]:
    limits = [(block.heads.queries, "query heads") for block in plan.blocks if block.heads]
    limits += [(block.groups.count, f"groups of heads in {block.home}") for block in plan.blocks if block.groups]
    for name, cut in plan.tensors.items():
        if is_left_to_ep(cut, degrees):
            continue
        for section in cut.get("sections", ()):
            if "queries" in section:
                limits.append((section["queries"], "query heads"))
            else:
                limits.append((section["units"], f"slices of {name}"))
    # Of equal limits, the heads say more to the user.
    limit, what = min(limits, key=lambda pair: (pair[0], pair[1] != "query heads"), default=(degrees.mp, ""))
    if degrees.mp > limit:
        fix = f"use parallel.mp={limit} or less, and give the other ranks to parallel.sharding or parallel.pp"
        yield Problem("parallel.mp", f"mp={degrees.mp} is more than the model's {limit} {what}", fix)


def model_problems(blueprint: Blueprint, config: Config, degrees: Degrees) -> Iterator[Problem]:
    plan, mp = blueprint.plan, degrees.mp
    for name, style in list(plan.unmet_styles.items())[:_MOST_SHOWN]:
        reason = plan.whole.get(f"{name}.weight", "the linear layers around it are split another way")
        fix = (
            "make it replicated; in attention, name model.plan.head_counts and head_widths; or, to overrule this, "
            "give styles to both the columns and the row of its block"
        )
        yield Problem("model.plan.styles", f"{name} cannot be split as {style}: {reason}", fix)
    if not plan.blocks and not plan.experts:
        cause = f"no part of a {blueprint.hf_config.model_type} layer is known to be safe to split"
        yield Problem("parallel.mp", cause, "use parallel.sharding or parallel.pp instead")
        return
    if too_few := list(layout_problems(plan, degrees)):
        yield from too_few
    elif block := blueprint.unsplittable_by(mp):
        fix = f"use an mp that divides its heads, or give {block} the style replicated in model.plan.styles"
        yield Problem("parallel.mp", f"the code of {block} does not compute the same on {mp} ranks' slices", fix)
    if config.parallel.sequence_parallel:
        yield from _sequence_problems(blueprint, config, degrees)
    _warn(plan, degrees)


def _with_collectives_inside(blueprint: Blueprint) -> str | None:
    """A mixer that sequence parallelism enters or leaves other than at its own two ends."""
    plan = blueprint.plan
    whole = blueprint.trace.attention.keys() - {mixer.name for mixer in plan.mixers}
    mixers = map(plan.mixer_of, (*whole, *(block.row for block in plan.blocks)))
    return next((mixer.name for mixer in mixers if mixer and not mixer.is_block), None)


def _sequence_problems(blueprint: Blueprint, config: Config, degrees: Degrees) -> Iterator[Problem]:
    region, layers = blueprint.plan.region, blueprint.parts.layers
    if blueprint.needs_whole_sequences or not region:
        where = f"from {region.begin} to {region.end}" if region else "between the layers"
        cause = f"the sequence cannot be split {where}: {blueprint.needs_whole_sequences}"
        yield Problem("parallel.sequence_parallel", cause, "use parallel.sequence_parallel=false")
    elif (mixer := _with_collectives_inside(blueprint)) and lay_out(blueprint.plan, config, degrees).cuts_documents:
        cause = f"{mixer} runs on each document alone, and would gather the sequence as it does so"
        yield Problem("parallel.sequence_parallel", cause, "use parallel.sequence_parallel=false")
    elif len(region.layers) < len(layers):
        towers = [layer for stack in blueprint.parts.stacks[:-1] for layer in stack]
        # All stages pass on a tensor of one shape.
        for stage in lay_out(blueprint.plan, config, degrees).stage_layers[1:]:
            if outside := set(layers[stage.start - 1 : stage.start + 1]) - {*region.layers, *towers}:
                cause = f"a pipeline cut beside {min(outside)} is not between {region.begin} and {region.end}"
                fix = "put sequence_begin on the first stage and sequence_end on the last: see parallel.stage_layers"
                yield Problem("model.plan.styles", cause, fix)
                return


def _warn(plan: ModelPlan, degrees: Degrees) -> None:
    names = (name for name in plan.whole if not is_left_to_ep(plan.tensors[name], degrees))
    if whole := sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names}):
        message = "mp cannot safely split these, so every mp rank holds them whole (`launch plan --cuts` says why): %s"
        log.warning(message, ", ".join(whole))
    for name, objection in list(plan.overruled.items())[:1]:
        log.warning(
            "model.plan.styles overrules the probes, which would leave %s whole: %s. Unless `launch verify` passes "
            "with the same overrides, this run trains something other than one process would.",
            *(name, objection),
        )
