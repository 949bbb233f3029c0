"""Smaller degrees and a smaller model, with every split that was uneven still uneven."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from math import gcd, lcm
from typing import Any

from launcher.models.blueprint import Blueprint
from launcher.models.layout import partition_heads
from launcher.topology import Degrees

_HEAD_DIM = 8
_WIDTH_KEY = re.compile(r"(intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_ff)(_mlp)?$")
_HEAD_KEYS = ("head_dim", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "query_pre_attn_scalar")
_RANK_KEYS = ("q_lora_rank", "kv_lora_rank")


def smaller_degrees(degrees: Degrees, blueprint: Blueprint, most_ranks: int) -> Degrees:
    """The least degrees with all the difficulties of `degrees`. Plain replicas are dropped if that is too many."""
    heads = {(call.query.shape[1], call.key.shape[1]) for call in blueprint.trace.attention.values()}
    experts = {blueprint.model.get_submodule(name).num_experts for name in blueprint.parts.experts}
    hidden = max((shape[-1] for shape in list(blueprint.shapes.values())[:1] if shape), default=1)

    def head_trouble(ranks: int) -> Iterator[str]:
        for queries, keys in heads:
            shares = partition_heads(queries, keys, ranks)
            yield from ["uneven"] * bool(queries % ranks)
            yield from ["shared"] * (sum(len(share.keys) for share in shares) > keys)
            yield from ["ragged"] * any(share.key_of_query for share in shares)

    mp = _least(degrees.mp, head_trouble)
    sep = _least(degrees.sep, lambda ranks: head_trouble(ranks * (degrees.mp if ranks == degrees.sep else mp)))
    ep = _least(degrees.ep, lambda ranks: (str(number) for number in experts if number % ranks))
    cp = min(degrees.cp, 2)
    needed = lcm(cp, ep // gcd(ep, sep * mp))
    sharding = lcm(needed, _least(degrees.sharding, lambda ranks: iter(["uneven"] * bool(hidden % ranks))))
    small = Degrees(min(degrees.dp, 2), min(degrees.pp, 2), sharding, sep, mp, cp, ep)
    if degrees.cp_sharding > 1 and small.cp_sharding == 1 and small.world * 2 <= most_ranks:
        small = replace(small, sharding=2 * sharding)
    # Only a pipeline of three or more has a stage that neither embeds nor takes the loss.
    if degrees.pp > 2 and small.world // 2 * 3 <= most_ranks:
        small = replace(small, pp=3)
    return replace(small, dp=1) if small.world > most_ranks else small


def smaller_architecture(blueprint: Blueprint, old: Degrees, new: Degrees, stages: tuple[int, int]) -> dict[str, Any]:
    """The config values to change. Heads and experts keep their numbers. `stages` is (before, after)."""
    whole, text = blueprint.hf_config, blueprint.hf_config.get_text_config()
    changes = _smaller_text_model(text, blueprint, old, new, stages)
    if text is whole:
        return changes
    inner: dict[str, Any] = {key: getattr(whole, key, None) for key in whole.sub_configs}
    name = next(key for key, config in inner.items() if config is text)
    # The other towers never run. One layer of each shows that they are kept.
    towers = {
        f"{key}.{config.attribute_map.get('num_hidden_layers', 'num_hidden_layers')}": 1
        for key, config in inner.items()
        if hasattr(config, "num_hidden_layers") and config is not text
    }
    return {f"{name}.{key}": value for key, value in changes.items()} | towers


def _smaller_text_model(
    hf_config: Any, blueprint: Blueprint, old: Degrees, new: Degrees, stages: tuple[int, int]
) -> dict[str, Any]:
    values = hf_config.to_dict()

    def key_of(name: str) -> str:
        return hf_config.attribute_map.get(name, name)

    changes: dict[str, Any] = {key: _HEAD_DIM for key in _HEAD_KEYS if values.get(key)}
    changes |= {key: 2 * _HEAD_DIM for key in _RANK_KEYS if values.get(key)}
    if "qk_head_dim" in values:
        changes["qk_head_dim"] = 2 * _HEAD_DIM
    heads = getattr(hf_config, "num_attention_heads", 8)
    changes[key_of("hidden_size")] = heads * _HEAD_DIM
    for key, value in values.items():
        if _WIDTH_KEY.search(key) and isinstance(value, int) and value:
            width = 16 * new.mp
            # Experts are dealt out in runs of 8.
            changes[key] = width + (1 if value % 8 else 8 if value // 8 % old.mp else 0) * (old.mp > 1)
            changes[key] += bool(value % old.mp) and changes[key] % new.mp == 0
    vocab = changes[key_of("vocab_size")] = like(blueprint.vocab_size, old.mp, new.mp, least=256)
    changes |= {key: vocab - 1 for key, value in values.items() if key.endswith("_token_id") and value is not None}

    layers, kinds = len(blueprint.parts.layers), values.get("layer_types")
    kept = like(layers, *stages, least=max(2, stages[1]))
    if kinds:
        # Every kind of layer stays, however rare.
        distinct = list(dict.fromkeys(kinds))
        kept = like(layers, *stages, least=max(kept, len(distinct)))
        changes["layer_types"] = (distinct * kept)[:kept]
    if kept >= layers:
        changes.pop("layer_types", None)
    else:
        changes[key_of("num_hidden_layers")] = kept
        for key, value in values.items():
            if isinstance(value, list) and len(value) == layers and key != "layer_types":
                changes[key] = value[-kept:]
        if values.get("first_k_dense_replace"):
            changes["first_k_dense_replace"] = 1
    return {key: value for key, value in changes.items() if values.get(key) != value}


def like(size: int, old_parts: int, new_parts: int, least: int) -> int:
    """The smallest size from `least` up that `new_parts` divides just if `old_parts` divides `size`."""
    uneven = size % old_parts > 0 and new_parts > 1
    return next(n for n in count(least) if (n % new_parts > 0) == uneven)


def _least(degree: int, trouble: Callable[[int], Iterator[str]]) -> int:
    return next((n for n in range(2, degree) if set(trouble(n)) >= set(trouble(degree))), degree)
