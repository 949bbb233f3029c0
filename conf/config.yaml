# Later entries win. `schema` is every key at its default (launcher/config/schema).
defaults:
  - schema
  - data: text
  - objective: lm
  - optim: adamw
  - lr_schedule: constant
  - engine: torch
  - cluster: local
  - hardware: auto
  - model: tiny  # After the others, so that a preset can set their keys.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  job:
    name: launch
    chdir: false
  output_subdir: null
  # With microseconds, so that two launches at once get two folders.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S_%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S_%f}
