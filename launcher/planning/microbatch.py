"""What a microbatch costs, from a run of one layer of each kind under the real plugins, on fake tensors."""

import copy
import weakref
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.compat.patching import patched
from launcher.compat.torch import copy_model
from launcher.config import Config, tasks
from launcher.config.changes import changed
from launcher.config.schema.parallel import EngineConfig
from launcher.data import Samples
from launcher.models.analysis.trace import one_thread
from launcher.models.blueprint import Blueprint
from launcher.models.named_inputs import MADE_UP, NamedInputs
from launcher.models.stand_ins import SkippedLayer
from launcher.objectives.base import Objective, make_objective
from launcher.objectives.outputs import Outputs, Rows
from launcher.planning.cost_tracker import Cost, CostTracker
from launcher.planning.costs import Place
from launcher.planning.short_mixers import shorten_mixers
from launcher.planning.silent_groups import silent_groups
from launcher.plugin import lay_out
from launcher.shards.model_plan import FIRST, LAST, is_inside
from launcher.topology import Degrees, Topology
from launcher.topology.axes import IN_LAYER_AXES
from launcher.training.job import Job
from launcher.training.layers import prepare_model
from launcher.training.task import CHUNK_LOGITS
from launcher.training.vocabulary_gradients import MatrixSum, VocabularyGradients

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
    real = lay_out(blueprint.plan, config, degrees, device_type=device)
    # The layers run alone, uncompiled and under no engine. bf16 costs what fp16 does, and CPUs have its kernels.
    train = replace(config.train, compile=False, precision="fp32" if real.dtype == "float32" else "bf16")
    config, degrees = replace(config, train=train, engine=EngineConfig()), degrees.keeping(IN_LAYER_AXES)
    objective = make_objective(config.objective)
    samples = _full_rows(config, blueprint) if blueprint.inputs else _samples(config, objective.rows_per_example)
    # A model may look at its images' values on the host.
    images = (np.size(one) for row in samples.inputs or () for one in row[0].values())
    tracker = CostTracker(real_elements=sum(images))
    with ExitStack() as stack:
        groups = stack.enter_context(silent_groups(Topology(degrees), "gloo" if device == "cpu" else "nccl", tracker))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(one_thread())
        layout = lay_out(blueprint.plan, config, degrees)
        layout.leaves_forward_early = real.leaves_forward_early
        job = Job(layout, groups, _only(blueprint, layers))
        shorten_mixers(job, tracker)
        prepare_model(job)
        _give_weights(job, tracker)
        stack.enter_context(VocabularyGradients(job, _gradient_sums(job, tracker).__getitem__).in_step())
        _mark_layers(job, sorted(layers), tracker)
        task = job.task
        task.chunk_logits = CHUNK_LOGITS[device]
        task.objective = objective
        task.batch = job.with_keys(job.make_batch(samples), 0, range(len(samples.lengths)))
        if task.objective.columns:  # Without the data, their shapes are not known.
            task.objective = _SumOfLogprobs()
        if task.objective.teacher:
            task.teacher_logits = lambda batch, span: tracker.activation(
                (len(batch.targets[span]), task.local_vocab), job.dtype
            )
        if blueprint.task == tasks.CUSTOM:  # Without the data, the shape of the targets is not known.
            task.cross_entropy = lambda outputs, _: outputs.float().sum()
        if device == "cuda" and not job.exact_draws:
            fused = partial(_without_dropout, nn.functional.scaled_dot_product_attention)
            stack.enter_context(patched(nn.functional, "scaled_dot_product_attention", fused))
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


def row_length(config: Config, blueprint: Blueprint) -> int:
    """The tokens of a full row. An encoder's positions may end before `data.seq_len`."""
    most = blueprint.inputs.most_tokens if blueprint.inputs else None
    return min(config.data.seq_len, most or config.data.seq_len)


def skipped_layers(blueprint: Blueprint, layers: Collection[int]) -> dict[str, SkippedLayer]:
    """A stand-in for each of the other layers."""
    others = (name for index, name in enumerate(blueprint.parts.layers) if index not in layers)
    model, calls = blueprint.model, blueprint.trace.calls
    return {name: SkippedLayer(model.get_submodule(name), calls[name][0].result) for name in others}


def _only(blueprint: Blueprint, layers: Collection[int]) -> Blueprint:
    """A copy for the plugins to cut, in which the other layers do nothing."""
    prefixes = tuple(f"{name}." for index, name in enumerate(blueprint.parts.layers) if index not in layers)

    def kept(names: Any) -> list[str]:
        return [name for name in names if not f"{name}.".startswith(prefixes)]

    if blueprint.randomness:
        blueprint.draws  # noqa: B018 (the copy shares it, and could not find it without its layers)
    small, parts, plan, trace = copy.copy(blueprint), blueprint.parts, blueprint.plan, blueprint.trace
    skips = {id(blueprint.model.get_submodule(name)): skip for name, skip in skipped_layers(blueprint, layers).items()}
    small.model = copy_model(blueprint.model, skips)
    small.shapes = {name: blueprint.shapes[name] for name in kept(blueprint.shapes)}
    small.aliases = {name: blueprint.aliases[name] for name in kept(blueprint.aliases)}
    small.parts = replace(parts, **{key: tuple(kept(getattr(parts, key))) for key in ("layers", "experts", "routers")})  # type: ignore[arg-type]
    blocks = [block for block in plan.blocks if any(is_inside(block.name, name) for name in small.parts.layers)]
    mixers = [mixer for mixer in plan.mixers if mixer.layer in small.parts.layers]
    small.plan = replace(plan, blocks=blocks, mixers=mixers, experts=kept(plan.experts))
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


def _gradient_sums(job: Job, tracker: CostTracker) -> dict[str, MatrixSum]:
    """Made ahead of the passes, so that they do not count as activations. The plan has them as gradients."""
    shapes = {name: torch.Size(job.shards[name].local_shape) for name in job.parameter_names()}
    return {
        name: MatrixSum(tracker.weight(shape, torch.float32).view(-1), shape, shape[0], shape.numel())
        for name, shape in shapes.items()
        if len(shape) == 2
    }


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
        elif len(job.blueprint.parts.stacks) > 1:  # What runs between two stacks runs once, as the embedding does.
            cross(_tensors([result])[0], FIRST)
        return result

    def note_linear(place: int, linear: nn.Module, args: Any, output: Tensor) -> None:
        if linear in counted:  # Recomputing calls it again.
            return
        counted.add(linear)
        is_new = place not in last_input or last_input[place]() is not args[0]  # Neighbours share their input.
        last_input[place] = weakref.ref(args[0])
        tracker.costs[place].linear_bytes += tracker.scale * (output.nbytes + is_new * args[0].nbytes)

    counted: set[nn.Module] = set()
    last_input: dict[int, weakref.ref[Tensor]] = {}
    for place, layer in zip(places, job.layers, strict=True):
        layer.forward = partial(run, place, layer.forward)
        for module in layer.modules():
            if type(module) in (nn.Linear, Conv1D):
                module.register_forward_hook(partial(note_linear, place), prepend=True)


def _tensors(values: Any) -> list[Tensor]:
    flat = (item for value in values for item in (value if isinstance(value, tuple | list) else [value]))
    return [item for item in flat if isinstance(item, Tensor)]


class _SumOfLogprobs(Objective):
    def loss(self, outputs: Outputs, batch: Rows) -> Tensor:
        return outputs.token_logprobs().sum()


def _samples(config: Config, rows_per_example: int) -> Samples:
    rows, length = config.train.micro_batch * rows_per_example, config.data.seq_len
    ids = np.zeros((rows, length), dtype=np.int64)
    two_documents = ids + np.arange(length) % -(-length // 2)
    positions = two_documents if config.data.pack else None
    return Samples(ids, ids, np.full(rows, length), positions, {"reference": np.zeros(rows, np.float32)})


def _full_rows(config: Config, blueprint: Blueprint) -> Samples:
    """Copies of the row that the model was traced on, with as much text as a row may have."""
    assert blueprint.inputs is not None
    row, count = NamedInputs(MADE_UP, blueprint.inputs.example), config.train.micro_batch
    length = row_length(config, blueprint)
    if blueprint.task != tasks.CUSTOM:
        sequences = [name for name in row if row.is_by_token(name) and name != "labels"]
        sequences += [name for name in row if name.startswith("decoder_")]
        if blueprint.task in (*tasks.LABEL_A_TOKEN, tasks.IMAGE_TEXT):
            row["labels"] = np.zeros(length, np.int64)
        for name in sequences:
            row[name] = np.concatenate([row[name], row[name][-1:].repeat(max(0, length - len(row[name])), axis=0)])
    if blueprint.labels:
        return Samples.of_inputs([row] * count, count)
    return replace(_samples(changed(config, {"data.seq_len": length}), 1), inputs=[[row]] * count)


def _without_dropout(attend: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """A GPU's fused attention stores no mask for its dropout. The CPU's has none, and would fall back."""
    return attend(*args, **options | {"dropout_p": 0.0})
