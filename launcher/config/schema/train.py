from dataclasses import dataclass, field
from typing import Any

from launcher.config.schema.fields import number, one_of, switch_or_count


@dataclass
class TrainConfig:
    """Length, batch and precision of the run."""

    steps: int = number(40, least=1, limit=10**12)
    """Optimizer steps."""
    epochs: float | None = number(None, above=0, limit=10**6)
    """In place of `steps`: passes over the training data. The steps are rounded up."""
    tokens: int | None = number(None, least=1, limit=10**16)
    """In place of `steps`: tokens to read, without padding. The steps are rounded up."""
    global_batch: int = number(16, least=1, limit=2**24)
    """Sequences in a step, over all ranks."""
    micro_batch: int = number(1, least=1, limit=2**24)
    """Sequences that a rank runs at once. Accumulation makes up the global batch."""
    deal_by_length: bool = True
    """Deal a step's samples out so that ranks get equal work. It changes only the order of a sum."""
    padding_free: bool = True
    """Run a microbatch of unequal rows as fewer, packed rows, wherever that gives the same numbers."""
    clip_norm: float | None = number(1.0, least=0)
    """Scale the gradient down to this global L2 norm. 0 or null: never."""
    seed: int = number(0, least=0)
    """Seeds the initial weights, the order of samples, and dropout."""
    dropout: str = one_of("auto", "exact", "fast")
    """`exact`: the same masks on every layout. `fast`: torch's own. `auto`: exact unless attention has dropout."""
    precision: str = one_of("auto", "fp32", "bf16", "fp16")
    """What the model computes in. `auto`: bf16 on GPUs, fp32 on CPUs. Master weights stay fp32."""
    recompute: bool | int | str = switch_or_count(False, "selective")
    """Run layers again in the backward pass: all, or this many of each stage. `selective`: only their cheap parts."""
    compile: bool = False
    """Compile each layer, and the loss, with `torch.compile`."""
    compile_backend: str = "inductor"
    """The `torch.compile` backend."""
    router_aux_weight: float | None = number(None, least=0)
    """Weight of a mixture-of-experts router's balance loss. Default: the model's own coefficient."""
    router_z_weight: float = number(0.0, least=0)
    """Weight of a router's z-loss, which keeps its logits small. 0: none."""
    router_bias_rate: float = number(0.0, least=0)
    """How far a step moves each expert's bias towards an even load, where the router has one. 0: not at all."""


@dataclass
class OptimConfig:
    """The optimizer. Values other than `lr` default as in torch."""

    name: str = one_of("adamw", "sgd", "muon")
    """Set by `optim=adamw|sgd|muon`. Muon takes the matrices inside the layers, and leaves the rest to AdamW."""
    lr: float = number(1e-4, least=0)
    """The peak learning rate. The `tiny` presets raise it."""
    weight_decay: float | None = number(None, least=0)
    """Default: 0.01 for AdamW, 0 for SGD, 0.1 for Muon."""
    decay: str = one_of("all", "matrices")
    """Which parameters `weight_decay` reaches. `matrices`: those with two or more dims, so no norm and no bias."""
    groups: list[dict[str, Any]] = field(default_factory=list)
    """`[{match: [embed_tokens], lr_scale: 0.1, weight_decay: 0}]`. The first group that matches a parameter wins."""
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    """AdamW's decay rates."""
    eps: float = number(1e-8, above=0)
    """AdamW's epsilon."""
    momentum: float = number(0.0, least=0)
    """SGD's or Muon's momentum. `optim=muon` sets it to 0.95."""
    _target_: str | None = None
    """In place of `name`: the dotted name of an optimizer class, which must update each tensor on its own."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `_target_`, beside `lr`."""


@dataclass
class LrScheduleConfig:
    """How the learning rate moves."""

    name: str = one_of("constant", "linear", "cosine", "wsd")
    """Set by `lr_schedule=constant|linear|cosine|wsd`."""
    warmup_steps: int = number(0, least=0)
    """Steps over which the rate climbs linearly to `optim.lr`."""
    warmup_ratio: float = number(0.0, least=0, most=1)
    """In place of `warmup_steps`: a share of the run's steps, rounded up."""
    final_ratio: float = number(0.0, least=0, most=1)
    """What `linear`, `cosine` and `wsd` decay towards, as a share of `optim.lr`."""
    decay_fraction: float = number(0.2, above=0, most=1)
    """The share of the run's steps, at the end, over which `wsd` decays linearly."""


@dataclass
class EvalConfig:
    """The loss on the validation set."""

    every: int = number(100, least=1)
    """Steps between evaluations. The last step always has one."""
    at_start: bool = True
    """Also evaluate before the first step. That step's metrics get it as `initial_val_loss`."""
    samples: int | None = number(None, least=1)
    """Evaluate only this many samples, from the start of the set. Default: all."""


@dataclass
class TrackConfig:
    """Where the metrics go, beside metrics.jsonl."""

    tensorboard: bool = False
    """Write TensorBoard's events to `tensorboard/` in the run folder."""
    wandb: bool = False
    """Log to Weights & Biases, whose own `WANDB_*` variables apply. It needs the `wandb` extra."""
    project: str | None = None
    """The W&B project, and the MLflow experiment."""
    entity: str | None = None
    """The W&B team or user."""
    name: str | None = None
    """The run's name in W&B and MLflow. Default: the last two parts of `run.dir`."""
    mlflow: bool = False
    """Log to MLflow, at `MLFLOW_TRACKING_URI` or else in the run folder's `mlflow/`. It needs the `mlflow` extra."""
    timeout: float = number(30.0, least=0)
    """The most seconds that a finished run waits for its trackers."""
