# @package _global_
# A Llama of 0.2M parameters that reads bytes. It fits any mix of degrees 2 on 8 ranks.
model:
  name: tiny
  type: llama
  tokenizer: bytes
  config:
    vocab_size: 256
    hidden_size: 64
    intermediate_size: 176
    num_hidden_layers: 4
    num_attention_heads: 8
    num_key_value_heads: 4
    max_position_embeddings: 8192
    tie_word_embeddings: false
optim:
  lr: 3.0e-3
