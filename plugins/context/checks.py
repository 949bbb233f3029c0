"""What a model's attention does, read from its trace, and which of that a split sequence cannot honour."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from launcher import Config
from launcher.toolkit import Degrees

from .cuts import shares_heads

if TYPE_CHECKING:
    from launcher import Blueprint

log = logging.getLogger(__name__)
_OTHER_AXES = "use parallel.mp, parallel.sharding or train.recompute to save memory instead"
_SPATIAL = "; or, to split convolutions over sep, give their module the style spatial in model.plan.styles"


def unsupported(blueprint: Blueprint, axis: str, config: Config) -> Iterator[tuple[str, str]]:
    """Each cause, with its fix."""
    if blueprint.mixes_tokens_itself:
        convolves = axis == "sep" and blueprint.labels and any(len(shape) > 2 for shape in blueprint.shapes.values())
        yield blueprint.mixes_tokens_itself, _OTHER_AXES + (_SPATIAL if convolves else "")
        return
    for name, call in blueprint.trace.attention.items():
        has_sinks = call.options.get("s_aux") is not None
        is_fast = call.options.get("dropout") and config.train.dropout != "exact"
        if is_fast and (axis == "cp" or has_sinks) and not blueprint.plan.mixer_of(name):
            keys = [key for key in blueprint.randomness if "att" in key] or blueprint.randomness
            fix = "set train.dropout=exact, or " + " ".join(f"model.config.{key}=0.0" for key in keys)
            yield "its attention has dropout", fix if has_sinks else f"{fix}, or use parallel.sep instead"
            break
    if config.data.seq_len > (limit := blueprint.fixed_rope_length):
        cause = f"past {limit} tokens its rotary frequencies depend on the largest position that a rank sees"
        yield cause, f"use data.seq_len={limit} or less"


def mixer_problems(blueprint: Blueprint, degrees: Degrees) -> Iterator[tuple[str, str]]:
    plan, ranks = blueprint.plan, degrees.mp * degrees.sep * degrees.cp
    shared = {mixer.name for mixer in plan.mixers if shares_heads(mixer, plan, degrees)}
    if block := blueprint.unsplittable_by(ranks, among=shared):
        fix = f"make mp x sep x cp divide its heads, or give {block} the style replicated in model.plan.styles"
        yield f"the code of {block} does not compute the same on {ranks} shares of its heads", fix
    if whole := {re.sub(r"\.\d+\.", ".*.", mixer.name) for mixer in plan.mixers if mixer.name not in shared}:
        log.warning(
            "The heads of %s cannot be shared out, so every sep and cp rank runs all of them on whole rows, twice. "
            "That keeps few activations, and saves no time.",
            ", ".join(sorted(whole)),
        )
