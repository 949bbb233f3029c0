"""What a model's attention does, read from its trace, and which of that a split sequence cannot honour."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from launcher import Blueprint

# Options that say nothing which the mask, the scale and the positions do not.
_HARMLESS = {"scaling", "sliding_window", "position_ids", "use_cache", "output_attentions", "output_router_logits"}
_FEATURES = {"s_aux": "attention sinks", "softcap": "a score softcap", "position_bias": "a position bias such as ALiBi"}
_OTHER_AXES = "use parallel.mp, parallel.sharding or train.recompute to save memory instead"


def unsupported(blueprint: Blueprint, axis: str, seq_len: int) -> Iterator[tuple[str, str]]:
    """Each cause, with its fix."""
    if blueprint.mixes_tokens_itself:
        yield blueprint.mixes_tokens_itself, _OTHER_AXES
        return
    for call in blueprint.trace.attention.values():
        for option, value in call.options.items():
            if option in _HARMLESS or value is None or (option, value) in (("dropout", 0), ("is_causal", True)):
                continue
            if option == "dropout":
                if axis == "cp":
                    keys = [key for key in blueprint.randomness if "att" in key] or blueprint.randomness
                    fix = " ".join(f"model.config.{key}=0.0" for key in keys)
                    yield "its attention has dropout", f"set {fix}, or use parallel.sep instead"
            elif option == "softcap":
                if axis == "cp":
                    yield f"its attention has {_FEATURES[option]}", "use parallel.sep instead"
            elif option in _FEATURES or hasattr(value, "shape") or value:
                yield f"its attention has {_FEATURES.get(option, f'the option {option!r}')}", _OTHER_AXES
    if blueprint.has_odd_mask(seq_len):
        yield "its attention mask is neither causal nor a sliding window", _OTHER_AXES
    if counting := blueprint.behaviour.counts_positions_itself():
        yield counting, _OTHER_AXES
    if seq_len > (limit := blueprint.fixed_rope_length):
        cause = f"past {limit} tokens its rotary frequencies depend on the largest position that a rank sees"
        yield cause, f"use data.seq_len={limit} or less"
