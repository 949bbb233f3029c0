"""Small real Hugging Face models."""

import torch
import transformers

_LLAMA = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "mixtral": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8},
    "gpt2": {"vocab_size": 101, "n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0},
}


def make_model(kind, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **ARCHITECTURES[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def stored_weights(model):
    """Tied weights under their first name only."""
    return {name: parameter.detach() for name, parameter in model.named_parameters()}
