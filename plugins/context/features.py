"""What a model's attention does, read from its trace, and which of that a split sequence cannot honour."""

from collections.abc import Iterator
from typing import Any

import torch

from launcher.models.blueprint import Blueprint
from launcher.models.trace import AttentionCall

# Options that say nothing which the mask, the scale and the positions do not.
_HARMLESS = {"scaling", "sliding_window", "position_ids", "use_cache", "output_attentions", "output_router_logits"}
_FEATURES = {"s_aux": "attention sinks", "softcap": "a score softcap", "position_bias": "a position bias such as ALiBi"}
_OTHER_AXES = "use parallel.mp, parallel.sharding or train.recompute to save memory instead"


def window_of(call: AttentionCall) -> int | None:
    """How many tokens a query sees, itself included; None for all before it."""
    return (call.mask or {}).get("local_size")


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
            elif option in _FEATURES or isinstance(value, torch.Tensor) or value:
                yield f"its attention has {_FEATURES.get(option, f'the option {option!r}')}", _OTHER_AXES
    for call in {id(call.mask): call for call in blueprint.trace.attention.values()}.values():
        if not _is_causal_window(call, seq_len):
            yield "its attention mask is neither causal nor a sliding window", _OTHER_AXES
    for module in blueprint.model.modules():
        if (limit := _fixed_rope_length(module)) is not None and seq_len > limit:
            cause = f"past {limit} tokens its rotary frequencies depend on the largest position that a rank sees"
            yield cause, f"use data.seq_len={limit} or less"


def _is_causal_window(call: AttentionCall, seq_len: int) -> bool:
    assert call.mask is not None
    window = window_of(call) or seq_len
    queries = torch.cat([torch.linspace(0, seq_len - 1, 64).long(), torch.arange(window - 1, window + 2)])
    queries, keys = queries.clamp(max=seq_len - 1)[:, None], torch.arange(seq_len)[None]
    zero = torch.zeros((1, 1), dtype=torch.long)
    try:
        seen = call.mask["mask_function"](zero, zero, queries, keys)
    except (IndexError, RuntimeError):
        return False
    return bool((seen == ((keys <= queries) & (keys > queries - window))).all())


def _fixed_rope_length(module: Any) -> int | None:
    kinds = str(getattr(module, "rope_type", ""))
    if "longrope" in kinds:
        return module.config.rope_parameters.get("original_max_position_embeddings", module.original_max_seq_len)
    return module.original_max_seq_len if "dynamic" in kinds else None
