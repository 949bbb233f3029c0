"""Attention dropout with the masks of the unsplit [rows, heads, queries, keys], made a block at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from launcher.attention.blocks import Block
from launcher.errors import RunError
from launcher.randomness.keys import kept_elements, scale_for

_SDPA = functional.scaled_dot_product_attention
_ALL = slice(None)
_BLOCK_QUERIES = 512


@dataclass(frozen=True)
class AttentionDropout:
    """It takes the rate's place among attention's options. Whoever hands on only some heads or tokens narrows it.

    The tensors are the random keys of what this rank has along each dim.
    """

    rate: float
    site: Tensor
    rows: Tensor
    heads: Tensor
    queries: Tensor
    keys: Tensor

    def of_heads(self, heads: range) -> "AttentionDropout":
        return replace(self, heads=self.heads[heads.start : heads.stop])

    def between(self, queries: Sequence[range], keys: Sequence[range]) -> "AttentionDropout":
        return replace(self, queries=_within(self.queries, queries), keys=_within(self.keys, keys))

    def kept(self, rows: slice = _ALL, queries: slice = _ALL, keys: slice = _ALL) -> Tensor:
        """bool [rows, heads, queries, keys]"""
        indices = [self.heads, self.queries[queries], self.keys[keys]]
        return kept_elements(self.rows[rows], self.site, indices, [len(one) for one in indices], self.rate)

    def factors(self, block: Block) -> Tensor:
        """fp32: what the block's attention weights are multiplied by."""
        return self.kept(block.rows, block.queries, block.keys).float().mul_(scale_for(self.rate))


def _within(keys: Tensor, spans: Sequence[range]) -> Tensor:
    return torch.cat([keys[span.start : span.stop] for span in spans])


class DroppingWeights(TorchFunctionMode):
    """Inside, a model's own attention function, be it sdpa or an eager one, takes its mask from `dropout`."""

    def __init__(self, dropout: AttentionDropout) -> None:
        super().__init__()
        self._dropout = dropout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _SDPA:
            return self._attend(*args, **kwargs or {})
        if func is functional.dropout:
            return self._drop(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _drop(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not training or not p:
            return input
        kept = replace(self._dropout, rate=p).kept()
        if kept.shape != input.shape:
            cause = f"the model's attention drops weights of shape {list(input.shape)}, and not {list(kept.shape)}"
            raise RunError(f"{cause}, so their masks cannot be made exact. Set train.dropout=fast.")
        return input * kept * scale_for(p)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """The backward pass makes each block's scores again, so that those of all queries never exist."""
        if enable_gqa:
            key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in (key, value))
        dropout, outputs = replace(self._dropout, rate=dropout_p), []
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        for start in range(0, query.shape[2], _BLOCK_QUERIES):
            span = slice(start, start + _BLOCK_QUERIES)
            mask = attn_mask if attn_mask is None or attn_mask.shape[-2] == 1 else attn_mask[..., span, :]
            attend = partial(_attend_block, dropout, span, is_causal, scale)
            outputs.append(
                checkpoint(attend, query[:, :, span], key, value, mask, use_reentrant=False, preserve_rng_state=False)
            )
        return torch.cat(outputs, dim=2)


def _attend_block(
    dropout: AttentionDropout,
    span: slice,
    is_causal: bool,
    scale: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
) -> Tensor:
    scores = ((query * scale) @ key.mT).float()
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(span.start)
    if mask is not None:
        # Not minus infinity, which would give NaN for padding that sees no key.
        lowest = torch.finfo(scores.dtype).min
        scores = scores.masked_fill(~mask, lowest) if mask.dtype == torch.bool else (scores + mask).clamp(min=lowest)
    weights = scores.softmax(dim=-1).to(value.dtype) * dropout.kept(queries=span)
    return weights @ value * scale_for(dropout.rate)
