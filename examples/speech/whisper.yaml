# Teach Whisper to write down beeps, with its layers in a pipeline. From this folder:
#
#     python beep.py
#     launch --config-dir . --config-name whisper run.dir=run
#     launch export run listener
defaults: [config, _self_, override model: hf]
model:
  path: openai/whisper-tiny
data:
  path: clips
  seq_len: 16
  processor: {language: en, task: transcribe}
parallel:
  pp: 2
optim:
  lr: 1.0e-4
train:
  steps: 9
  global_batch: 2
