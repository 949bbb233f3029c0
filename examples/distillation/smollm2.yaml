# SmolLM2-360M teaches the 135M model, on the default text. From this folder:
#
#     launch --config-dir . --config-name smollm2 parallel.sharding=2
defaults: [config, _self_, override model: smollm2_135m, override objective: distill]
objective: {teacher: HuggingFaceTB/SmolLM2-360M, temperature: 2.0}
data: {seq_len: 128}
train: {steps: 8, global_batch: 2}
optim: {lr: 5.0e-5}
