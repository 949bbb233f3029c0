name: gemma4_31b
type: gemma4
path: google/gemma-4-31B
config:
  text_config:
    vocab_size: 262144
    hidden_size: 5376
    intermediate_size: 21504
    num_hidden_layers: 60
    num_attention_heads: 32
    num_key_value_heads: 16
    num_global_key_value_heads: 4
    head_dim: 256
    global_head_dim: 512
    attention_k_eq_v: true
    sliding_window: 1024
    use_bidirectional_attention: vision
    hidden_size_per_layer_input: 0
    final_logit_softcapping: 30.0
    max_position_embeddings: 262144
  vision_config:
    hidden_size: 1152
    intermediate_size: 4304
    num_hidden_layers: 27
    num_attention_heads: 16
    num_key_value_heads: 16
    head_dim: 72
    standardize: true
  tie_word_embeddings: true
