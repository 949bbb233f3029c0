# Teach a vision-language model to name drawn shapes, on four ranks. From this folder:
#
#     python draw.py
#     launch --config-dir . --config-name smolvlm run.dir=run
#     launch export run namer
#     python ask.py namer
defaults: [config, _self_, override model: hf, override data: chat]
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze: [vision_model]
data:
  path: chats.jsonl
  seq_len: 64
  # One tile of 256 pixels, which takes 16 tokens, in place of 17 tiles of 512. The export gets these settings too.
  processor:
    do_image_splitting: false
    max_image_size: {longest_edge: 256}
    size: {longest_edge: 256}
    image_seq_len: 16
parallel:
  mp: 2
  pp: 2
optim:
  lr: 1.0e-4
train:
  steps: 12
  global_batch: 4
  micro_batch: 2
