# LoRA on SmolLM2, exported both ways. From this folder:
#
#     launch --config-dir . --config-name lora parallel.mp=2 run.dir=run
#     launch export run adapter --format peft
#     launch export run merged
defaults: [config, _self_, override model: hf]
model:
  path: HuggingFaceTB/SmolLM2-135M
  lora:
    r: 8
    alpha: 16
    target_modules: [q_proj, v_proj, down_proj]
optim:
  lr: 1.0e-3
train:
  steps: 10
  global_batch: 4
