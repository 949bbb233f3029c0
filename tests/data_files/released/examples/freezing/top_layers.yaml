# Trains the last two layers, the head and every norm. From this folder:
#
#     launch --config-dir . --config-name top_layers parallel.sharding=2
defaults: [config, _self_]
model:
  freeze: [embed_tokens, "layers.[01]"]
  trainable: ["*norm"]
data:
  seq_len: 32
train:
  steps: 4
  global_batch: 4
