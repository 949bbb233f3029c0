"""Stacked experts that are handed every token, with zeros for those that a router did not send them, as Llama 4's are.

Such an expert gives zeros for zeros, with no gradient. So the module is called on the other rows alone, each with its
expert, as transformers calls its other experts. Hooks and plugins see only that call.
"""

import inspect
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.patching import patched
from launcher.compat.transformers import DefaultGate, set_experts_implementation
from launcher.models.analysis.low_rank_probe import agree, made_up_weights, noise, probing
from launcher.models.analysis.trace import is_experts
from launcher.models.experts import grouped_forward, runs_grouped

_TOKENS = 5


def route_dense_experts(model: nn.Module) -> None:
    """Find all such modules, and have them take only their own tokens."""
    verdicts: dict[tuple[type, type], bool] = {}
    for block in list(model.modules()):
        for experts in block.children():
            top_k = getattr(block, "top_k", None)
            if not _looks_dense(experts) or type(top_k) is not int:
                continue
            if (kind := (type(block), type(experts))) not in verdicts:
                verdicts[kind] = _is_dense(block, experts)
            if verdicts[kind]:
                _route(experts, top_k)


def was_dense(experts: nn.Module) -> bool:
    return isinstance(experts, _RoutedExperts)


def _looks_dense(module: nn.Module) -> bool:
    dims = {name: weight.ndim for name, weight in module.named_parameters(recurse=False)}
    if dims != {"gate_up_proj": 3, "down_proj": 3} or is_experts(module):
        return False
    return len(inspect.signature(module.forward).parameters) == 1


def _is_dense(block: Any, experts: Any) -> bool:
    """Whether all but `top_k` of a token's rows are zeros, and the experts are plain gated MLPs."""
    count, width, _ = experts.gate_up_proj.shape
    seen = []

    def note(rows: Tensor) -> Tensor:
        seen.append(rows)
        return rows

    up, down, rows = noise(2, width, 6) / width**0.5, noise(2, 3, width), noise(2, _TOKENS, width)
    try:
        with probing(block), patched(experts, "forward", note):
            torch.func.functional_call(block, made_up_weights(block), noise(1, _TOKENS, width))
        is_sparse = seen[0].view(count, _TOKENS, width).any(dim=-1).sum(dim=0).eq(block.top_k).all()
        result = torch.func.functional_call(experts, {"gate_up_proj": up, "down_proj": down}, rows.flatten(0, 1))
        gate, linear = (rows @ up).chunk(2, dim=-1)
        is_gated = agree(result, (experts.act_fn(gate) * linear @ down).flatten(0, 1))
        return bool(is_sparse and is_gated and not experts.act_fn(torch.zeros(1)))
    except Exception:  # It is some other kind of module, and stays as it is.
        return False


def _route(experts: Any, top_k: int) -> None:
    experts.__class__ = _routed(type(experts))  # type: ignore[arg-type]
    experts.top_k, experts.config = top_k, SimpleNamespace()
    experts.num_experts = experts.all_experts = len(experts.gate_up_proj)
    set_experts_implementation(experts, "grouped_mm")


@cache
def _routed(kind: type) -> type:
    return type(kind.__name__, (_RoutedExperts, kind), {})


class _RoutedExperts(DefaultGate, nn.Module):
    has_gate = is_transposed = is_concatenated = True
    has_bias = False
    top_k: int
    num_experts: int
    all_experts: int
    """Those of all ranks."""

    def __call__(self, hidden_states: Tensor) -> Tensor:
        """[experts * tokens, width] -> the same"""
        rows = hidden_states.unflatten(0, (self.all_experts, -1))
        # [tokens * k]
        ids = rows.detach().any(dim=-1).T.float().topk(self.top_k).indices.flatten()
        places = ids * rows.shape[1] + torch.arange(len(ids), device=ids.device) // self.top_k
        results = super().__call__(hidden_states[places], ids[:, None], hidden_states.new_ones(len(ids), 1))
        return results.new_zeros(hidden_states.shape).index_copy_(0, places, results)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if runs_grouped(self):
            return grouped_forward(self, hidden_states, top_k_index, top_k_weights)
        # For sizes that no grouped matmul takes: the model's own code, on all rows.
        count = len(hidden_states)
        places = top_k_index.flatten() * count + torch.arange(count, device=hidden_states.device)
        rows = hidden_states.new_zeros(self.num_experts * count, hidden_states.shape[-1])
        return super().forward(rows.index_copy_(0, places, hidden_states))[places] * top_k_weights
