"""Recomputation and compilation, applied inside each layer so that hooks on the layer run once and uncompiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from launcher.training.batch import Batch
from launcher.training.job import Job
from launcher.training.task import Task


def prepare_layers(job: Job) -> None:
    train = job.config.train
    if train.compile:
        # Tried on torch 2.13. Layers share their compiled code, which must not carry one layer's hooks to the next.
        torch._dynamo.config.skip_nnmodule_hook_guards = False
    for layer in job.layers:
        if train.compile:
            layer.forward = torch.compile(layer.forward, backend=train.compile_backend)
        if train.recompute:
            layer.forward = partial(_recomputed, job.task, layer.forward)


def _recomputed(task: Task, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # In a pipeline, other microbatches run between a forward pass and its repeat.
    def run(batch: Batch, *inputs: Any) -> Any:
        current, task.batch = task.batch, batch
        try:
            return forward(*inputs, **kwargs)
        finally:
            task.batch = current

    return checkpoint(partial(run, task.batch), *args, use_reentrant=False)
