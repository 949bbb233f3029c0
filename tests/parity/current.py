"""Tiny models of this year's families, each with what sets it apart switched on."""

_COMMON = {
    "vocab_size": 101,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 60,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DENSE = _COMMON | {"intermediate_size": 48, "head_dim": 8}
_DELTA_NET = _COMMON | {
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
    "router_aux_loss_coef": 0.5,
}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_INDEXER = {"index_topk": 4, "index_head_dim": 8, "index_n_heads": 16, "q_lora_rank": 16}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}

CURRENT = {
    "qwen3_5": ("qwen3_5_text", _DELTA_NET | {"intermediate_size": 48}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _QWEN_EXPERTS | {"intermediate_size": 48, "mlp_only_layers": [2]}),
    # Keys and values that later layers share, an embedding for each layer, and wider heads in the full layers.
    "gemma4": (
        "gemma4_text",
        _DENSE
        | _WINDOWS
        | {"num_kv_shared_layers": 2, "global_head_dim": 16, "use_double_wide_mlp": True}
        | {"vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 3.0},
    ),
    # The larger ones: experts beside the MLP, and keys that serve as values.
    "gemma4_moe": (
        "gemma4_text",
        _DENSE
        | _WINDOWS
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 16}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
        | {"hidden_size_per_layer_input": 0},
    ),
    "gpt_oss": ("gpt_oss", _DENSE | _WINDOWS | _LOCAL_EXPERTS | {"router_aux_loss_coef": 0.5, "swiglu_limit": 1.0}),
    "nemotron_h": (
        "nemotron_h",
        {key: value for key, value in _DENSE.items() if key != "num_hidden_layers"}
        | _ROUTED_EXPERTS
        | {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"]}
        | {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 4, "ssm_state_size": 4, "chunk_size": 8}
        | {"moe_shared_expert_intermediate_size": 24},
    ),
    "lfm2": (
        "lfm2",
        _COMMON
        | {"intermediate_size": 48, "block_auto_adjust_ff_dim": False, "conv_bias": True}
        | {"layer_types": ["conv", "full_attention", "conv", "conv"]},
    ),
    # Several residual streams, compressed keys, an index of them, and a router that goes by the token's id.
    "deepseek_v4": (
        "deepseek_v4",
        _COMMON
        | _ROUTED_EXPERTS
        | _INDEXER
        | {"num_key_value_heads": 1, "head_dim": 16, "partial_rotary_factor": 0.25, "sliding_window": 5}
        | {"o_groups": 4, "o_lora_rank": 8, "hc_mult": 2, "hc_sinkhorn_iters": 3, "router_aux_loss_coef": 0.0}
        | {"layer_types": ["sliding_attention", *["compressed_sparse_attention", "heavily_compressed_attention"] * 2]}
        | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 6}}
        | {"mlp_layer_types": ["hash_moe", "moe", "hash_moe", "moe"]},
    ),
    # Each query sees four tokens, which some layers take from the layer before.
    "glm_moe_dsa": (
        "glm_moe_dsa",
        _COMMON
        | _ROUTED_EXPERTS
        | _INDEXER
        | {"num_key_value_heads": 4, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
        | {"intermediate_size": 48, "first_k_dense_replace": 1, "indexer_types": ["full", "shared", "shared", "full"]},
    ),
    # Chunks of six tokens, and layers without rotary positions whose temperature rises every four tokens.
    "llama4": (
        "llama4_text",
        _DENSE
        | _LOCAL_EXPERTS
        | {"attention_chunk_size": 6, "no_rope_layer_interval": 2, "floor_scale": 4, "attn_scale": 0.5}
        | {"intermediate_size_mlp": 40, "moe_layers": [0, 3], "router_aux_loss_coef": 0.0},
    ),
    "olmo3": ("olmo3", _DENSE | _WINDOWS),
    "minimax_m2": ("minimax_m2", _DENSE | _LOCAL_EXPERTS | {"router_aux_loss_coef": 0.0}),
}
