"""A recurrent mixer's costs from its first tokens. Its code loops over a row's chunks, which is slow to trace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.models.arguments import by_key, call_with, value_at, with_value
from launcher.planning.cost_tracker import CostTracker
from launcher.randomness.keys import BatchKeys
from launcher.shards.model_plan import Mixer, is_inside
from launcher.training.job import Job
from launcher.training.task import Task

# A multiple of the usual sizes of a chunk.
_TOKENS = 256


def shorten_mixers(job: Job, tracker: CostTracker) -> None:
    """Call it ahead of the plugins, so that their collectives still see whole rows."""
    blueprint = job.blueprint
    with_collectives = [block.row for block in blueprint.plan.blocks if not block.is_mixer]
    for mixer in blueprint.plan.mixers:
        is_plain = not any(is_inside(name, mixer.name) for name in (*blueprint.trace.attention, *with_collectives))
        module = blueprint.model.get_submodule(mixer.name)
        # Only a convolution tells a recurrence from attention in code of its own, whose costs are not linear.
        if mixer.is_recurrent and is_plain and any(isinstance(part, nn.Conv1d) for part in module.modules()):
            module.forward = partial(_run_short, job.task, tracker, mixer, module, module.forward)


def _run_short(
    task: Task,
    tracker: CostTracker,
    mixer: Mixer,
    module: nn.Module,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    arguments, (path, _), (result_path, _) = by_key(args, kwargs), mixer.by_token[0], mixer.results[0]
    hidden = value_at(arguments, path)
    if hidden.shape[1] <= 2 * _TOKENS:
        return forward(*args, **kwargs)
    scale = hidden.shape[1] / _TOKENS
    tracker.weight_shapes |= {
        tuple(sorted(part.weight.shape)) for part in module.modules() if isinstance(part, nn.Linear)
    }
    short = _Resize.apply(hidden, _TOKENS, tracker, 1.0)
    keys, tracker.scale = task.random_keys(), scale
    try:
        with task.drawing_with(keys and BatchKeys(keys.rows, (keys.tokens[0][:_TOKENS],))):
            result = call_with(forward, with_value(arguments, path, short))
    finally:
        tracker.scale = 1.0
    return with_value(
        result, result_path, _Resize.apply(value_at(result, result_path), hidden.shape[1], tracker, scale)
    )


class _Resize(torch.autograd.Function):
    """To another number of tokens. What the backward pass does next counts `scale` times."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: int, tracker: CostTracker, scale: float) -> Tensor:
        ctx.shape, ctx.tracker, ctx.scale = hidden.shape, tracker, scale
        ctx.save_for_backward(hidden.new_empty(0))
        return (
            hidden[:, :tokens] if tokens < hidden.shape[1] else hidden.new_empty(len(hidden), tokens, *hidden.shape[2:])
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        _ = ctx.saved_tensors  # A recomputed layer runs again now, ahead of the change of scale.
        ctx.tracker.scale = 1.0
        resized = grad.new_empty(ctx.shape)
        ctx.tracker.scale = ctx.scale
        return resized, None, None, None
