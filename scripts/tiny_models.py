"""A tiny config for any causal-LM or image-text type of transformers, made by shrinking its default one."""

import re
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from launcher.config.schema.model import ModelConfig
from launcher.models.architecture import load_architecture
from launcher.models.building import auto_class

VOCAB, LAYERS, HEADS, HEAD_DIM, EXPERTS = 101, 4, 4, 16, 4
WIDTH = HEADS * HEAD_DIM

# The first pattern that matches a key gives its value.
_SIZES = {
    r"vocab_size(_per_layer_input)?$": VOCAB,
    r"^(num_hidden_layers|n_layers?|num_layers|(num_)?(de|en)coder_layers|num_blocks|depth)$": LAYERS,
    r"^indexer_kv_heads$": 1,
    # With few heads, an indexer's scores tie at zero, and the length of the row decides which tokens it picks.
    r"^index_n_heads$": 16,
    r"^(index_topk|floor_scale)$": 4,
    r"(key_value_heads|kv_heads|kv_n_heads|key_heads|query_groups)$": HEADS // 2,
    r"(heads|n_head)$": HEADS,
    r"^(qk_rope_head_dim|qk_nope_head_dim|rotary_dim)$": HEAD_DIM // 2,
    r"(head_dim|head_size|d_head|dim_head|kv_channels|query_pre_attn_scalar|lora_rank|d_state|state_size)$": HEAD_DIM,
    r"(intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_inner|d_?ff|dim_ff|feed_forward_size|mlp_dim)": 48,
    r"^(hidden_size|d_model|n_embd|emb_dim|embedding_(dim|size)|word_embed_proj_dim|lru_width)$": WIDTH,
    r"^(text_hidden_size|codebook_dim|adapter_in_dim|projection_dim|image_token_embed_dim)$": WIDTH,
    r"^(attention_hidden_size|(in|out)put_embedding_size|out_hidden_size)$": WIDTH,
    r"(experts_per_tok|experts_per_token|moe_topk|moe_k|top_k_experts)$": 2,
    r"(num_experts|local_experts|routed_experts|zero_expert_num)$": EXPERTS,
    r"^(n_group|topk_group|first_k_dense_replace|num_dense_layers)$": 1,
    r"^(sliding_window|sliding_window_size|window_size|attention_window_size|local_attention)$": 6,
    r"(chunk_size|_per_layer_input|_rank)$": 8,
    r"^num_kv_shared_layers$": 2,
    r"_token_(id|index)$": VOCAB - 2,
}
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
# How many of a head's frequencies go by time, height and width. They add up to half of its rotated dims.
_ROTARY_SECTIONS = dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni_thinker", "paddleocr_vl"), (2, 3, 3))
_ROTARY_SECTIONS |= dict.fromkeys(("glm4v", "glm46v", "glm_ocr", "glmga"), (2, 3, 3))
_ROTARY_SECTIONS |= {
    "cosmos3_edge": (4, 2, 2),
    "ernie4_5_vl_moe": (3, 3, 2),
    "glm4v_moe": (2, 1, 1),
    "hy_v4_vl": (2, 1, 1),
}
_IMAGE_WORDS = {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4, "<|extra_204|>": 5}}
_WINDOWS = ["sliding_attention", "full_attention"] * 2
_SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": _WINDOWS, "use_double_wide_mlp": True}
_SHARED_KEYS_IN_TEXT = {f"text_config.{key}": value for key, value in _SHARED_KEYS.items()}
# Sizes that no pattern gives, and features that the published models have and the default config has not.
_PARTICULAR: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA_2 | {"attn_layer_indices": [1]},
    "chameleon": _IMAGE_WORDS | {"vq_config.base_channels": 32, "vq_config.channel_multiplier": [1, 1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 6}},
    "dots1": {"n_shared_experts": 1},
    "emu3": _IMAGE_WORDS | {"vq_config.base_channels": 32, "vq_config.channel_multiplier": [1, 1, 1, 2]},
    "falcon_h1": _MAMBA_2 | {"mamba_d_ssm": 128},
    "gemma4": _SHARED_KEYS_IN_TEXT,
    "gemma4_text": _SHARED_KEYS,
    "gemma4_unified": _SHARED_KEYS_IN_TEXT,
    "gemma4_unified_text": _SHARED_KEYS,
    "glm_moe_dsa": {"indexer_types": ["full", "shared", "shared", "full"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA_2 | _HYBRID,
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "molmo2": {"adapter_config.vision_feature_layer": [3, 1]},
    "molmo3": {"adapter_config.vision_feature_layer": [3, 1]},
    "nemotron_h": {"n_groups": 4},
    "qwen2_vl": {"vision_config.embed_dim": WIDTH},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_values(model_type: str) -> dict[str, Any]:
    """Values for `model.config`. Dropout is off, and encoders that can be decoders are."""
    values = _shrunk(transformers.CONFIG_MAPPING[model_type]().to_dict()) | _PARTICULAR.get(model_type, {})
    if model_type in _ROTARY_SECTIONS:
        values["text_config.rope_parameters.mrope_section"] = list(_ROTARY_SECTIONS[model_type])
    return values


def published_class(model_type: str) -> Any:
    has_images = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if has_images else auto_class(model_type)


def published_model(model_type: str, **values: Any) -> Any:
    """A tiny model of the class that this type's weights are published with, towers included."""
    config = load_architecture(ModelConfig(type=model_type, config=tiny_values(model_type) | values))
    torch.manual_seed(0)
    model = published_class(model_type).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        # Biases of zero and norms of one would hide a bias added twice, or a norm's weight on the wrong head.
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):  # Each word's experts, which only a trained model has.
                table.copy_(torch.rand(len(table), EXPERTS).argsort()[:, : table.shape[1]])
    return model


def _shrunk(values: dict[str, Any]) -> dict[str, Any]:
    layers = next((values[key] for key in values if _size_for(key) is LAYERS and re.search("layer", key)), None)
    changes: dict[str, Any] = {}
    for key, value in values.items():
        size = _size_for(key)
        if isinstance(value, dict) and "model_type" in value:
            changes[key] = value | _shrunk(value)
        elif isinstance(value, list | tuple) and len(value) == layers and key != "attention_types":
            changes[key] = [size] * LAYERS if size else _each_kind(list(value))
        elif key.endswith("_token_id") and isinstance(value, list | tuple):
            changes[key] = size
        elif key == "per_layer_config":
            changes[key] = {}
        elif value is None and re.search("^head_dim|key_value_heads|experts_per_tok|routed_experts", key):
            changes[key] = size
        elif type(value) is int and value and size:
            changes[key] = min(value, size) if key.endswith("_token_id") or "layers" in key else size
        elif isinstance(value, float) and re.search("dropout|pdrop|layerdrop|drop_path|jitter", key):
            changes[key] = 0.0
        elif key in ("is_decoder", "causal"):
            changes[key] = True
    if "kv_lora_rank" in values and values.get("num_key_value_heads") == values.get("num_attention_heads"):
        changes["num_key_value_heads"] = HEADS
    if values.get("qk_rope_head_dim") and values.get("head_dim") == values["qk_rope_head_dim"]:
        changes["head_dim"] = HEAD_DIM // 2
    return changes


def _size_for(key: str) -> int | None:
    return next((size for pattern, size in _SIZES.items() if re.search(pattern, key)), None)


def _each_kind(per_layer: list[Any]) -> list[Any]:
    kinds = list({str(kind): kind for kind in per_layer}.values())
    return (kinds * LAYERS)[:LAYERS]
