"""Which of a model's attention modules our own kernels can compute, and with what settings."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.attention import fused
from launcher.compat.transformers import attention_implementation
from launcher.models.analysis.low_rank_probe import agree, noise
from launcher.models.analysis.trace import AttentionCall, Trace
from launcher.models.attention import as_bias, own_attention, scale_of
from launcher.models.stand_ins import StandIn
from launcher.shards.model_plan import is_inside

_UNDERSTOOD = {"scaling", "dropout", "softcap", "s_aux"}
# These say nothing that the mask and the positions do not.
_HARMLESS = {"sliding_window", "position_ids", "use_cache", "output_attentions", "output_router_logits"}
_TOKENS = 5
_LONG = 2**16


class AttentionKind(NamedTuple):
    window: int | None = None
    """How many tokens a query sees, itself included."""
    chunk: int | None = None
    """A query sees only its own chunk of so many tokens."""
    softcap: float | None = None
    is_sdpa: bool = False
    """Whether the model's own function is torch's, rather than an eager one."""


def plain_attention(model: nn.Module, trace: Trace) -> dict[str, AttentionKind]:
    """The modules whose attention is causal, and whose mask goes to nothing but the sdpa or the eager function."""
    masks = {id(call.mask): call.mask for call in trace.attention.values() if call.mask is not None}
    patterns = {key: _pattern(mask) for key, mask in masks.items()}
    kinds = {}
    for name, call in trace.attention.items():
        module, pattern = model.get_submodule(name), patterns.get(id(call.mask))
        implementation = attention_implementation(module.config)
        if pattern is None or implementation not in ("sdpa", "eager") or len(trace.calls[name]) > 1:
            continue
        if any(is_inside(reader, name) for reader in trace.reading_masks) or _has_odd_option(call):
            continue
        is_sdpa = implementation == "sdpa"
        # transformers' sdpa function ignores a softcap.
        kind = pattern._replace(softcap=None if is_sdpa else call.options.get("softcap") or None, is_sdpa=is_sdpa)
        if (is_sdpa and call.options.get("s_aux") is None) or _computes_alike(name, module, trace, kind):
            kinds[name] = kind
    return kinds


def _has_odd_option(call: AttentionCall) -> bool:
    others = {key: value for key, value in call.options.items() if key not in _UNDERSTOOD | _HARMLESS}
    if others.pop("is_causal", None) is False:
        return True
    return any(isinstance(value, Tensor) or value for value in others.values())


def _pattern(mask: dict[str, Any]) -> AttentionKind | None:
    """From the mask at the places where a window or a chunk would end, and at some in between."""
    size = mask.get("local_size")
    span = size or _LONG
    edges = (span * torch.arange(1, 4)[:, None] + torch.arange(-1, 2)).flatten()
    places = torch.cat([torch.arange(16), edges, torch.linspace(0, 3 * span, 128).long()])
    queries, keys, zero = places[:, None], places[None], torch.zeros((1, 1), dtype=torch.long)
    try:
        seen = mask["mask_function"](zero, zero, queries, keys)
    except (IndexError, RuntimeError):
        return None
    causal = keys <= queries
    expected = {AttentionKind(): causal}
    if size:
        expected[AttentionKind(window=size)] = causal & (keys > queries - size)
        expected[AttentionKind(chunk=size)] = causal & (keys // size == queries // size)
    return next((kind for kind, pattern in expected.items() if (seen == pattern).all()), None)


@torch.no_grad()
def _computes_alike(name: str, module: Any, trace: Trace, kind: AttentionKind) -> bool:
    """Whether a trial shows that the module's own function computes just what ours does."""
    call = trace.attention[name]
    options: dict[str, Any] = call.options | {"dropout": 0.0}
    scale = scale_of(call.query, call.options)
    query, key, value = (
        noise(*like.shape[:2], _TOKENS, like.shape[-1], key=index)
        for index, like in enumerate((call.query, call.key, call.value))
    )
    # Scores as large as the cap.
    query *= (kind.softcap or 1) / scale / query.shape[-1] ** 0.5
    stand_in, sink_scores = StandIn(module, None), None
    if options.get("s_aux") is not None:
        if options["s_aux"].shape != query.shape[1:2]:
            return False
        options["s_aux"] = sink_scores = noise(query.shape[1]) * (kind.softcap or 1)
        # An eager function may read them from the module.
        for weight in trace.sources(call.options["s_aux"]):
            setattr(stand_in, weight.rpartition(".")[2], sink_scores)
    mask = as_bias(torch.ones(_TOKENS, _TOKENS, dtype=torch.bool).tril(), query)
    try:
        theirs = own_attention(module)(stand_in, query, key, value, mask, **options)[0]
    except Exception:  # It reads some other weight of the module, which has no values here.
        return False
    return not theirs.is_meta and agree(
        fused.attend(query, key, value, None, None, scale, kind.softcap, sink_scores), theirs
    )
