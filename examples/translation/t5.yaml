# Teach T5 to translate into German without being told to, with its encoder and decoder split. From this folder:
#
#     launch --config-dir . --config-name t5 run.dir=run
#     launch export run translator
defaults: [config, _self_, override model: hf]
model:
  path: google-t5/t5-small
data:
  path: sentences.tsv
  columns: {source: english, target: german}
  seq_len: 32
parallel:
  mp: 2
optim:
  lr: 3.0e-4
train:
  steps: 10
  global_batch: 4
  micro_batch: 4
