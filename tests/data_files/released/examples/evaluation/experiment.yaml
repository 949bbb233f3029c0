# A validation set every 5 steps, with the curves in TensorBoard. From this folder:
#
#     launch --config-dir . --config-name experiment parallel.pp=2
#     tensorboard --logdir outputs
defaults: [config, _self_]
data:
  path: train.jsonl
  validation_path: validation.jsonl
  seq_len: 48
train:
  steps: 12
  global_batch: 4
eval:
  every: 5
track:
  tensorboard: true
