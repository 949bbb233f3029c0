"""Checks across keys, which need neither the model nor the data."""

from collections.abc import Iterator

from launcher.config import tasks
from launcher.config.keys import choose_from
from launcher.config.limits import rank_batch_problems
from launcher.config.nccl import nccl_problems
from launcher.config.optim import optim_problems
from launcher.config.paths import path_problems
from launcher.config.schema import Config
from launcher.config.schema.data import AUGMENTATIONS, SlotsConfig
from launcher.config.schema.model import METRICS
from launcher.config.schema.nccl import NCCL_GROUPS
from launcher.errors import Problem


def config_problems(config: Config) -> Iterator[Problem]:
    """What is wrong with a config whose values are each valid alone."""
    for group in config.nccl:
        yield from nccl_problems(config.nccl, group)
    betas = config.optim.betas
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        yield Problem("optim.betas", f"cannot be {betas}", "use two numbers from 0 up to 1, such as [0.9,0.95]")
    yield from optim_problems(config.optim)
    if min(config.profile.steps, default=1) < 1:
        yield Problem("profile.steps", f"cannot be {config.profile.steps}", "count steps from 1, as in [5,6]")
    for limits in ("min_gbps", "max_microseconds"):
        for kind in sorted(getattr(config.bench, limits).keys() - set(NCCL_GROUPS)):
            yield Problem(f"bench.{limits}.{kind}", "names no group", choose_from(kind, NCCL_GROUPS))
    if (config.bench.max_bytes or config.bench.min_bytes) < config.bench.min_bytes:
        yield Problem("bench.max_bytes", f"is below bench.min_bytes, {config.bench.min_bytes}", "raise it")
    if config.cluster.device == "cpu" and config.cluster.backend == "nccl":
        yield Problem("cluster.backend", "nccl needs GPUs, and cluster.device is cpu", "use cluster.backend=gloo")
    yield from _task_problems(config)
    yield from _recipe_problems(config)
    yield from path_problems(config)


def unused_settings(config: Config) -> Iterator[str]:
    """These only warn, since a sweep may set them for some of its points."""
    if config.loss.args and not config.loss._target_:
        yield "loss.args is not used: it holds the arguments of loss._target_, which is not set"
    if config.engine.config and config.engine.name == "torch":
        yield "engine.config is not used: it is for engine=deepspeed"


def _task_problems(config: Config) -> Iterator[Problem]:
    task, name = config.model.task, config.objective.name
    if config.objective._target_:
        return
    scores = task in (tasks.REWARD, tasks.SEQUENCE_CLASSIFICATION)
    if (task == tasks.REWARD and name == "lm") or (scores and name in ("dpo", "distill")):
        cause = f"{task} gives one score, and objective={name} needs a logit for each word"
        yield Problem("model.task", cause, "use objective=reward, or leave model.task out")
    if not scores and name == "reward":
        cause = "objective=reward needs a model that gives one score"
        yield Problem("model.task", cause, "set model.task=reward")
    if task == tasks.CUSTOM and not config.model._target_ and not config.script:
        yield Problem("model.task", "custom is for a module of your own", "set model._target_, or leave model.task out")


def _recipe_problems(config: Config) -> Iterator[Problem]:
    data, schedule, checkpoint = config.data, config.lr_schedule, config.checkpoint
    for name in set(data.augment) - set(AUGMENTATIONS):
        yield Problem("data.augment", f"cannot hold {name!r}", choose_from(name, AUGMENTATIONS))
    if schedule.warmup_steps and schedule.warmup_ratio:
        cause = f"lr_schedule.warmup_steps={schedule.warmup_steps} already says how long the warm-up is"
        yield Problem("lr_schedule.warmup_ratio", cause, "add lr_schedule.warmup_steps=0, or leave the ratio out")
    for name in set(config.loss.metrics) - set(METRICS):
        yield Problem("loss.metrics", f"cannot hold {name!r}", choose_from(name, METRICS))
    if config.loss.output != "logit" and not config.loss.metrics:
        yield Problem("loss.output", "only loss.metrics reads it, and there are none", "name some, or leave it out")
    yield from _slot_problems(config)
    if data.validation_fraction and data.validation_path:
        cause = "data.validation_path already names the validation set"
        yield Problem("data.validation_fraction", cause, "set only one of them")
    if config.model.input_shape and config.train.tokens:
        yield Problem("train.tokens", "a model with model.input_shape reads no tokens", "use train.epochs")
    if checkpoint.keep_best and not checkpoint.enabled:
        yield Problem("checkpoint.keep_best", "checkpoint.enabled=false saves nothing", "leave one of them out")
    if checkpoint.mirror and not checkpoint.enabled:
        yield Problem("checkpoint.mirror", "checkpoint.enabled=false saves nothing", "leave one of them out")
    if checkpoint.rollback is not None and checkpoint.resume is None:
        yield Problem("checkpoint.rollback", "checkpoint.resume=null asks for a new run", "leave one of them out")
    if not data.validation_path and not data.validation_fraction:
        cause, fix = "there is no validation set", "set data.validation_path or data.validation_fraction"
        if checkpoint.keep_best:
            yield Problem("checkpoint.keep_best", cause, fix)
        # A script or a callback may log a val_loss of its own.
        if config.run.sweep_metric != "final_loss" and not config.script and not config.callbacks:
            yield Problem("run.sweep_metric", cause, fix)


def _slot_problems(config: Config) -> Iterator[Problem]:
    data = config.data
    if data.mixture and "slots" in (data.kind, *(part.get("kind") for part in data.mixture)):
        yield Problem("data.mixture", "slots cannot be mixed", "name their files with a folder or a glob in data.path")
    elif data.kind != "slots":
        if data.slots != SlotsConfig():
            yield Problem("data.slots", f"data={data.kind} does not read it", "use data=slots, or leave it out")
    elif not data.path:
        yield Problem("data.path", "data=slots reads files, and none are named", "add data.path=PATH")


def batch_problems(config: Config, data_parallel_size: int) -> Iterator[Problem]:
    """Whether the global batch is whole microbatches on each of the ranks that read different samples."""
    batch, micro = config.train.global_batch, config.train.micro_batch
    unit = data_parallel_size * micro
    if config.bench.enabled:
        return
    yield from rank_batch_problems(config, data_parallel_size)
    if batch % unit == 0:
        return
    below = batch // unit * unit
    fix = "use " + " or ".join(f"train.global_batch={size}" for size in (below, below + unit) if size)
    if batch % data_parallel_size == 0:
        share = batch // data_parallel_size
        fix += f", or train.micro_batch={max(n for n in range(1, min(micro, share) + 1) if share % n == 0)}"
    cause = (
        f"{batch} is not a multiple of {unit} = train.micro_batch ({micro}) x dp x sharding / cp ({data_parallel_size})"
    )
    yield Problem("train.global_batch", cause, fix)
