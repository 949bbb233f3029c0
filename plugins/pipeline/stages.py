"""A stage is the model's own forward pass, with stand-ins for the modules that other stages run."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from launcher import Blueprint, Job
from launcher.toolkit import Carried
from launcher.toolkit.runtime import (
    Reached,
    SkippedLayer,
    by_key,
    first_tensor,
    put_modules,
    replacing,
    run_until_reached,
    with_gradient,
    with_value,
)


class _Elsewhere(SkippedLayer):
    """Stands in for a module that another stage runs. It hands over what this stage received of that module's."""

    dtype: torch.dtype
    device: torch.device
    received: Mapping[Carried, Tensor] = MappingProxyType({})

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if isinstance(value, Tensor) and value.is_meta:
            # Models ask a weight for its device and type. Its values are on another rank.
            return torch.full((), torch.nan, dtype=self.dtype, device=self.device).expand(value.shape)
        return value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        received, self.received = self.received, {}
        result = self.like_original(self.dummy(first_tensor(args, kwargs)))
        notes: dict[tuple[Any, Any], Any] = {}
        for one, tensor in received.items():
            if one.argument is None:
                result = with_value(result, () if one.index is None else (one.index,), tensor)
            else:
                place = one.argument, one.key
                notes[place] = tensor if one.index is None else (*notes.get(place, ()), tensor)
        for (argument, key), note in notes.items():
            shared = by_key(args, kwargs)[argument]
            if isinstance(shared, list):
                shared[key : key + 1] = [note]
            else:
                shared[key] = note
        return result

    def dummy(self, given: Tensor) -> Tensor:
        """For a result whose shape is all that this stage uses. A layer's is like its input."""
        return given


class _Zeros(_Elsewhere):
    """For a module ahead of the layers, such as an embedding."""

    reads_tokens: bool

    def dummy(self, given: Tensor) -> Tensor:
        (result,) = self._result
        traced = result if isinstance(result, Tensor) else result[0]
        shared = min(2, traced.ndim - 1) if self.reads_tokens else 1
        return given.new_zeros((*given.shape[:shared], *traced.shape[shared:]), dtype=self.dtype)


class _Later(_Elsewhere):
    """For a module of a later stage. The pass ends before it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise Reached(None)


class Stage:
    def __init__(self, job: Job, index: int, layers: range) -> None:
        self.index, self.layers = index, layers
        self._task, self._model = job.task, job.model
        parts, calls = job.blueprint.parts, job.blueprint.trace.calls
        self.is_first, self.is_last = layers.start == 0, layers.stop == len(parts.layers)
        kinds = (
            dict.fromkeys(() if self.is_first else parts.before, _Zeros)
            | dict.fromkeys(parts.layers[: layers.start], _Elsewhere)
            | dict.fromkeys(parts.layers[layers.stop :] + (() if self.is_last else parts.after), _Later)
        )
        self.stand_ins = {
            name: kind(job.model.get_submodule(name), calls[name][0].result) for name, kind in kinds.items()
        }
        for stand_in in self.stand_ins.values():
            stand_in.dtype, stand_in.device = job.dtype, job.groups.device
            stand_in.reads_tokens = job.blueprint.trace.reads_tokens
        self.incoming, self.outgoing = (_crossing(job.blueprint, cut) for cut in (layers.start, layers.stop))
        # Where the layers are more than a chain, the model's code between them may change a tensor in place.
        self._copies = parts.not_a_chain is not None

    def compute(self, *received: Tensor) -> Any:
        """What the next stage needs, as a list of tensors; on the last stage, the loss."""
        values = dict(zip(self.incoming, received, strict=True))
        for name in {one.module for one in values}:
            self.stand_ins[name].received = {one: self._own(values[one]) for one in values if one.module == name}
        with replacing(self._model, self.stand_ins), ExitStack() as hooks:
            if self.is_last:
                return self._task.loss()
            for name in {one.module for one in self.outgoing if one not in values}:
                keep = partial(self._keep, values, name)
                hooks.enter_context(self._model.get_submodule(name).register_forward_hook(keep, with_kwargs=True))
            run_until_reached(self._model, self._task.batch.model_inputs())
        hidden, *others = (values[one].contiguous() for one in self.outgoing)
        # The schedule runs a backward pass also on a stage that is all frozen.
        return [with_gradient(hidden), *others]

    def _keep(self, values: dict[Carried, Tensor], name: str, module: Any, args: Any, kwargs: Any, result: Any) -> None:
        for one in self.outgoing:
            if one.module == name:
                made = result if one.argument is None else by_key(args, kwargs)[one.argument][one.key]
                values[one] = self._own(made if one.index is None else made[one.index])

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if self._copies else tensor


def _crossing(blueprint: Blueprint, cut: int) -> list[Carried]:
    """What goes from the layers ahead of `cut` to those from `cut` on, the hidden state first."""
    if not 0 < cut < len(blueprint.parts.layers):
        return []
    layer = blueprint.parts.layers[cut - 1]
    index = None if isinstance(blueprint.trace.calls[layer][0].result, Tensor) else 0
    others = [one for one in blueprint.plan.carried if one.crosses(cut)]
    # A hidden state that is needed beyond the next layer is in the plan.
    planned = [one for one in others if (one.module, one.argument, one.index) == (layer, None, index)]
    hidden = planned[0] if planned else Carried(layer, None, None, index, made_at=cut - 1, needed_until=cut)
    return [hidden, *(one for one in others if one != hidden)]


def cut_into_stages(job: Job) -> list[Stage]:
    """Make this rank's stages, and take out of its model what none of them runs."""
    stages = [Stage(job, index, job.layout.stage_layers[index]) for index in job.layout.stages]
    unused = {name: one for name, one in stages[0].stand_ins.items() if all(name in s.stand_ins for s in stages)}
    put_modules(job.model, unused)
    return stages
