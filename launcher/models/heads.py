"""Telling a model's own code how many heads it has left."""

import copy
from functools import partial, reduce
from typing import Any

from torch import Tensor, nn

from launcher.models.analysis.trace import AttentionCall
from launcher.models.attention import follow_queries, wrap_attention
from launcher.models.patterns import PlanPatterns
from launcher.shards.box import even_ranges
from launcher.shards.heads import partition_heads
from launcher.shards.model_plan import HeadGroups, Heads, ParallelBlock

_QUERY_COUNTS = ("num_heads", "num_attention_heads", "n_head", "n_heads")
_KEY_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_head", "n_kv_heads")
_WIDTHS = ("all_head_size", "embed_dim", "hidden_size", "inner_dim")


def keep_share(home: nn.Module, block: ParallelBlock, rank: int, ranks: int) -> None:
    """Set the attributes in a block's home to one rank's share."""
    if block.groups:
        keep_groups(home, block.groups, len(even_ranges(block.groups.count, ranks)[rank]))
    elif block.attention and block.heads:
        attention = home.get_submodule(block.attention.removeprefix(block.home).removeprefix("."))
        keep_heads(attention, block.heads, rank, ranks)


def keep_groups(home: Any, groups: HeadGroups, count: int) -> None:
    """Set the attributes in a block's home for `count` groups of heads, whatever they were set for before."""
    if any(path.startswith("config.") for path in groups.attributes):
        home.config = copy.copy(home.config)
    for path, each in groups.attributes.items():
        *holders, name = path.split(".")
        vars(reduce(getattr, holders, home))[name] = each * count


def keep_heads(module: Any, heads: Heads, rank: int, ranks: int) -> None:
    """Set the attributes of an attention module to one rank's share of its heads."""
    share = partition_heads(heads.queries, heads.keys, ranks)[rank]
    holders = [vars(module)]
    if hasattr(module, "config"):
        module.config = copy.copy(module.config)
        holders.append(vars(module.config))
    counts = dict.fromkeys(_KEY_COUNTS, len(share.keys)) | dict.fromkeys(heads.counts, len(share.queries))
    for holder in holders:
        holder.update({name: count for name, count in counts.items() if name in holder})
    for name in heads.widths:
        setattr(module, name, getattr(module, name) // heads.queries * len(share.queries))
    if heads.by_interface:
        wrap_attention(module, partial(_attend, share.key_of_query))


def find_heads(module: nn.Module, call: AttentionCall | None, width: int, patterns: PlanPatterns) -> Heads | None:
    """From the module's attention call if it made one, else from its attributes. `width` is that of all heads."""
    values, counts = vars(module), (*patterns.head_counts, *_QUERY_COUNTS)
    if call:
        queries, keys = call.query.shape[1], call.key.shape[1]
    else:
        queries = next((values[name] for name in counts if isinstance(values.get(name), int)), 0)
        keys = next((values[name] for name in _KEY_COUNTS if isinstance(values.get(name), int)), queries)
    if not queries or not keys or width % queries or queries % keys:
        return None
    widths = {name for name in _WIDTHS if values.get(name) == width} | (values.keys() & patterns.head_widths)
    return Heads(queries, keys, list(counts), sorted(widths), call is not None)


def _attend(key_of_query: list[int] | None, inner: Any, module: Any, query: Tensor, *rest: Any, **options: Any) -> Any:
    key, value, mask = rest
    key, value = follow_queries(key, key_of_query), follow_queries(value, key_of_query)
    return inner(module, query, key, value, mask, **options)
