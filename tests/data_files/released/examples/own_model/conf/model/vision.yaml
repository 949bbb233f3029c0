# @package _global_
model:
  name: vision
  _target_: vision.VisionTransformer
  args: {width: 30, heads: 3, depth: 3}
  input_shape: [1, 12, 12]
  # This much would be inferred too. Written down, a split that cannot be had is an error, not a warning.
  plan:
    layers: blocks.*
    styles:
      attention.qkv: fused
      attention.out: row
      mlp.0: column
      mlp.2: row
    units: [patches, blocks.*.mlp]
data:
  _target_: vision.Stripes
loss:
  _target_: vision.smoothed_loss
  args: {smoothing: 0.05}
optim:
  lr: 3.0e-3
train:
  steps: 15
  micro_batch: 4
