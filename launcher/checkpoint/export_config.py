"""An export's config.json: the source's with the run's changes, in words that transformers 4 reads too."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from launcher.checkpoint.describe import config_values
from launcher.checkpoint.folders import Warn
from launcher.checkpoint.published.presets import HOW_IT_IS_STORED, differences
from launcher.models.architecture import config_from

Values = dict[str, Any]
# What transformers 4 calls the base of the rotary frequencies, and the share of a head that is rotated.
_OLD_NAMES = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "gpt_neox_japanese": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
}
_OLD_NAMES_BY_LAYER = {
    "gemma3_text": {"sliding_attention": "rope_local_base_freq"},
    "gemma3n_text": {"sliding_attention": "rope_local_base_freq"},
    "olmo3": {},
    "modernbert-decoder": {"sliding_attention": "local_rope_theta", "full_attention": "global_rope_theta"},
}


def with_changes(stored: Values, before: Any, after: Values, counts: Callable[[str], bool]) -> Values:
    """`stored` is the file that gave the config `before`. It takes `after`'s changes to keys that `counts` accepts."""
    values, old = deepcopy(stored), config_values(before)
    for key, value in after.items():
        inner = getattr(before, key, None) if key in before.sub_configs else None
        if inner is not None and isinstance(value, dict) and isinstance(old.get(key), dict):
            if any(differences(value, old[key])):
                if key == "text_config" and key not in stored:
                    # Old files hold the text model's keys at the top.
                    values = with_changes(values, inner, value, counts)
                else:
                    values[key] = with_changes(stored.get(key) or old[key], inner, value, counts)
        elif key not in HOW_IT_IS_STORED and value != old.get(key) and counts(key):
            values[key] = value
            values |= {alias: value for alias, own in before.attribute_map.items() if own == key and alias in stored}
            if key == "rope_parameters":
                values = {name: one for name, one in values.items() if name not in ("rope_theta", "rope_scaling")}
    return values


def with_dtype(values: Values, dtype: str) -> Values:
    """Under both names, and in each part of a composite config that names a type of its own."""
    inner = {
        key: with_dtype(value, dtype)
        for key, value in values.items()
        if isinstance(value, dict) and (value.get("dtype") or value.get("torch_dtype")) and key.endswith("config")
    }
    return values | inner | {"dtype": dtype, "torch_dtype": dtype}


def for_transformers_4(values: Values, config_class: Any, warn: Warn) -> Values:
    """transformers 4 does not know `rope_parameters`, and would rotate by its defaults without a word."""
    config = config_from(config_class, values)
    both = _with_old_names(values, config)
    try:
        reread = config_from(config_class, both)
        changed = [key for key, _, _ in differences(_meaning(config), _meaning(reread))]
    except Exception as error:  # Configs validate themselves with errors of many kinds.
        changed = [str(error)]
    if changed:
        warn(f"transformers 4 may misread config.json, whose {changed[0]} cannot be written for both versions")
        return values
    return both


def _meaning(config: Any) -> Values:
    """`type` is only the old name of `rope_type`."""
    values = config_values(config)
    (values.get("rope_parameters") or {}).pop("type", None)
    return values


def _with_old_names(values: Values, config: Any) -> Values:
    values = dict(values)
    for key in config.sub_configs:
        if isinstance(values.get(key), dict) and hasattr(getattr(config, key, None), "sub_configs"):
            values[key] = _with_old_names(values[key], getattr(config, key))
    if "rope_parameters" in values and (rope := getattr(config, "rope_parameters", None)):
        values |= _old_rope(rope, config.model_type)
    for alias, key in config.attribute_map.items():
        # The two versions disagree on which name of the experts' count is the alias.
        if "experts" in alias and key in values:
            values.setdefault(alias, values[key])
    return values


def _old_rope(rope: Values, model_type: str) -> Values:
    old: Values = {}
    if "rope_theta" not in rope:
        # The other types whose layers rotate differently are not in transformers 4 at all.
        if (names := _OLD_NAMES_BY_LAYER.get(model_type)) is None:
            return {}
        old = {name: rope[kind]["rope_theta"] for kind, name in names.items() if rope.get(kind)}
        rope = rope.get("full_attention") or {}
    plain = ("rope_theta", "partial_rotary_factor")
    old |= {_OLD_NAMES.get(model_type, {}).get(key, key): rope[key] for key in plain if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in plain}
    if scaling.get("rope_type") == "longrope":
        # Phi-3's config takes exactly these three keys there.
        old["original_max_position_embeddings"] = scaling.get("original_max_position_embeddings")
        scaling = {"type": "longrope"} | {key: value for key, value in scaling.items() if key.endswith("factor")}
    if scaling not in ({}, {"rope_type": "default"}):
        old["rope_scaling"] = scaling
    return old
