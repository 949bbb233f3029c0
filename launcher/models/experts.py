"""Running stacked experts, and their LoRA adapters.

An expert's adapter lies in the experts' own module, stacked on dim 0 as its weight is, so whatever splits the experts
splits their adapters too. peft's wrapper flattens the experts into the rank, and makes a copy of the weights each call.
"""

import copy
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.transformers import apply_gate, apply_post_expert_norm, experts_implementation, grouped_linear
from launcher.models.adapter_names import STACKED
from launcher.models.analysis.expert_cuts import EXPERT_ALIGNMENT


def runs_grouped(module: nn.Module) -> bool:
    return experts_implementation(module) in ("grouped_mm", "auto")


def by_grouped_matmuls(module: Any, tokens: Tensor, ids: Tensor, counts: Tensor) -> Tensor:
    """What transformers' `grouped_mm` experts compute between their sort and its inverse."""
    ends = counts.cumsum(dim=0, dtype=torch.int32)

    def project(name: str, hidden: Tensor) -> Tensor:
        bias = getattr(module, f"{name}_bias")[ids] if module.has_bias else None
        result = grouped_linear(hidden, getattr(module, name), ends, bias=bias, is_transposed=module.is_transposed)
        if name not in getattr(module, "adapted_weights", ()):
            return result
        # A grouped matmul takes only some widths. Zeros fill the rank up to the next one.
        down, up = module.adapter_of(name)
        missing = -up.shape[-1] % EXPERT_ALIGNMENT
        down, up = nn.functional.pad(down, (0, 0, 0, missing)), nn.functional.pad(up, (0, missing))
        # [tokens, in] -> [tokens, rank] -> [tokens, out]
        return result + grouped_linear(grouped_linear(hidden, down, ends) * module.lora_scale, up, ends)

    if module.has_gate:
        inner = apply_gate(module, project("gate_up_proj", tokens))
    else:
        inner = module.act_fn(project("up_proj", tokens))
    results = project("down_proj", inner)
    if getattr(module, "has_post_expert_norm", False):
        results = apply_post_expert_norm(module, results, ids)
    return results.to(tokens.dtype)


def grouped_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    ids, order = top_k_index.flatten().sort(stable=True)
    counts = ids.new_zeros(module.num_experts).scatter_add_(0, ids, torch.ones_like(ids))
    # [tokens, width] -> [tokens * k, width], in the order of their experts, and back.
    results = by_grouped_matmuls(module, hidden_states[order // top_k_index.shape[-1]], ids, counts)
    weighted = results[order.argsort()].unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(dim=1).to(hidden_states.dtype)


def projections_of(module: Any) -> list[str]:
    """The names of the weights that may have an adapter, in the module's own order."""
    known = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return [name for name, _ in module.named_parameters(recurse=False) if name in known]


def adapt_experts(module: Any, names: Iterable[str], rank: int, scale: float) -> None:
    """Give each expert an adapter of its own for each of these weights. They start as peft's do."""
    module.adapted_weights, module.lora_scale = tuple(names), scale
    for name in module.adapted_weights:
        experts, outputs, inputs = getattr(module, name).shape
        if module.is_transposed:
            outputs, inputs = inputs, outputs
        down = torch.empty(experts, rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5)
        module.register_parameter(name + STACKED.down, nn.Parameter(down))
        module.register_parameter(name + STACKED.up, nn.Parameter(torch.empty(experts, outputs, rank).zero_()))
    kind: type = type(module)
    module.__class__ = _with_adapters(kind)


@cache
def _with_adapters(kind: type) -> type:
    return type(kind.__name__, (_AdaptedExperts, kind), {})


class _AdaptedExperts(nn.Module):
    adapted_weights: tuple[str, ...]
    lora_scale: float

    def adapter_of(self, name: str) -> tuple[Tensor, Tensor]:
        """[experts, rank, in] and [experts, out, rank]"""
        dtype = getattr(self, name).dtype
        return getattr(self, name + STACKED.down).to(dtype), getattr(self, name + STACKED.up).to(dtype)

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        if not runs_grouped(self):
            return self._with_merged_weights(hidden_states, *routing, **named)
        return grouped_forward(self, hidden_states, *routing, **named)

    @torch.compiler.disable
    def _with_merged_weights(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """For sizes that no grouped matmul takes: the model's own code, on a twin that shows other weights."""
        twin = copy.copy(self)
        for name in self.adapted_weights:
            down, up = self.adapter_of(name)
            left, right = (down.mT, up.mT) if self.is_transposed else (up, down)
            vars(twin)[name] = torch.baddbmm(getattr(self, name), left, right, alpha=self.lora_scale)
        return super(_AdaptedExperts, twin).forward(*args, **kwargs)
