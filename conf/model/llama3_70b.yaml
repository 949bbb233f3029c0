name: llama3_70b
type: llama
path: meta-llama/Llama-3.1-70B
config:
  vocab_size: 128256
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  max_position_embeddings: 131072
  rms_norm_eps: 1.0e-5
  rope_parameters:
    rope_type: llama3
    rope_theta: 500000.0
    factor: 8.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192
  tie_word_embeddings: false
  bos_token_id: 128000
  eos_token_id: 128001
