"""Running a layer again in the backward pass, in place of keeping its activations."""

import copy
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from launcher.models.arguments import by_key, call_with
from launcher.operators.opaque import opaque
from launcher.operators.tape import Tape, choice
from launcher.shards.model_plan import is_inside
from launcher.training.batch import Batch
from launcher.training.job import Job
from launcher.training.linear import Linear
from launcher.training.task import Task


def recompute(job: Job, name: str) -> None:
    """`selective` keeps the results of the layer's linear layers, attention and sums over ranks."""
    layer, train, parts = job.model.get_submodule(name), job.config.train, job.blueprint.parts
    selective = train.recompute == "selective"
    if selective:
        for module in layer.modules():
            Linear.of(module)
    # Where the router is no module of its own, the choice is made in the block that holds the experts.
    routers = parts.routers or [holder.rpartition(".")[0] for holder in (*parts.experts, *parts.routed)]
    for router in routers:
        if is_inside(router, name):
            _keep_choices(job.model.get_submodule(router))
    layer.forward = partial(recomputed, job.task, partial(Tape, selective, train.compile), layer.forward)


def recomputed(
    task: Task, make_tape: Callable[[], Tape], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """`forward(*args, **kwargs)`, which the backward pass runs again."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    arguments = by_key(args, kwargs)
    # Layers leave things for each other in these. The repeat must find what the first run found, and leave nothing.
    found = {key: copy.copy(value) for key, value in arguments.items() if isinstance(value, list | MutableMapping)}

    # In a pipeline, other microbatches run between a forward pass and its repeat.
    def run(batch: Batch, tape: Tape, _: Tensor, *inputs: Any) -> Any:
        given = by_key(inputs, kwargs)
        if tape.replaying:
            given |= {key: copy.copy(value) for key, value in found.items()}
        current, task.batch = task.batch, batch
        try:
            with tape.running():
                return call_with(forward, given)
        finally:
            task.batch = current

    # Dropout is replayed only on the GPUs of positional tensors, and a model may pass its layers none.
    return checkpoint(partial(run, task.batch, make_tape()), task.batch.token_mask, *args, use_reentrant=False)


def _keep_choices(router: nn.Module) -> None:
    forward = router.forward

    def with_same_choices(*args: Any, **kwargs: Any) -> Any:
        with _SameTopK():
            return forward(*args, **kwargs)

    router.forward = with_same_choices


class _SameTopK(TorchFunctionMode):
    """A GPU may round a router's scores differently the second time, and the backward pass would meet other experts."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.topk, torch.Tensor.topk) or not args:
            return func(*args, **kwargs)
        scores, dim = args[0], args[2] if len(args) > 2 else kwargs.get("dim", -1)
        indices = first_choice(func(scores.detach(), *args[1:], **kwargs)[1])
        return torch.return_types.topk((scores.gather(dim, indices), indices))


@opaque("(Tensor indices) -> Tensor", lambda indices: indices.new_empty(indices.shape))
def first_choice(indices: Tensor) -> Tensor:
    """`indices` as they were in the layer's first run."""
    return choice(lambda: [indices.clone(memory_format=torch.contiguous_format)])[0]
