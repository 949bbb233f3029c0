# Give ViT a new head, for the classes that the folders name. From this folder:
#
#     python draw.py
#     launch --config-dir . --config-name vit run.dir=run
#     launch export run classifier
defaults: [config, _self_, override model: hf]
model:
  path: google/vit-base-patch16-224
data:
  path: images
  validation_path: images
  augment: [flip]
parallel:
  sharding: 2
optim:
  lr: 1.0e-4
train:
  steps: 6
  global_batch: 4
