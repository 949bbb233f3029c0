"""What a microbatch costs, from a run of one layer of each kind under the real plugins, on fake tensors."""

import copy
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.config import Config
from launcher.config.schema.parallel import EngineConfig
from launcher.data import Samples
from launcher.models.analysis.behaviour import Behaviour
from launcher.models.analysis.parts import is_inside
from launcher.models.analysis.trace import one_thread
from launcher.models.blueprint import Blueprint
from launcher.models.layout import FIRST, LAST
from launcher.planning.fakes import Cost, CostTracker, Place, silent_groups
from launcher.plugin import plugins_for
from launcher.topology import Degrees, Topology
from launcher.training.batch import make_batch
from launcher.training.job import Job, compute_dtype
from launcher.training.layers import prepare_model
from launcher.training.task import CHUNK_LOGITS

SHARED = "shared"
"""The place of what all layers are given: masks and rotary tables."""

Microbatch = dict[Place, Cost]
"""By place: `first`, `last`, `shared`, and the index of the first layer of each kind."""


def recomputed(kind: int) -> Place:
    return f"recomputed {kind}"


def with_recomputed(plain: Microbatch, again: Microbatch) -> Microbatch:
    return plain | {recomputed(place): cost for place, cost in again.items() if isinstance(place, int)}


def trace_microbatch(
    blueprint: Blueprint, layers: Collection[int], config: Config, degrees: Degrees, device: str
) -> Microbatch:
    """Rank 0's costs, which are the largest where heads or experts are dealt out unevenly."""
    whole_loss = config.engine.name == "deepspeed"
    precision = "fp32" if compute_dtype(config.train.precision, device) == torch.float32 else "bf16"
    train = replace(config.train, compile=False, precision=precision)
    config, degrees = replace(config, train=train, engine=EngineConfig()), replace(degrees, dp=1, pp=1)
    tracker = CostTracker()
    with ExitStack() as stack:
        groups = stack.enter_context(silent_groups(Topology(degrees), "gloo" if device == "cpu" else "nccl", tracker))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(one_thread())
        job = Job(config, groups, _only(blueprint, layers))
        prepare_model(job, plugins_for(config, degrees))
        _give_weights(job, tracker)
        _mark_layers(job, sorted(layers), tracker)
        task = job.task
        task.chunk_logits, task.body = CHUNK_LOGITS[device], None if whole_loss else task.body
        task.batch = make_batch(_samples(config), job.tokens, groups.device)
        if config.model.input_shape:  # Without the data, the shape of the targets is not known.
            task.cross_entropy = lambda outputs, _: outputs.float().sum()
        if device == "cuda":
            fused = partial(_without_dropout, nn.functional.scaled_dot_product_attention)
            stack.enter_context(mock.patch.object(nn.functional, "scaled_dot_product_attention", fused))
        with tracker:
            tracker.place = FIRST
            loss = task()
            tracker.note_kept()
            loss.backward()
    places: list[Place] = [SHARED, FIRST, *sorted(layers), LAST]
    costs = {place: tracker.costs[place] for place in places}
    before = 0.0
    for cost in costs.values():
        cost.peak_bytes = max(cost.kept_bytes, cost.peak_bytes - before)
        before += cost.kept_bytes
    return costs


class _Skip(nn.Module):
    """Hands its input on, and answers for the attributes of the layer that it stands for."""

    def __init__(self, layer: nn.Module, traced_result: Any) -> None:
        super().__init__()
        self._layer, self._extras = [layer], None if isinstance(traced_result, Tensor) else len(traced_result) - 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer[0], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = _tensors((*args, *kwargs.values()))[0]
        return hidden if self._extras is None else (hidden, *[None] * self._extras)


class ShallowBehaviour(Behaviour):
    """Tries only some of a deep model's layers, since each takes as long as a whole small model."""

    def __init__(self, blueprint: Blueprint, layers: Collection[int]) -> None:
        super().__init__(blueprint.model, blueprint.trace, blueprint.parts, blueprint.vocab_size)
        self._skips = _skips(blueprint, layers)

    def _logits(self, *args: Any, **kwargs: Any) -> Tensor:
        with ExitStack() as stack:
            for layer, skip in self._skips.items():
                stack.enter_context(mock.patch.object(layer, "forward", skip.forward))
            return super()._logits(*args, **kwargs)


def _skips(blueprint: Blueprint, layers: Collection[int]) -> dict[nn.Module, _Skip]:
    """A stand-in for each of the other layers."""
    others = {
        name: blueprint.model.get_submodule(name) for n, name in enumerate(blueprint.parts.layers) if n not in layers
    }
    return {layer: _Skip(layer, blueprint.trace.calls[name][0].result) for name, layer in others.items()}


def _only(blueprint: Blueprint, layers: Collection[int]) -> Blueprint:
    """A copy for the plugins to cut, in which the other layers do nothing."""
    prefixes = tuple(f"{name}." for index, name in enumerate(blueprint.parts.layers) if index not in layers)

    def kept(names: Any) -> list[str]:
        return [name for name in names if not f"{name}.".startswith(prefixes)]

    blueprint.cuts()  # Once, for all copies.
    small, parts, splits, trace = copy.copy(blueprint), blueprint.parts, blueprint.splits, blueprint.trace
    skips = {id(layer): skip for layer, skip in _skips(blueprint, layers).items()}
    small.model = copy.deepcopy(blueprint.model, skips)
    small.shapes = {name: blueprint.shapes[name] for name in kept(blueprint.shapes)}
    small.aliases = {name: blueprint.aliases[name] for name in kept(blueprint.aliases)}
    small.parts = replace(parts, **{key: tuple(kept(getattr(parts, key))) for key in ("layers", "experts", "routers")})  # type: ignore[arg-type]
    blocks = [block for block in splits.blocks if any(is_inside(block.name, name) for name in small.parts.layers)]
    small.splits = replace(splits, blocks=blocks, experts=kept(splits.experts))
    small.trace = replace(trace, attention={name: trace.attention[name] for name in kept(trace.attention)})
    return small


def _give_weights(job: Job, tracker: CostTracker) -> None:
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in job.model.modules():
        for name, old in module.named_parameters(recurse=False):
            if old not in made:
                made[old] = nn.Parameter(tracker.weight(old.shape, job.dtype), old.requires_grad)
                if old.requires_grad:
                    made[old].register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
            setattr(module, name, made[old])


def _mark_layers(job: Job, places: list[int], tracker: CostTracker) -> None:
    """Tell the ledger where each pass is. Hooks on a layer itself run outside, so they count for the ends."""

    def cross(hidden: Tensor, place: Place) -> None:
        if hidden.requires_grad:
            hidden.register_hook(partial(lambda before, _: setattr(tracker, "place", before), tracker.place))
        tracker.place = place
        tracker.hand_over(hidden, place)

    def run(place: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden, *shared = _tensors((*args, *kwargs.values()))
        cross(hidden, place)
        for tensor in shared:
            tracker.hand_over(tensor, SHARED)
        result = forward(*args, **kwargs)
        if place == places[-1]:
            cross(_tensors([result])[0], LAST)
        return result

    def note_linear(place: int, linear: nn.Module, args: Any, output: Tensor) -> None:
        if linear not in seen:  # Recomputing calls it again, and neighbours share their input.
            is_new = seen.get(place) != id(args[0])
            tracker.costs[place].linear_bytes += output.nbytes + is_new * args[0].nbytes
            seen[linear] = seen[place] = id(args[0])

    seen: dict[Any, int] = {}
    for place, layer in zip(places, job.layers, strict=True):
        layer.forward = partial(run, place, layer.forward)
        for module in layer.modules():
            if type(module) in (nn.Linear, Conv1D):
                module.register_forward_hook(partial(note_linear, place), prepend=True)


def _tensors(values: Any) -> list[Tensor]:
    flat = (item for value in values for item in (value if isinstance(value, tuple | list) else [value]))
    return [item for item in flat if isinstance(item, Tensor)]


def _samples(config: Config) -> Samples:
    rows, length = config.train.micro_batch, config.data.seq_len
    if config.model.input_shape:
        ones = np.ones(rows, dtype=np.int64)
        return Samples(np.zeros((rows, *config.model.input_shape), np.float32), ones, ones, None)
    ids = np.zeros((rows, length), dtype=np.int64)
    two_documents = ids + np.arange(length) % -(-length // 2)
    return Samples(ids, ids, np.full(rows, length), two_documents if config.data.pack else None)


def _without_dropout(attend: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """A GPU's fused attention stores no mask for its dropout. The CPU's has none, and would fall back."""
    return attend(*args, **options | {"dropout_p": 0.0})
