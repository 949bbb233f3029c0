# @package _global_
model:
  name: unet
  _target_: unet.UNet
  args: {channels: 8, depth: 2}
  input_shape: [1, 12, 46]
  plan:
    styles: {.: spatial}
data:
  _target_: unet.Discs
  args: {height: 12, width: 46}
optim:
  lr: 1.0e-2
train:
  steps: 15
  global_batch: 4
  micro_batch: 4
