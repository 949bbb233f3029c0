# Three samples of text to each chat, whatever the sizes of the files. From this folder:
#
#     launch --config-dir . --config-name mixed parallel.dp=2
defaults: [config, _self_]
data:
  seq_len: 48
  mixture:
    - {path: facts.csv, weight: 3}
    - {path: chats.jsonl, kind: chat, weight: 1}
train:
  steps: 4
  global_batch: 4
