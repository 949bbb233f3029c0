"""The FLOPs that MFU counts."""

from math import prod

from launcher.models.blueprint import Blueprint
from launcher.models.parts import is_inside


def flops_per_token(blueprint: Blueprint, seq_len: int) -> float:
    """Forward and backward, as PaLM and torchtitan count: no recomputation, and no discount for the causal mask."""
    parts, trace = blueprint.parts, blueprint.trace
    products = 0.0
    for name in (*blueprint.shapes, *blueprint.aliases):
        shape, module = blueprint.shapes[blueprint.aliases.get(name, name)], name.rpartition(".")[0]
        if len(shape) < 2 or name in blueprint.buffers or any(is_inside(name, table) for table in parts.before):
            continue
        chosen = trace.calls[module][0].args[1].shape[-1] / shape[0] if module in parts.experts else 1
        products += prod(shape) * chosen
    for call in trace.attention.values():
        keys = min(seq_len, (call.mask or {}).get("local_size") or seq_len)
        products += call.query.shape[1] * (call.query.shape[-1] + call.value.shape[-1]) * keys
    return 6 * products
