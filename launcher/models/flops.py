"""The FLOPs that MFU counts."""

from dataclasses import dataclass
from math import prod

import numpy as np

from launcher.models.blueprint import Blueprint
from launcher.shards.model_plan import is_inside


@dataclass(frozen=True)
class Flops:
    """Forward and backward, as PaLM and torchtitan count: no recomputation, and no discount for the causal mask."""

    per_token: float
    per_label: float
    """The head's."""
    per_key: dict[int | None, float]
    """Attention's for a query and a key, by the size of the window."""

    def of(self, document_lengths: np.ndarray, labels: int) -> float:
        lengths = document_lengths.astype(np.float64)
        flops = self.per_token * lengths.sum() + self.per_label * labels
        for window, per_key in self.per_key.items():
            flops += per_key * (lengths * np.minimum(lengths, window or np.inf)).sum()
        return float(flops)


def count_flops(blueprint: Blueprint) -> Flops | None:
    """None where the weights do not tell: if a model reads more than tokens, or routes them in its own way."""
    parts, trace = blueprint.parts, blueprint.trace
    if blueprint.inputs or parts.routed:
        return None
    per_token = per_label = 0.0
    no_matmul = (*parts.before, *parts.idle, parts.embedding or "?", *blueprint.apart)
    for name in (*blueprint.shapes, *blueprint.aliases):
        stored, module = blueprint.aliases.get(name, name), name.rpartition(".")[0]
        shape = blueprint.shapes[stored]
        if len(shape) > 1 and stored not in blueprint.buffers and not any(is_inside(name, one) for one in no_matmul):
            chosen = trace.experts_per_token(module) / shape[0] if module in parts.experts else 1
            flops = (4 if stored in blueprint.frozen else 6) * prod(shape) * chosen
            if parts.head and is_inside(name, parts.head):
                per_label += flops
            else:
                per_token += flops
    per_key: dict[int | None, float] = {}
    for call in trace.attention.values():
        flops = 6 * call.query.shape[1] * (call.query.shape[-1] + call.value.shape[-1])
        per_key[call.window] = per_key.get(call.window, 0) + flops
    return Flops(per_token, per_label, per_key)


def flops_per_token(blueprint: Blueprint, seq_len: int) -> float | None:
    """In a full row of one document, with a label for every token."""
    flops = count_flops(blueprint)
    return flops.of(np.array([seq_len]), seq_len) / seq_len if flops else None
