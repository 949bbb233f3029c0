model:
  name: tiny
  type: llama
  path: null
  pretrained: true
  tokenizer: bytes
  config:
    vocab_size: 256
    hidden_size: 8
    intermediate_size: 6
    num_hidden_layers: 2
    num_attention_heads: 2
    num_key_value_heads: 1
    max_position_embeddings: 8192
    tie_word_embeddings: true
  trust_remote_code: false
  _target_: null
  args: {}
  input_shape: []
  plan:
    styles: {}
    layers: null
    units: []
    head_counts: []
    head_widths: []
    inputs: {}
    outputs: {}
    _target_: null
  freeze: []
  trainable: []
  lora:
    r: 0
    alpha: null
    dropout: 0.0
    target_modules: []
data:
  kind: text
  path: text.txt
  column: null
  encoding: null
  split: train
  subset: null
  revision: null
  chat_template: null
  seq_len: 8
  shuffle: true
  pack: false
  mixture: []
  _target_: null
  args: {}
  validation_path: null
  validation_split: validation
  cache_dir: null
loss:
  _target_: null
  args: {}
parallel:
  dp: auto
  mp: 1
  pp: 1
  sharding: auto
  sep: 1
  cp: 1
  ep: 1
  order:
  - dp
  - pp
  - sharding
  - sep
  - mp
  sharding_stage: 1
  sequence_parallel: false
  offload: false
  schedule: 1f1b
  stages_per_rank: 2
  stage_layers: null
  auto: false
nccl: {}
engine:
  name: torch
  config: {}
  compile_ops: false
train:
  steps: 4
  global_batch: 4
  micro_batch: 1
  clip_norm: 1.0
  seed: 0
  precision: auto
  recompute: false
  compile: false
  compile_backend: inductor
  router_aux_weight: null
optim:
  name: adamw
  lr: 0.003
  weight_decay: null
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.0
  _target_: null
  args: {}
lr_schedule:
  name: constant
  warmup_steps: 0
  final_ratio: 0.0
  decay_fraction: 0.2
eval:
  every: 100
  samples: null
track:
  tensorboard: false
  wandb: false
  project: null
  entity: null
  name: null
callbacks: {}
plugins: {}
script: null
script_args: {}
checkpoint:
  enabled: true
  every: null
  minutes: 30.0
  keep: null
  background: true
  resume: auto
  weights_only: false
  restart_data: false
cluster:
  name: slurm
  nodes: 1
  min_nodes: null
  ranks_per_node: auto
  device: cpu
  backend: auto
  rendezvous: null
  timeout: 600.0
  startup_timeout: 1800.0
  node_timeout: 30.0
  grace: 120.0
  max_restarts: 3
  time: null
  partition: null
  account: null
  qos: null
  constraint: null
  gpus_per_node: null
  cpus_per_node: 2
  mem: null
  setup: []
  sbatch: {}
  array_parallelism: null
  wait: false
  dry_run: false
run:
  dir: /FOLDER/queued_sweep/0
hardware:
  name: auto
  device: auto
  devices_per_node: null
  memory_gib: null
  reserved_gib: null
  runtime_mib: null
  peak_tflops: null
  fp32_tflops: null
  matmul_tflops: null
  attention_tflops: null
  memory_gbps: null
  op_microseconds: null
  intra_node_gbps: null
  intra_node_microseconds: null
  inter_node_gbps: null
  inter_node_microseconds: null
  host_gbps: null
tune:
  top: 10
  trials: 0
  steps: 8
bench:
  enabled: false
  min_bytes: 1024
  max_bytes: null
  factor: 4
  repeats: 5
  min_gbps: {}
  max_microseconds: {}
  slow_ratio: 1.5
profile:
  steps: []
  ranks: null
  every: 100
