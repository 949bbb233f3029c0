# Teach the base model of SmolLM2 to chat and to call a tool, with a template of our own. From this folder:
#
#     launch --config-dir . --config-name ferries run.dir=run
#     launch export run ferries --dtype bf16
#     python ask.py ferries
defaults: [config, _self_, override model: hf, override data: chat]
model:
  path: HuggingFaceTB/SmolLM2-135M
data:
  path: chats.jsonl
  chat_template: template.jinja
  seq_len: 160
optim:
  lr: 3.0e-4
train:
  steps: 30
  global_batch: 3
