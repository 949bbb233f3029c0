# A click model whose tables are spread over the ranks. From this folder:
#
#     python make_log.py clicks.jsonl
#     launch --config-dir . --config-name clicks parallel.dp=2
defaults: [config, _self_, override model: hf, override data: slots]
model:
  _target_: dlrm.Dlrm
  args:
    rows: {user: 1024, item: 1024, tags: 50}
    numbers: 2
  plan:
    styles: {tables.*: table}
plugins:
  table:
    optimizer: adagrad
    # Users have 64-bit ids, and items have names. Tags are numbered from 1, and are their own rows.
    any_ids: [user, item]
    admit_after: 2
    evict_every: 20
    max_age: 40
data:
  path: clicks.jsonl
  slots: {dense: [dense]}
  validation_fraction: 0.1
loss:
  _target_: torch.nn.BCEWithLogitsLoss
  args: {reduction: sum}
  metrics: [auc, accuracy, mae, rmse]
optim:
  lr: 3.0e-3
  groups: [{match: [tables], lr_scale: 20}]
train:
  steps: 100
  global_batch: 512
  micro_batch: 128
eval:
  every: 20
