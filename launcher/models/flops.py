"""The FLOPs that MFU counts."""

from math import prod

from launcher.models.blueprint import Blueprint
from launcher.models.parts import is_inside


def flops_per_token(blueprint: Blueprint, seq_len: int) -> float | None:
    """Forward and backward, as PaLM and torchtitan count: no recomputation, and no discount for the causal mask.

    None where the weights do not tell: for a model that reads no tokens, or that routes them in its own way.
    """
    parts, trace = blueprint.parts, blueprint.trace
    if not trace.reads_tokens or parts.routed:
        return None
    flops, no_matmul = 0.0, (*parts.before, *parts.idle, parts.embedding or "?")
    for name in (*blueprint.shapes, *blueprint.aliases):
        stored, module = blueprint.aliases.get(name, name), name.rpartition(".")[0]
        shape = blueprint.shapes[stored]
        if len(shape) > 1 and stored not in blueprint.buffers and not any(is_inside(name, one) for one in no_matmul):
            chosen = trace.calls[module][0].args[1].shape[-1] / shape[0] if module in parts.experts else 1
            flops += (4 if stored in blueprint.frozen else 6) * prod(shape) * chosen
    for call in trace.attention.values():
        keys = min(seq_len, (call.mask or {}).get("local_size") or seq_len)
        flops += 6 * call.query.shape[1] * (call.query.shape[-1] + call.value.shape[-1]) * keys
    return flops
