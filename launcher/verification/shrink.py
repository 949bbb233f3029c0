"""Smaller degrees and a smaller model, with every split that was uneven still uneven."""

import re
from functools import partial
from itertools import count
from typing import Any

from launcher.models.blueprint import Blueprint
from launcher.shards.heads import partition_heads
from launcher.topology import Degrees
from launcher.topology.axes import WEIGHT_AXES
from launcher.topology.choices import smaller_degrees

_HEAD_DIM = 8
_WIDTH_KEY = re.compile(r"(intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_ff)(_mlp)?$")
_HEAD_KEYS = ("head_dim", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "query_pre_attn_scalar")
_LAYERS_KEY = re.compile("num_hidden_layers|n_layers?|num_(decoder_)?layers|(en|de)coder_layers|depth")
_OUTPUT_KEY = re.compile("out_hidden_size|projection_dim|text_hidden_size")
_RANK_KEYS = ("q_lora_rank", "kv_lora_rank")


def shrink_degrees(degrees: Degrees, blueprint: Blueprint, most_ranks: int) -> Degrees:
    """The least degrees that share this model's heads, experts and rows out as awkwardly as `degrees` do."""
    heads = {(call.query.shape[1], call.key.shape[1]) for call in blueprint.trace.attention.values()}
    experts = {blueprint.model.get_submodule(name).num_experts for name in blueprint.parts.experts}
    widths = {shape[-1] for shape in list(blueprint.shapes.values())[:1] if shape}

    def head_hazards(ranks: int) -> set[str]:
        hazards = {"groups" for block in blueprint.plan.blocks if block.groups and block.groups.count % ranks}
        for queries, keys in heads:
            shares = partition_heads(queries, keys, ranks)
            if queries % ranks:
                hazards.add("uneven")
            if sum(len(share.keys) for share in shares) > keys:
                hazards.add("shared")
            if any(share.key_of_query for share in shares):
                hazards.add("ragged")
        return hazards

    def uneven(sizes: set[int], ranks: int) -> set[str]:
        return {str(size) for size in sizes if size % ranks}

    return smaller_degrees(degrees, head_hazards, partial(uneven, experts), partial(uneven, widths), most_ranks)


def smaller_architecture(blueprint: Blueprint, old: Degrees, new: Degrees, stages: tuple[int, int]) -> dict[str, Any]:
    """The config values to change. Heads and experts keep their numbers. `stages` is (before, after)."""
    whole, text = blueprint.hf_config, blueprint.hf_config.get_text_config()
    if blueprint.labels:
        return _fewer_layers(whole.to_dict(), max(2, -(-stages[1] // len(blueprint.parts.stacks))))
    changes = _smaller_text_model(text, blueprint, old, new, stages)
    if blueprint.inputs:
        changes = {key: value for key, value in changes.items() if not re.search("vocab_size|_token_id$", key)}
    if text is whole:
        return changes
    inner: dict[str, Any] = {key: getattr(whole, key, None) for key in whole.sub_configs}
    name = text_section(whole)
    if blueprint.inputs:
        return {f"{name}.{key}": value for key, value in changes.items()} | _smaller_towers(whole, text, name, changes)
    # The other towers never run. One layer of each shows that they are kept.
    towers = {
        f"{key}.{config.attribute_map.get('num_hidden_layers', 'num_hidden_layers')}": 1
        for key, config in inner.items()
        if hasattr(config, "num_hidden_layers") and config is not text
    }
    return {f"{name}.{key}": value for key, value in changes.items()} | towers


def text_section(whole: Any) -> str:
    """The key under which a composite config holds its text model's. Empty for any other config."""
    return next((key for key in whole.sub_configs if getattr(whole, key, None) is whole.get_text_config()), "")


def _fewer_layers(values: dict[str, Any], kept: int) -> dict[str, Any]:
    """The rows decide the other sizes of such a model, or of a tower."""
    counts = {key: value for key, value in values.items() if _LAYERS_KEY.fullmatch(key) and (value or 0) > kept}
    changes: dict[str, Any] = dict.fromkeys(counts, kept)
    for key, value in values.items():
        if counts and isinstance(value, list) and re.search("layer_types|indexes$", key):
            changes[key] = value[:kept] if key == "layer_types" else [kept - 1][: len(value)]
    return changes


def _smaller_towers(whole: Any, text: Any, text_name: str, changes: dict[str, Any]) -> dict[str, Any]:
    """They keep their widths, but must give what the smaller text model takes."""
    found: dict[str, Any] = {}
    width = changes.get("hidden_size", text.hidden_size)
    for name in ("", *(name for name in whole.sub_configs if name != text_name and getattr(whole, name, None))):
        values = (getattr(whole, name) if name else whole).to_dict()
        own = _fewer_layers(values, 2) if name else {}
        own |= {key: width for key in values if _OUTPUT_KEY.fullmatch(key) and values[key] == text.hidden_size}
        if "embed_dim" in values and values.get("hidden_size") == text.hidden_size:
            own["hidden_size"] = width
        found |= {f"{name}.{key}".lstrip("."): value for key, value in own.items()}
    if "mrope_section" in (getattr(text, "rope_parameters", None) or {}):
        found[f"{text_name}.rope_parameters.mrope_section"] = [2, 1, 1]  # They add up to half of a head.
        found[f"{text_name}.rope_parameters.partial_rotary_factor"] = 1.0
    return found


def _smaller_text_model(
    hf_config: Any, blueprint: Blueprint, old: Degrees, new: Degrees, stages: tuple[int, int]
) -> dict[str, Any]:
    values, old_ranks, new_ranks = hf_config.to_dict(), old.size(*WEIGHT_AXES), new.size(*WEIGHT_AXES)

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
            changes[key] = _smaller_width(value, old_ranks, new_ranks)
    vocab = changes[key_of("vocab_size")] = like(blueprint.vocab_size, old_ranks, new_ranks, least=256)
    changes |= {key: vocab - 1 for key, value in values.items() if key.endswith("_token_id") and value is not None}

    layers, kinds = len(blueprint.parts.stacks[-1]), values.get("layer_types")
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


def _smaller_width(width: int, old_ranks: int, new_ranks: int) -> int:
    """Experts are split in runs of 8 where their width allows it, so both the runs and the width may be uneven."""
    smaller = 16 * new_ranks
    if old_ranks > 1 and width % 8:
        smaller += 1
    elif width // 8 % old_ranks:
        smaller += 8
    if width % old_ranks and smaller % new_ranks == 0:
        smaller += 1
    return smaller


def like(size: int, old_parts: int, new_parts: int, least: int) -> int:
    """The smallest size from `least` up that `new_parts` divides just if `old_parts` divides `size`."""
    uneven = size % old_parts > 0 and new_parts > 1
    return next(n for n in count(least) if (n % new_parts > 0) == uneven)
