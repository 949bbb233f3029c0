"""Attention that reads the microbatch's documents, in place of the mask that the model would make of the whole row."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.attention import fused
from launcher.attention.blocks import visible_blocks
from launcher.compat.transformers import attention_implementation
from launcher.models.analysis.low_rank_probe import agree, noise
from launcher.models.analysis.trace import AttentionCall
from launcher.models.attention import Attend, make_no_masks, own_attention, wrap_attention
from launcher.models.blueprint import Blueprint
from launcher.training.job import Job
from launcher.training.task import Task

# Options that are tensors, and need not be cut with the tokens: attention functions ignore the one, and the other has
# a value for each head.
_WHOLE_OPTIONS = ("position_ids", "s_aux")


class _AttentionKind(NamedTuple):
    window: int | None
    is_sdpa: bool
    """Whether the model's own function is torch's, rather than an eager one."""
    softcap: float | None
    """Set where an eager function does nothing but cap the scores."""
    taped: bool


def attend_by_document(job: Job) -> None:
    """Where the model uses its masks in a way of its own, it keeps them."""
    seq_len, calls = job.config.data.seq_len, job.blueprint.trace.attention
    # A plugin that splits the rows has refused the models whose sequences cannot be split.
    if not job.layout.tokens.axes and not _masks_are_plain(job.blueprint, seq_len):
        return
    for name, call in calls.items():
        module, window = job.model.get_submodule(name), call.window
        window = window if window and window < seq_len else None
        is_sdpa = attention_implementation(module.config) == "sdpa"
        softcap = None if is_sdpa else _plain_softcap(module, call)
        kind = _AttentionKind(window, is_sdpa, softcap, taped=job.config.train.recompute == "selective")
        wrap_attention(module, partial(_attend, job.task, kind))
    make_no_masks(job.model.get_submodule(job.blueprint.text_model))


def _masks_are_plain(blueprint: Blueprint, seq_len: int) -> bool:
    """Whether every mask is causal or a window, and goes to nothing but the sdpa or the eager attention function."""
    trace = blueprint.trace
    if not trace.reads_tokens or not trace.attention or trace.reads_masks:
        return False
    for name, call in trace.attention.items():
        if call.mask is None or len(trace.calls[name]) > 1:
            return False
        if attention_implementation(blueprint.model.get_submodule(name).config) not in ("sdpa", "eager"):
            return False
        if any(isinstance(value, Tensor) and option not in _WHOLE_OPTIONS for option, value in call.options.items()):
            return False
    return not blueprint.has_odd_mask(seq_len)


@torch.no_grad()
def _plain_softcap(module: Any, call: AttentionCall) -> float | None:
    """The cap, if a trial shows that the module's own function computes just what ours does with it."""
    softcap = call.options.get("softcap")
    if not softcap or "s_aux" in call.options:
        return None
    options = call.options | {"dropout": 0.0, "scaling": softcap / 4}
    query, key, value = (noise(1, 2, 5, 8, key=name) for name in ("query", "key", "value"))
    mask = _as_bias(torch.ones(5, 5, dtype=torch.bool).tril(), query)
    theirs = own_attention(module)(module, query, key, value, mask, **options)[0]
    return softcap if agree(fused.attend(query, key, value, None, None, softcap / 4, softcap), theirs) else None


def _scale(query: Tensor, options: dict[str, Any]) -> float:
    return query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]


def _attend(
    task: Task,
    kind: _AttentionKind,
    own: Attend,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    **options: Any,
) -> tuple[Tensor, Any]:
    documents, (window, is_sdpa, softcap, taped) = task.batch.documents, kind
    only_causal = documents is None and window is None
    # The fused kernels have no dropout, and know nothing of what else a model's eager function may do.
    if not options.get("dropout") and (softcap or (is_sdpa and (taped or not only_causal))):
        return fused.attend(query, key, value, documents, window, _scale(query, options), softcap), None
    if is_sdpa and query.dtype == torch.float32 and not query.is_cpu:
        # On a GPU the only fp32 kernel that takes grouped heads is the one that keeps all scores.
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in (key, value))
    if not only_causal:
        starts = None if documents is None else documents.starts
        return _block_by_block(starts, window, is_sdpa, own, module, query, key, value, options), None
    if is_sdpa:
        return own(module, query, key, value, None, **options | {"is_causal": True})
    seen = query.new_ones(query.shape[2], query.shape[2], dtype=torch.bool).tril()
    return own(module, query, key, value, _as_bias(seen, query), **options)


# Compiled code would take the documents as constants.
@torch.compiler.disable
def _block_by_block(
    starts: Any,
    window: int | None,
    is_sdpa: bool,
    own: Attend,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """The model's own function on each document, or under a window on each run of its queries."""
    rows, heads, tokens, _ = query.shape
    outputs = []
    for block in visible_blocks(range(tokens), range(tokens), window, starts):
        q, k = block.indices
        if is_sdpa and not block.needs_mask:
            output = own(module, query[q], key[k], value[k], None, **options | {"is_causal": block.is_causal})
        else:
            output = own(module, query[q], key[k], value[k], _as_bias(block.seen(query.device), query), **options)
        outputs.append(output[0])
    # Documents come row after row, so their tokens line up in one long row.
    return torch.cat(outputs, dim=1).view(rows, tokens, heads, value.shape[-1])


def _as_bias(seen: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(1, 1, *seen.shape).masked_fill(~seen, torch.finfo(like.dtype).min)
