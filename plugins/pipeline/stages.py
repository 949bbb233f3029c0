"""A stage is the model's own forward pass, with stand-ins for the modules that other stages run."""

from typing import Any

import torch
from torch import Tensor

from launcher import Job
from launcher.toolkit.runtime import (
    Reached,
    SkippedLayer,
    first_tensor,
    put_modules,
    replacing,
    run_until_reached,
    with_gradient,
)


class _Elsewhere(SkippedLayer):
    """Stands in for a module that another stage runs."""

    dtype: torch.dtype
    device: torch.device

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if isinstance(value, Tensor) and value.is_meta:
            # Models ask a weight for its device and type. Its values are on another rank.
            return torch.full((), torch.nan, dtype=self.dtype, device=self.device).expand(value.shape)
        return value


class _Zeros(_Elsewhere):
    """For an embedding. Its shape is all that the rest of the forward pass uses."""

    reads_tokens: bool

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        like = first_tensor(args, kwargs)
        (result,) = self._result
        traced = result if isinstance(result, Tensor) else result[0]
        shared = min(2, traced.ndim - 1) if self.reads_tokens else 1
        shape = (*like.shape[:shared], *traced.shape[shared:])
        return self.like_original(like.new_zeros(shape, dtype=self.dtype))


class _Earlier(_Elsewhere):
    """For a layer of an earlier stage. The last of them hands over the activation that this stage received."""

    received: Tensor | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        received, self.received = self.received, None
        return self.like_original(first_tensor(args, kwargs) if received is None else received)


class _Later(_Elsewhere):
    """For a module of a later stage: its input is this stage's output."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise Reached(first_tensor(args, kwargs))


class Stage:
    def __init__(self, job: Job, index: int, layers: range) -> None:
        self.index, self.layers = index, layers
        self._task, self._model = job.task, job.model
        parts, calls = job.blueprint.parts, job.blueprint.trace.calls
        self.is_first, self.is_last = layers.start == 0, layers.stop == len(parts.layers)
        kinds = (
            dict.fromkeys(() if self.is_first else parts.before, _Zeros)
            | dict.fromkeys(parts.layers[: layers.start], _Earlier)
            | dict.fromkeys(parts.layers[layers.stop :] + (() if self.is_last else parts.after), _Later)
        )
        self.stand_ins = {
            name: kind(job.model.get_submodule(name), calls[name][0].result) for name, kind in kinds.items()
        }
        for stand_in in self.stand_ins.values():
            stand_in.dtype, stand_in.device = job.dtype, job.groups.device
            stand_in.reads_tokens = job.blueprint.trace.reads_tokens
        self._entry = None if self.is_first else self.stand_ins[parts.layers[layers.start - 1]]

    def compute(self, received: Tensor | None = None) -> Tensor:
        """The activation for the next stage; on the last stage, the loss."""
        if self._entry is not None:
            self._entry.received = received
        with replacing(self._model, self.stand_ins):
            if self.is_last:
                return self._task.loss()
            hidden = run_until_reached(self._model, self._task.batch.model_inputs()).contiguous()
        # The schedule runs a backward pass also on a stage that is all frozen.
        return with_gradient(hidden)


def cut_into_stages(job: Job) -> list[Stage]:
    """Make this rank's stages, and take out of its model what none of them runs."""
    stages = [Stage(job, index, job.layout.stage_layers[index]) for index in job.layout.stages]
    unused = {name: one for name, one in stages[0].stand_ins.items() if all(name in s.stand_ins for s in stages)}
    put_modules(job.model, unused)
    return stages
