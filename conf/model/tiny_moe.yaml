# @package _global_
# A Mixtral of 0.5M parameters that reads bytes.
model:
  name: tiny_moe
  type: mixtral
  tokenizer: bytes
  config:
    vocab_size: 256
    hidden_size: 64
    intermediate_size: 64
    num_hidden_layers: 4
    num_attention_heads: 8
    num_key_value_heads: 4
    num_local_experts: 8
    num_experts_per_tok: 2
    router_aux_loss_coef: 0.01
    max_position_embeddings: 8192
    tie_word_embeddings: false
optim:
  lr: 3.0e-3
