"""What a model's attention does, read from its trace, and which of that a split sequence cannot honour."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from launcher import Blueprint

_OTHER_AXES = "use parallel.mp, parallel.sharding or train.recompute to save memory instead"


def unsupported(blueprint: Blueprint, axis: str, seq_len: int) -> Iterator[tuple[str, str]]:
    """Each cause, with its fix."""
    if blueprint.mixes_tokens_itself:
        yield blueprint.mixes_tokens_itself, _OTHER_AXES
        return
    for name, call in blueprint.trace.attention.items():
        has_sinks = call.options.get("s_aux") is not None
        if call.options.get("dropout") and (axis == "cp" or has_sinks) and not blueprint.plan.mixer_of(name):
            keys = [key for key in blueprint.randomness if "att" in key] or blueprint.randomness
            fix = "set " + " ".join(f"model.config.{key}=0.0" for key in keys)
            yield "its attention has dropout", fix if has_sinks else f"{fix}, or use parallel.sep instead"
            break
    if seq_len > (limit := blueprint.fixed_rope_length):
        cause = f"past {limit} tokens its rotary frequencies depend on the largest position that a rank sees"
        yield cause, f"use data.seq_len={limit} or less"
