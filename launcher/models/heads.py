"""Telling a model's own code how many heads it has left."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from launcher.models.analysis.trace import AttentionCall
from launcher.models.attention import follow_queries, wrap_attention
from launcher.models.layout import partition_heads
from launcher.models.patterns import PlanPatterns

_QUERY_COUNTS = ("num_heads", "num_attention_heads", "n_head", "n_heads")
_KEY_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_head", "n_kv_heads")
_WIDTHS = ("all_head_size", "embed_dim", "hidden_size", "inner_dim")


@dataclass(frozen=True)
class Heads:
    """An attention module's heads, and the names of its attributes that follow their number."""

    queries: int
    keys: int
    counts: tuple[str, ...]
    widths: tuple[str, ...]
    by_interface: bool
    """Whether it attends through transformers' interface, where key/value heads can be made to follow any share."""

    def keep_share(self, module: Any, rank: int, ranks: int) -> None:
        share = partition_heads(self.queries, self.keys, ranks)[rank]
        holders = [vars(module)]
        if hasattr(module, "config"):
            module.config = copy.copy(module.config)
            holders.append(vars(module.config))
        counts = dict.fromkeys(_KEY_COUNTS, len(share.keys)) | dict.fromkeys(self.counts, len(share.queries))
        for holder in holders:
            holder.update({name: count for name, count in counts.items() if name in holder})
        for name in self.widths:
            setattr(module, name, getattr(module, name) // self.queries * len(share.queries))
        if self.by_interface:
            wrap_attention(module, partial(_attend, share.key_of_query))


def find_heads(module: nn.Module, call: AttentionCall | None, width: int, plan: PlanPatterns) -> Heads | None:
    """From the module's attention call if it made one, else from its attributes. `width` is that of all heads."""
    values, counts = vars(module), (*plan.head_counts, *_QUERY_COUNTS)
    if call:
        queries, keys = call.query.shape[1], call.key.shape[1]
    else:
        queries = next((values[name] for name in counts if isinstance(values.get(name), int)), 0)
        keys = next((values[name] for name in _KEY_COUNTS if isinstance(values.get(name), int)), queries)
    if not queries or not keys or width % queries or queries % keys:
        return None
    widths = {name for name in _WIDTHS if values.get(name) == width} | (values.keys() & plan.head_widths)
    return Heads(queries, keys, counts, tuple(sorted(widths)), call is not None)


def _attend(key_of_query: list[int] | None, inner: Any, module: Any, query: Tensor, *rest: Any, **options: Any) -> Any:
    key, value, mask = rest
    key, value = follow_queries(key, key_of_query), follow_queries(value, key_of_query)
    return inner(module, query, key, value, mask, **options)
