"""A stage is the model's own forward pass, with stand-ins for the modules that other stages run."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher import Blueprint, Job
from launcher.toolkit import Carried, RunError
from launcher.toolkit.runtime import (
    Reached,
    SkippedLayer,
    Zeros,
    by_key,
    put_modules,
    replacing,
    run_until_reached,
    with_gradient,
    with_value,
)

_ABSENT = (0,)
"""The shape of what is sent in place of a tensor that was never made."""


class _Later(SkippedLayer):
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
            dict.fromkeys(() if self.is_first else parts.before, Zeros)
            | {name: Zeros for name, next_layer in parts.between if next_layer not in layers}
            | dict.fromkeys(parts.layers[: layers.start], SkippedLayer)
            | dict.fromkeys(parts.layers[layers.stop :] + (() if self.is_last else parts.after), _Later)
        )
        like = torch.empty(0, dtype=job.dtype, device=job.groups.device)
        self.stand_ins = {
            name: kind(job.model.get_submodule(name), calls[name][0].result, like) for name, kind in kinds.items()
        }
        for name, stand_in in self.stand_ins.items():
            stand_in.shared_dims = _shared_dims(job.blueprint, name)  # type: ignore[assignment]
        self._in_every_row = {*parts.stacks[-1], parts.embedding} if job.blueprint.reads_images else None
        """In an image-text model, the modules that also run where there is no image."""
        self.incoming, self.outgoing = (_crossing(job.blueprint, cut) for cut in (layers.start, layers.stop))
        # Where the layers are more than a chain, the model's code between them may change a tensor in place.
        self._copies = parts.not_a_chain is not None

    def compute(self, *received: Tensor) -> Any:
        """What the next stage needs, as a list of tensors; on the last stage, the loss."""
        values = dict(zip(self.incoming, received, strict=True))
        present = [one for one in values if values[one].shape != _ABSENT]
        with replacing(self._model, self.stand_ins), ExitStack() as hooks:
            for name in {one.module for one in present}:
                hand_over = partial(_hand_over, {one: self._own(values[one]) for one in present if one.module == name})
                # Ahead of the hooks by which transformers collects hidden states.
                hook = self.stand_ins[name].register_forward_hook(hand_over, with_kwargs=True, prepend=True)
                hooks.enter_context(hook)
            if self.is_last:
                return self._task.loss()
            for name in {one.module for one in self.outgoing if one not in values}:
                keep = partial(self._keep, values, name)
                hooks.enter_context(self._model.get_submodule(name).register_forward_hook(keep, with_kwargs=True))
            run_until_reached(self._model, self._task.batch.model_inputs())
        hidden, *others = (values[one].contiguous() if one in values else self._absent(one) for one in self.outgoing)
        # The schedule runs a backward pass also on a stage that is all frozen.
        return [with_gradient(hidden) if hidden.is_floating_point() else hidden, *others]

    def _keep(self, values: dict[Carried, Tensor], name: str, module: Any, args: Any, kwargs: Any, result: Any) -> None:
        for one in self.outgoing:
            if one.module == name:
                made = result if one.argument is None else by_key(args, kwargs)[one.argument][one.key]
                values[one] = self._own(made if one.index is None else made[one.index])

    def _absent(self, one: Carried) -> Tensor:
        """Rows with no image skip the tower, on every stage."""
        if self._in_every_row is None or one.module in self._in_every_row or self._task.batch.has_images:
            cause = f"{one.module} did not run on these rows, as it did on a trial row"
            raise RunError(f"{cause}, which a pipeline cannot follow; use parallel.sharding instead")
        return torch.empty(_ABSENT, dtype=torch.uint8, device=self._task.device)

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if self._copies else tensor


def _shared_dims(blueprint: Blueprint, name: str) -> int:
    given = blueprint.trace.calls[name][0].input
    if blueprint.inputs is None:
        return 2
    return 1 if given is None or given.is_floating_point() else given.ndim


def _hand_over(received: dict[Carried, Tensor], stand_in: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Put what an earlier stage's module made where that module would have put it."""
    notes: dict[tuple[Any, Any], Any] = {}
    for one, tensor in received.items():
        if one.argument is None:
            result = with_value(result, () if one.index is None else (one.index,), tensor)
        else:
            place = one.argument, one.key
            notes[place] = tensor if one.index is None else (*notes.get(place, ()), tensor)
    # The head runs in chunks through the model's forward, which may call the embeddings again, to no effect.
    received.clear()
    for (argument, key), note in notes.items():
        shared = by_key(args, kwargs)[argument]
        if isinstance(shared, list):
            shared[key : key + 1] = [note]
        else:
            shared[key] = note
    return result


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
