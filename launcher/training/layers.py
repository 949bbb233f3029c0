"""Recomputation and compilation, applied inside each layer so that hooks on the layer run once and uncompiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from launcher.models.hooks import map_input, map_output
from launcher.training.batch import Batch
from launcher.training.job import Job
from launcher.training.task import Task


def prepare_layers(job: Job) -> None:
    train = job.config.train
    if job.blueprint.frozen and job.layers:
        _end_backward_alike(job)
    if train.compile:
        # Private. Layers share their compiled code, which must not carry one layer's hooks to the next.
        torch._dynamo.config.skip_nnmodule_hook_guards = False
    for layer in job.layers:
        if train.compile:
            layer.forward = torch.compile(layer.forward, backend=train.compile_backend)
        if train.recompute:
            layer.forward = partial(_recomputed, job.task, layer.forward)


def with_gradient(hidden: Tensor) -> Tensor:
    return hidden.detach().requires_grad_().clone() if torch.is_grad_enabled() and not hidden.requires_grad else hidden


def is_plain_lookup(embedding: nn.Module) -> bool:
    """Whether its backward pass can do without its weights."""
    names = [name for name, _ in embedding.named_parameters()]
    return type(embedding).forward is nn.Embedding.forward and names == ["weight"]


def _end_backward_alike(job: Job) -> None:
    """Ranks hold different parameters, yet all must run the backward pass equally far: it has collectives in it."""
    routes = bool(job.blueprint.parts.routers)  # Their balance loss is reported from the backward pass.
    trained = [layer for layer in job.layers if routes or any(one.requires_grad for one in layer.parameters())]
    if trained:
        map_input(trained[0], with_gradient)
    else:
        map_output(job.layers[-1], with_gradient)


def _recomputed(task: Task, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # In a pipeline, other microbatches run between a forward pass and its repeat.
    def run(batch: Batch, _: Tensor, *inputs: Any) -> Any:
        current, task.batch = task.batch, batch
        try:
            return forward(*inputs, **kwargs)
        finally:
            task.batch = current

    # Dropout is replayed only on the GPUs of positional tensors, and a model may pass its layers none.
    return checkpoint(partial(run, task.batch), task.batch.real, *args, use_reentrant=False)
