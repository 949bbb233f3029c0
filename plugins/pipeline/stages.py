"""A stage is the model's own forward pass, with stand-ins for the modules that other stages run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from launcher.training.job import Job
from launcher.training.layers import with_gradient
from launcher.training.task import Reached, run_until_reached


class _StandIn(nn.Module):
    """Takes a module's place, and answers for its attributes, which the model's loop may read."""

    dtype: torch.dtype
    device: torch.device

    def __init__(self, original: nn.Module, traced_result: Any) -> None:
        super().__init__()
        self._original = [original]
        self._traced_result = traced_result

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._original[0], name)
        if isinstance(value, Tensor) and value.is_meta:
            # Models ask a weight for its device and type. Its values are on another rank.
            return torch.full((), torch.nan, dtype=self.dtype, device=self.device).expand(value.shape)
        return value

    def _like_original(self, hidden: Tensor) -> Any:
        extras = self._traced_result
        return hidden if isinstance(extras, Tensor) else (hidden, *[None] * (len(extras) - 1))


class _Zeros(_StandIn):
    """For an embedding. Its shape is all that the rest of the forward pass uses."""

    reads_tokens: bool

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        like = _first_tensor(args, kwargs)
        traced = self._traced_result if isinstance(self._traced_result, Tensor) else self._traced_result[0]
        shared = min(2, traced.ndim - 1) if self.reads_tokens else 1
        shape = (*like.shape[:shared], *traced.shape[shared:])
        return self._like_original(like.new_zeros(shape, dtype=self.dtype))


class _Skip(_StandIn):
    """For a layer of an earlier stage. The last of them hands over the activation that this stage received."""

    received: Tensor | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        received, self.received = self.received, None
        return self._like_original(_first_tensor(args, kwargs) if received is None else received)


class _Stop(_StandIn):
    """For a module of a later stage: its input is this stage's output."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise Reached(_first_tensor(args, kwargs))


class Stage:
    def __init__(self, job: Job, index: int, layers: range) -> None:
        self.index, self.layers = index, layers
        self._task, self._model = job.task, job.model
        parts, calls = job.blueprint.parts, job.blueprint.trace.calls
        self.is_first, self.is_last = layers.start == 0, layers.stop == len(parts.layers)
        kinds = (
            dict.fromkeys(() if self.is_first else parts.before, _Zeros)
            | dict.fromkeys(parts.layers[: layers.start], _Skip)
            | dict.fromkeys(parts.layers[layers.stop :] + (() if self.is_last else parts.after), _Stop)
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
        with self._others_replaced():
            if self.is_last:
                return self._task.loss()
            hidden = run_until_reached(self._model, self._task.batch.model_inputs()).contiguous()
        # The schedule runs a backward pass also on a stage that is all frozen.
        return with_gradient(hidden)

    @contextmanager
    def _others_replaced(self) -> Iterator[None]:
        originals = {name: self._model.get_submodule(name) for name in self.stand_ins}
        _place(self._model, self.stand_ins)
        try:
            yield
        finally:
            _place(self._model, originals)


def cut_into_stages(job: Job, layers: Sequence[range], mine: Sequence[int]) -> list[Stage]:
    """Make this rank's stages, and take out of its model what none of them runs."""
    stages = [Stage(job, index, layers[index]) for index in mine]
    unused = {name: one for name, one in stages[0].stand_ins.items() if all(name in s.stand_ins for s in stages)}
    _place(job.model, unused)
    job.forget_removed()
    job.stages = [job.layers[stage.layers.start : stage.layers.stop] for stage in stages]
    return stages


def _place(model: nn.Module, modules: dict[str, Any]) -> None:
    for name, module in modules.items():
        model.set_submodule(name, module)


def _first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
