"""Tiny real models whose sizes divide by nothing convenient."""

import torch
import transformers

from tests.parity.current import CURRENT

VOCAB = 101
_LLAMA = {
    "vocab_size": VOCAB,
    "hidden_size": 40,
    "intermediate_size": 50,
    "num_hidden_layers": 4,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 60,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MOE = _LLAMA | {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_GPT2 = {"vocab_size": VOCAB, "n_embd": 40, "n_head": 5, "n_layer": 4, "n_inner": 50, "n_positions": 32}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2}

MODELS = {
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True}),
    "llama_7_layers": ("llama", _LLAMA | {"num_hidden_layers": 7, "attention_bias": True, "mlp_bias": True}),
    "llama_2_heads": ("llama", _LLAMA | {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA),
    "gpt2": ("gpt2", _GPT2 | _NO_DROPOUT),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 4}),
    "gemma2": ("gemma2", _LLAMA | {"sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5}),
    "granite": (
        "granite",
        _LLAMA
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    ),
    "mixtral": ("mixtral", _MOE | {"intermediate_size": 40, "num_local_experts": 5}),
    "qwen2_moe": (
        "qwen2_moe",
        _MOE | {"num_experts": 4, "moe_intermediate_size": 18, "shared_expert_intermediate_size": 22},
    ),
    "qwen3_moe": ("qwen3_moe", _MOE | {"num_experts": 8, "moe_intermediate_size": 32, "mlp_only_layers": [1]}),
}


def save_model(name, folder, change=None):
    model_type, values = (MODELS | CURRENT)[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **values))
    with torch.no_grad():
        # Biases of zero and norms of one would hide a bias added twice, or a norm's weight on the wrong head.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        for key, table in model.named_buffers():
            if key.endswith("tid2eid"):  # Each word's experts, which only a trained model has.
                table.copy_(torch.rand(len(table), model.config.n_routed_experts).argsort()[:, : table.shape[1]])
        if change:
            change(model)
    model.save_pretrained(folder)
