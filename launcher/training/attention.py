"""Attention that reads the microbatch's documents, in place of the mask that the model would make of the whole row."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.attention import fused
from launcher.attention.blocks import visible_blocks
from launcher.attention.documents import with_chunks
from launcher.attention.dropout import AttentionDropout
from launcher.models.analysis.attention_kinds import AttentionKind
from launcher.models.analysis.soundness import masks_are_plain
from launcher.models.attention import Attend, as_bias, make_no_masks, scale_of, wrap_attention
from launcher.training.job import Job
from launcher.training.task import Task


def attend_by_document(job: Job) -> None:
    """Where rows are whole documents and the model uses its masks in a way of its own, it keeps them."""
    plan, trace, kinds = job.blueprint.plan, job.blueprint.trace, job.blueprint.plain_attention
    # The checks have refused a model whose rows cannot be packed or split.
    if not job.layout.cuts_documents and not masks_are_plain(job.blueprint):
        return
    mixers = plan.mixers if job.layout.cuts_documents else []
    seq_len, taped = job.config.data.seq_len, job.config.train.recompute == "selective"
    for name in kinds.keys() & trace.attention.keys():
        window, chunk = (size if size and size < seq_len else None for size in kinds[name][:2])
        task = None if mixers and plan.mixer_of(name) else job.task
        attend = partial(_attend, task, kinds[name]._replace(window=window, chunk=chunk), taped)
        # Compiled code would take the chunks as constants.
        wrap_attention(job.model.get_submodule(name), torch.compiler.disable(attend) if chunk else attend)
    text_model = job.model.get_submodule(job.blueprint.text_model)
    make_no_masks(text_model, keeping=[job.model.get_submodule(mixer.name) for mixer in mixers])


def _attend(
    task: Task | None,
    kind: AttentionKind,
    taped: bool,
    own: Attend,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    **options: Any,
) -> tuple[Tensor, Any]:
    """`task` is None inside a mixer, which is given one document at a time."""
    window, chunk, softcap, is_sdpa = kind
    documents = with_chunks(task.batch.documents if task else None, chunk, query, query.shape[2])
    only_causal = documents is None and window is None
    if isinstance(dropout := options.get("dropout"), AttentionDropout):
        scale = scale_of(query, options)
        return fused.attend(query, key, value, documents, window, scale, softcap, options.get("s_aux"), dropout), None
    # The fused kernels have no dropout.
    if not options.get("dropout") and (taped or not only_causal or not is_sdpa):
        scale = scale_of(query, options)
        return fused.attend(query, key, value, documents, window, scale, softcap, options.get("s_aux")), None
    if is_sdpa and query.dtype == torch.float32 and not query.is_cpu:
        # On a GPU the only fp32 kernel that takes grouped heads is the one that keeps all scores.
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in (key, value))
    if not only_causal:
        starts = None if documents is None else documents.starts
        return _block_by_block(starts, window, is_sdpa, own, module, query, key, value, options), None
    if is_sdpa:
        return own(module, query, key, value, None, **options | {"is_causal": True})
    seen = query.new_ones(query.shape[2], query.shape[2], dtype=torch.bool).tril()
    return own(module, query, key, value, as_bias(seen, query), **options)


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
            output = own(module, query[q], key[k], value[k], as_bias(block.seen(query.device), query), **options)
        outputs.append(output[0])
    # Documents come row after row, so their tokens line up in one long row.
    return torch.cat(outputs, dim=1).view(rows, tokens, heads, value.shape[-1])
