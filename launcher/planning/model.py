"""A model as a plan sees it: kinds of layer, and what a rank holds of each, from the real shard records."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

from launcher.config import Config
from launcher.config.changes import changed, value_of
from launcher.errors import Problem, RequestError
from launcher.models.blueprint import Blueprint
from launcher.models.flops import flops_per_token
from launcher.objectives.base import make_objective
from launcher.optim.assignment import Assignment
from launcher.optim.muon import orthogonalising_flops
from launcher.planning.costs import Place, RankLoad, UnitSizes
from launcher.planning.microbatch import (
    Microbatch,
    recomputed,
    row_length,
    skipped_layers,
    trace_microbatch,
    with_recomputed,
)
from launcher.plugin import lay_out, plugins_for
from launcher.shards.layout import RankLayout
from launcher.shards.model_plan import FIRST, LAST, ModelPlan, parents
from launcher.topology import Degrees
from launcher.topology.axes import FILL_AXIS, IN_LAYER_AXES, LAYER_AXIS
from launcher.training.blueprints import blueprint_of
from launcher.training.layers import is_plain_lookup
from launcher.training.objective_checks import teacher_blueprint
from launcher.training.teacher import frozen_config

# Enough for any pattern in which kinds of layer take turns.
_LAYERS_TRIED = 12


class Model:
    """It remembers what it has worked out, since a search asks for the same pieces again and again."""

    def __init__(self, config: Config, blueprint: Blueprint | None = None) -> None:
        is_ours = blueprint is None
        self.blueprint = blueprint = blueprint or blueprint_of(config)
        self.parameters = sum(prod(shape) for name, shape in blueprint.shapes.items() if name not in blueprint.buffers)
        self.row_length = row_length(config, blueprint)
        self.flops_per_token = flops_per_token(blueprint, self.row_length)
        self.assignment = Assignment(config.optim, blueprint)
        state = self.assignment.state_shapes()
        self.state_elements = {name: sum(map(prod, slots.values())) for name, slots in state.items()}
        """What the optimizer keeps for each trained parameter."""
        self.muon_flops = {name: orthogonalising_flops(blueprint.shapes[name]) for name in self.assignment.muon}
        self.tokens = self.row_length if blueprint.plan.reads_tokens else 1
        """Of a row. A sample that is not text counts as one token."""
        self.objective = make_objective(config.objective)
        self.teacher: Model | None = None
        if self.objective.teacher:
            teacher = teacher_blueprint(config, self.objective.teacher, blueprint)
            self.teacher = Model(frozen_config(config, teacher.config), teacher)
        layers = blueprint.parts.layers
        trained = (any(w.requires_grad for w in blueprint.model.get_submodule(name).parameters()) for name in layers)
        # A frozen layer keeps activations only if a gradient must pass through it.
        is_passed = accumulate(trained, max)
        # A weight that layers share counts once, so none of them can stand for another layer.
        sharing = self._layers_with_tied_weights()
        own = (index if index in sharing else None for index in range(len(layers)))
        signatures = list(zip(map(self._signature, layers), is_passed, own, strict=True))
        self.kinds = [signatures.index(signature) for signature in signatures]
        """For each layer, the first one that is like it."""
        for layer in _with_their_sources(self.kinds, blueprint.plan):
            self.kinds[layer] = layer
        if is_ours and len(layers) > _LAYERS_TRIED:
            tried = _with_their_sources({*range(_LAYERS_TRIED), *self.kinds, len(layers) - 1}, blueprint.plan)
            blueprint.behaviour.skipped = skipped_layers(blueprint, tried)
        self._parameters = [
            name
            for name, cut in blueprint.plan.tensors.items()
            if not cut.keys() & {"buffer", "apart"}
            and all(place in (FIRST, LAST, *self.kinds) for place in self._places(name))
        ]
        """Those of the ends, and of the first layer of each kind."""
        embedding = blueprint.parts.embedding
        self.has_plain_lookup = bool(embedding) and is_plain_lookup(blueprint.model.get_submodule(embedding))
        self._known: dict[Any, Any] = {}

    def microbatch(self, config: Config, degrees: Degrees, device: str) -> Microbatch:
        """Under `train.recompute=N` it has each kind of layer twice: as it is, and as `recomputed(kind)`."""
        if type(config.train.recompute) is int:
            plain, again = (changed(config, {"train.recompute": on}) for on in (False, True))
            return with_recomputed(self.microbatch(plain, degrees, device), self.microbatch(again, degrees, device))
        key = ("microbatch", microbatch_key(config, degrees), device)
        if key not in self._known:
            try:
                self._known[key] = trace_microbatch(self.blueprint, set(self.kinds), config, degrees, device)
            except RequestError:
                raise
            except Exception as error:
                cause = f"its layers do not run without weights ({type(error).__name__}: {str(error)[:200]})"
                fix = "it can still be trained; a run of a few steps shows its memory and speed"
                raise RequestError(Problem("model", f"cannot be planned: {cause}", fix)) from error
        return self._known[key]

    def loads(self, layout: RankLayout) -> list[RankLoad]:
        """Of each rank of the pipeline."""
        recompute = layout.config.train.recompute
        count = recompute if type(recompute) is int else 0
        key = ("loads", tuple(layout.stage_ranks), tuple(layout.stage_layers), count)
        if key not in self._known:
            again = layout.recomputed if count else frozenset()
            self._known[key] = [self._load(layout, index, again) for index in range(layout.degrees.size(LAYER_AXIS))]
        return self._known[key]

    def units(self, layout: RankLayout) -> list[UnitSizes]:
        """What a first rank would hold if it ran all stages, with one layer of each kind."""
        # More replicas change nothing that a rank holds.
        degrees = replace(layout.degrees, **{LAYER_AXIS: 1, FILL_AXIS: min(2, layout.degrees.size(FILL_AXIS))})
        key = ("units", degrees, _in_layer_settings(layout.config, layout.plugins))
        if key not in self._known:
            self._known[key] = self._units(lay_out(layout.plan, layout.config, degrees))
        return self._known[key]

    def _places(self, name: str) -> tuple[Place, ...]:
        """A table between two stacks counts with the first stage. It is one, however many layers follow it."""
        places = self.blueprint.plan.tensors[name].get("place", ())
        if self.blueprint.parts.between and set(self.blueprint.parts.layers).isdisjoint(parents(name)):
            return tuple(dict.fromkeys(FIRST if isinstance(place, int) else place for place in places))
        return tuple(places)

    def _layers_with_tied_weights(self) -> set[int]:
        every = (self._places(name) for name in self.blueprint.plan.tensors)
        return {place for places in every if len(places) > 1 for place in places if isinstance(place, int)}

    def _signature(self, layer: str) -> Any:
        weights = self.blueprint.model.get_submodule(layer).named_parameters()
        shapes = [(name, weight.shape, weight.requires_grad) for name, weight in weights]
        calls = self.blueprint.trace.attention
        stack = next(index for index, stack in enumerate(self.blueprint.parts.stacks) if layer in stack)
        # Convolutions with weights of one shape may work at different resolutions.
        first = self.blueprint.trace.calls[layer][0]
        sizes = [getattr(tensor, "shape", None) for tensor in (first.input, first.output)]
        return stack, shapes, sizes, [call.window for name, call in calls.items() if name.startswith(f"{layer}.")]

    def _load(self, layout: RankLayout, index: int, again: frozenset[int]) -> RankLoad:
        ranks = layout.stage_ranks
        stages = [stage for stage, rank in enumerate(ranks) if rank == index]
        spans = tuple(layout.stage_layers[stage] for stage in stages)
        layers = [layer for span in spans for layer in span]
        held = Counter[Place](self.kinds[layer] for layer in layers)
        run = Counter[Place](recomputed(self.kinds[layer]) if layer in again else self.kinds[layer] for layer in layers)
        first, last = ([(end, 1)] if layout.rank_of_place[end] == index else [] for end in (FIRST, LAST))
        neighbours = [other for stage in stages for other in (stage - 1, stage + 1) if 0 <= other < len(ranks)]
        sends = sum(ranks[other] != index for other in neighbours)
        return RankLoad(index, spans, (*first, *held.items(), *last), (*first, *run.items(), *last), sends)

    def _units(self, layout: RankLayout) -> list[UnitSizes]:
        units: dict[Any, UnitSizes] = {}
        for name in self._parameters:
            shard, cut = layout.shard(name), layout.plan.tensors[name]
            if shard is None:
                continue
            places, module = self._places(name), layout.plan.unit_of.get(name)
            axis, replicas = layout.data_groups(cut)
            blank = UnitSizes(places, module is None, axis, layout.degrees.group_kind(replicas))
            unit, share = units.setdefault((places, module, axis), blank), layout.held(shard).numel
            unit.shards.append(shard)
            unit.whole, unit.shard = unit.whole + shard.numel, unit.shard + share
            if not cut.get("frozen"):
                unit.trained, unit.trained_shard = unit.trained + shard.numel, unit.trained_shard + share
        return list(units.values())


def microbatch_key(config: Config, degrees: Degrees) -> Any:
    """Equal for layouts that run the same inside a layer, among those that one search tries."""
    sizes, train = tuple(degrees.size(axis) for axis in IN_LAYER_AXES), config.train
    return sizes, _in_layer_settings(config, plugins_for(config, degrees)), train.micro_batch, train.recompute


def _in_layer_settings(config: Config, plugins: Any) -> tuple[Any, ...]:
    inside = (plugin for plugin in plugins if set(IN_LAYER_AXES).issuperset(plugin.serves))
    return tuple(value_of(config, key) for plugin in inside for key in plugin.searched)


def _with_their_sources(layers: Iterable[int], plan: ModelPlan) -> set[int]:
    """With the layers that hand these more than the hidden state, without which they cannot run."""
    needed = set(layers)
    for layer in range(max(needed, default=0), 0, -1):
        if layer in needed:
            needed |= {one.made_at for one in plan.carried if one.crosses(layer)}
    return needed
