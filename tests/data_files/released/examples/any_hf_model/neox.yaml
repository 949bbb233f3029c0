# A family that the launcher has no file for, from random weights. From this folder:
#
#     launch --config-dir . --config-name neox parallel.mp=2
#
# For a published model, give `model.path: EleutherAI/pythia-70m` in place of type, tokenizer and config.
defaults: [config, _self_, override model: hf]
model:
  type: gpt_neox
  tokenizer: bytes
  config:
    vocab_size: 256
    hidden_size: 48
    intermediate_size: 96
    num_attention_heads: 3
    num_hidden_layers: 2
data:
  seq_len: 32
optim:
  lr: 1.0e-2
train:
  steps: 6
  global_batch: 4
  micro_batch: 4
