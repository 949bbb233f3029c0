name: qwen3_5_9b
type: qwen3_5
path: Qwen/Qwen3.5-9B
config:
  text_config:
    vocab_size: 248320
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 32
    num_attention_heads: 16
    num_key_value_heads: 4
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    linear_conv_kernel_dim: 4
    max_position_embeddings: 262144
    rms_norm_eps: 1.0e-6
    rope_parameters:
      rope_type: default
      rope_theta: 10000000.0
      partial_rotary_factor: 0.25
      mrope_interleaved: true
      mrope_section: [11, 11, 10]
    eos_token_id: 248044
  vision_config:
    depth: 27
    hidden_size: 1152
    intermediate_size: 4304
    num_heads: 16
    out_hidden_size: 4096
  image_token_id: 248056
  video_token_id: 248057
  vision_start_token_id: 248053
  vision_end_token_id: 248054
  tie_word_embeddings: false
