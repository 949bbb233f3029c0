# The config and every step's metrics in Weights & Biases, here with no account and no network. From this folder:
#
#     pip install 'parallel-launcher[wandb]'
#     export WANDB_MODE=offline
#     launch --config-dir . --config-name tracked run.dir=run
#     wandb sync run/wandb/offline-*
defaults: [config, _self_]
track:
  wandb: true
  project: first-steps
data:
  seq_len: 32
train:
  steps: 3
  global_batch: 2
