"""DeepSpeed's config, derived from ours."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, cast

from omegaconf import OmegaConf

from launcher import Config, Problem
from launcher.toolkit import Degrees, RankLayout

BUCKET = 50_000_000
"""The elements that are reduced at once."""
# DeepSpeed's keys whose job a key of ours does.
_RESERVED = {
    "train_batch_size": "train.global_batch",
    "train_micro_batch_size_per_gpu": "train.micro_batch",
    "gradient_accumulation_steps": "train.global_batch",
    "gradient_clipping": "train.clip_norm",
    "optimizer": "optim",
    "scheduler": "lr_schedule",
    "fp16": "train.precision",
    "bf16": "train.precision",
    "amp": "train.precision",
    "torch_autocast": "train.precision",
    "tensor_parallel": "parallel.mp",
    "sequence_parallel_size": "parallel.sep",
    "zero_optimization.stage": "parallel.sharding_stage",
    "zero_optimization.offload_optimizer": "parallel.offload",
    "zero_optimization.cpu_offload": "parallel.offload",
    "zero_optimization.mics_shard_size": "parallel.dp with parallel.sharding",
}
# Keys that are known to change only speed, memory or logging. Others, such as `gradient_allreduce_op`, rescale or
# round the gradients, and each release adds some.
_TUNABLE = (
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
    *("comms_logger.*", "flops_profiler.*", "timers.*", "tensorboard.*", "wandb.*", "csv_monitor.*", "comet.*"),
    *("zero_optimization.*_bucket_size", "zero_optimization.stage3_*", "zero_optimization.leaf_module.*"),
    *("zero_optimization.overlap_comm", "zero_optimization.contiguous_gradients", "zero_optimization.reduce_scatter"),
    *("zero_optimization.allgather_partitions", "zero_optimization.use_multi_rank_bucket_allreduce"),
)


def zero_axis(degrees: Degrees) -> str:
    """The axis that ZeRO partitions over. With no sharding degree it takes dp, as DeepSpeed's users expect."""
    return "sharding" if degrees.sharding > 1 else "dp"


def replica_axes(degrees: Degrees) -> tuple[str, ...]:
    """The axes along which ranks hold the same partition."""
    return tuple(axis for axis in ("dp", "sep") if axis != zero_axis(degrees))


def override_problems(config: Config) -> Iterator[Problem]:
    for key, _ in _leaves(config.engine.config):
        if ours := next((ours for name, ours in _RESERVED.items() if f"{key}.".startswith(f"{name}.")), None):
            yield Problem(f"engine.config.{key}", "it is derived from the rest of the config", f"set {ours} instead")
        elif not any(fnmatchcase(key, pattern) for pattern in _TUNABLE):
            cause = "it is not known to leave the gradients as they are"
            yield Problem(f"engine.config.{key}", cause, f"leave it out; these may be set: {', '.join(_TUNABLE)}")


def _leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def deepspeed_config(layout: RankLayout, on_gpu: bool) -> dict[str, Any]:
    config, train = layout.config, layout.config.train
    zero: dict[str, Any] = {
        "stage": config.parallel.sharding_stage,
        # One optimizer call must see all gradients, since their norm is taken there.
        "sub_group_size": 2**62,
        "overlap_comm": on_gpu,
        "reduce_bucket_size": BUCKET,
    }
    if config.parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    derived = {
        "train_micro_batch_size_per_gpu": train.micro_batch,
        "gradient_accumulation_steps": layout.microbatches,
        "zero_optimization": zero,
        # Clipping and loss scaling are ours: DeepSpeed's norm cannot describe a shared key/value head.
        "gradient_clipping": 0.0,
        "fp16": {"enabled": layout.dtype == "float16", "loss_scale": 1.0},
        "bf16": {"enabled": layout.dtype == "bfloat16"},
        "data_types": {"grad_accum_dtype": "fp32", "buffer_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "steps_per_print": 2**62,
        # Its timer waits for the device twice a microbatch.
        "timers": {"throughput": {"enabled": False}},
    }
    merged = OmegaConf.create(derived)
    for key, value in _leaves(config.engine.config):  # A file may spell a nested key with dots.
        OmegaConf.update(merged, key, value)
    return cast(dict[str, Any], OmegaConf.to_container(merged))
