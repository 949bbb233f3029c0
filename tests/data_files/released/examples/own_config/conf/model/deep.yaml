# @package _global_
# A preset of your own. The first line lets it set keys of any section. From the folder above conf/:
#
#     launch --config-dir conf model=deep parallel=pipeline train.steps=3
defaults: [tiny, _self_]
model:
  name: deep
  config: {num_hidden_layers: 6}
optim:
  lr: 1e-3
train:
  global_batch: 4
