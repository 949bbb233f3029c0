# Give DistilBERT a head that tells good reviews from bad ones. From this folder:
#
#     launch --config-dir . --config-name distilbert run.dir=run
#     launch export run classifier
defaults: [config, _self_, override model: hf]
model:
  path: distilbert/distilbert-base-uncased
  task: sequence_classification
data:
  path: reviews.csv
  validation_fraction: 0.25
  seq_len: 32
parallel:
  dp: 2
optim:
  lr: 5.0e-5
train:
  steps: 12
  global_batch: 8
  micro_batch: 4
