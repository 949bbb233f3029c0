# Short chats share a sample, and none attends to another, also where the sample is split over ranks. From this folder:
#
#     launch --config-dir . --config-name packed parallel.cp=2
defaults: [config, _self_, override data: chat]
data:
  path: chats.jsonl
  seq_len: 128
  pack: true
  shuffle: false
train:
  steps: 4
  global_batch: 2
