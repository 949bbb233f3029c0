name: gpt2
type: gpt2
path: openai-community/gpt2
config:
  vocab_size: 50257
  n_embd: 768
  n_layer: 12
  n_head: 12
  n_positions: 1024
