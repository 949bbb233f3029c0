"""Before launch: the model runs once as the first rank would, with no peers, to meet whatever has no rule."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher import Blueprint, Config, Problem
from launcher.compat.torch import copy_model
from launcher.toolkit import Degrees, is_inside

from .apply import in_strips, split_arguments
from .strips import NotAcrossTheCut, Strip, StripRanks

_KEY = "model.plan.styles"


def spatial_problems(config: Config, degrees: Degrees, blueprint: Blueprint) -> Iterator[Problem]:
    for axis in ("mp", "pp", "cp", "ep"):
        if degrees.size(axis) > 1:
            cause = f"{axis} cannot be combined with sep on a model with the style spatial"
            yield Problem(f"parallel.{axis}", cause, "give those ranks to parallel.sharding or parallel.sep")
    if blueprint.labels is None:
        cause = "sep splits the tokens of a model that predicts the next one, so it has no use for the style spatial"
        yield Problem(_KEY, cause, "leave that style out")
        return
    for name in blueprint.plan.spatial:
        meeting = (one for one in blueprint.parts.layers if not name or is_inside(one, name) or is_inside(name, one))
        if config.train.compile and (layer := next(meeting, None)):
            cause = f"{layer} cannot be compiled, since {name or 'the model'} has the style spatial"
            yield Problem("train.compile", cause, "use train.compile=false")
        calls = blueprint.trace.calls.get(name, ())
        if not any(split_arguments(dict(enumerate(call.args))) for call in calls):
            what = "is given no floats of shape [rows, channels, ..., width]" if calls else "is never called"
            fix = "give it to a module that is called on the images or signals; the pattern . is the whole model"
            yield Problem(_KEY, f"{name or 'the model'} has the style spatial, and {what}", fix)
            return
    if fault := _rehearse(blueprint, degrees.sep):
        fix = "give the style spatial only to modules ahead of that or behind it, or use parallel.sep=1"
        yield Problem("parallel.sep", f"sep cannot compute this model exactly: {fault}", fix)


def _rehearse(blueprint: Blueprint, count: int) -> str | None:
    """What goes wrong, and in which module."""
    # Every weight is one number stretched to its shape.
    weights = {
        id(weight): nn.Parameter(torch.full((), 1e-3).expand(weight.shape)) for weight in blueprint.model.parameters()
    }
    model, running = copy_model(blueprint.model, weights), []

    def enter(name: str, module: nn.Module, args: Any) -> None:
        running.append(f"{name or 'the model'} ({type(module).__name__})")

    def leave(*_: Any) -> None:
        running.pop()

    for name, module in model.named_modules():
        module.register_forward_pre_hook(partial(enter, name), prepend=True)
        module.register_forward_hook(leave)
        if name in blueprint.plan.spatial:
            module.forward = partial(in_strips, partial(_without_peers, count), module.forward)
    assert blueprint.inputs is not None
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: torch.empty(0)))
        try:
            # Validation may take other branches.
            for training in (True, False):
                with torch.set_grad_enabled(training):
                    logits = model.train(training)(**blueprint.inputs.of(blueprint.inputs.example)).logits
                if isinstance(logits, Strip):
                    return "the model's result is made of a split tensor that no module of the style spatial returned"
        except NotAcrossTheCut as error:
            return f"in {running[-1]}, {error}"
        except Exception as error:
            return f"on a split tensor, {running[-1]} raises {type(error).__name__}: {error}"
    return None


def _without_peers(count: int) -> StripRanks:
    def all_to_all(tensor: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        return tensor.new_zeros(sum(receive), *tensor.shape[1:])

    return StripRanks(count, 0, all_to_all, total=torch.clone, takes_hooks=False)
