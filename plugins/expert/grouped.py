"""A rank's experts, on tokens that are in the order of their experts already."""

from typing import Any

import torch
from torch import Tensor

from launcher.compat.transformers import apply_gate, apply_post_expert_norm, grouped_linear


def by_grouped_matmuls(module: Any, tokens: Tensor, ids: Tensor, counts: Tensor) -> Tensor:
    """What transformers' `grouped_mm` experts compute between their sort and its inverse."""
    ends = counts.cumsum(dim=0, dtype=torch.int32)

    def project(name: str, hidden: Tensor) -> Tensor:
        bias = getattr(module, f"{name}_bias")[ids] if module.has_bias else None
        return grouped_linear(hidden, getattr(module, name), ends, bias=bias, is_transposed=module.is_transposed)

    if module.has_gate:
        inner = apply_gate(module, project("gate_up_proj", tokens))
    else:
        inner = module.act_fn(project("up_proj", tokens))
    results = project("down_proj", inner)
    if getattr(module, "has_post_expert_norm", False):
        results = apply_post_expert_norm(module, results, ids)
    return results.to(tokens.dtype)


def by_own_forward(forward: Any, tokens: Tensor, ids: Tensor, counts: Tensor) -> Tensor:
    """For experts whose sizes no grouped matmul takes."""
    return forward(tokens, ids[:, None], tokens.new_ones(tokens.shape[0], 1))
