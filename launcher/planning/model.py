"""A model as a plan sees it: kinds of layer, and what a rank holds of each, from the real shard records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from launcher.cluster.heap import OWN_PAGES_BYTES
from launcher.config import Config
from launcher.config.schema.parallel import ParallelConfig
from launcher.errors import Problem, RequestError
from launcher.models.blueprint import Blueprint
from launcher.models.flops import flops_per_token
from launcher.models.layout import (
    FIRST,
    LAST,
    Cut,
    cut_by_data,
    cut_by_ep,
    cut_by_mp,
    data_axes,
    partition_heads,
    recomputed_layers,
    stage_layers,
    stage_ranks,
)
from launcher.planning.fakes import Place
from launcher.planning.microbatch import Microbatch, ShallowBehaviour, recomputed, trace_microbatch, with_recomputed
from launcher.shards import Shard
from launcher.topology import GROUP_KINDS, Degrees
from launcher.training.layers import is_plain_lookup
from launcher.training.replicas import replica_kind

# DeepSpeed's default for `stage3_param_persistence_threshold`.
_ZERO_PERSISTENT = 10**5
_HEAP_ELEMENTS = OWN_PAGES_BYTES // 4
# Enough for any pattern in which kinds of layer take turns.
_LAYERS_TRIED = 12


@dataclass
class UnitSizes:
    """Parameters that are gathered and reduced together. Sizes count elements."""

    places: tuple[Place, ...]
    is_root: bool
    """Gathered and reduced once a step, whatever the sharding stage."""
    axis: str
    replicas: str
    """The kind of group whose ranks hold the same shard."""
    whole: int = 0
    """What the rank computes with."""
    shard: int = 0
    """Its share of that along `axis`."""
    trained: int = 0
    trained_shard: int = 0
    """The parts of `whole` and `shard` that are not frozen."""
    small: int = 0
    """The part of `whole` in tensors that a CPU rank keeps in its heap."""
    persistent: int = 0
    """The part of `whole` in tensors that DeepSpeed's stage 3 keeps gathered all through a step."""
    traded: float = 0
    """Gradient terms that it sends to other mp ranks, which hold the same elements."""


class Sizes(NamedTuple):
    """The sizes of some units together."""

    whole: int = 0
    shard: int = 0
    trained: int = 0
    trained_shard: int = 0

    @staticmethod
    def of(units: Sequence[tuple[UnitSizes, int]]) -> "Sizes":
        sizes = ((u.whole * n, u.shard * n, u.trained * n, u.trained_shard * n) for u, n in units)
        return Sizes(*map(sum, zip(*sizes, strict=True)))


@dataclass(frozen=True)
class RankLoad:
    """All that one pp rank runs."""

    index: int
    layers: tuple[range, ...]
    places: tuple[tuple[Place, int], ...]
    """Each part of the model that it holds, and how many of it."""
    runs: tuple[tuple[Place, int], ...]
    """The same by their costs, which tell the layers that `train.recompute=N` picks from the others."""
    sends: int
    """Tensors that it sends for a microbatch: activations on, and gradients back."""


class Model:
    """It remembers what it has worked out, since a search asks for the same pieces again and again."""

    def __init__(self, config: Config, blueprint: Blueprint | None = None) -> None:
        is_ours = blueprint is None
        self.blueprint = blueprint = blueprint or Blueprint(config.model, config.train.seed)
        self.parameters = sum(prod(shape) for name, shape in blueprint.shapes.items() if name not in blueprint.buffers)
        self.flops_per_token = flops_per_token(blueprint, config.data.seq_len)
        layers, self.tokens = blueprint.parts.layers, config.data.seq_len if blueprint.trace.reads_tokens else 1
        hidden = getattr(blueprint.trace.calls[layers[0]][0].output, "shape", ()) if layers else ()
        self.width: int = prod(hidden[2 if blueprint.trace.reads_tokens else 1 :])
        """The elements that a layer hands on for a token. A sample that is not text counts as one token."""
        trained = (any(w.requires_grad for w in blueprint.model.get_submodule(name).parameters()) for name in layers)
        # A frozen layer keeps activations only if a gradient must pass through it.
        signatures = list(zip(map(self._signature, layers), accumulate(trained, max), strict=True))
        self.kinds = [signatures.index(signature) for signature in signatures]
        """For each layer, the first one that is like it."""
        if is_ours and len(layers) > _LAYERS_TRIED:
            blueprint.behaviour = ShallowBehaviour(blueprint, {*range(_LAYERS_TRIED), *self.kinds, len(layers) - 1})
        self.widths = {kind: self._widths(blueprint.parts.layers[kind]) for kind in set(self.kinds)}
        self._cuts = {
            name: cut
            for name, cut in blueprint.cuts()["tensors"].items()
            if not cut.get("buffer") and all(place in (FIRST, LAST, *self.kinds) for place in cut.get("place", ()))
        }
        embedding = blueprint.parts.embedding
        self.has_plain_lookup = bool(embedding) and is_plain_lookup(blueprint.model.get_submodule(embedding))
        self._known: dict[Any, Any] = {}

    def microbatch(self, config: Config, degrees: Degrees, device: str) -> Microbatch:
        """Under `train.recompute=N` it has each kind of layer twice: as it is, and as `recomputed(kind)`."""
        train = config.train
        if type(train.recompute) is int:
            plain, again = (
                self.microbatch(replace(config, train=replace(train, recompute=on)), degrees, device)
                for on in (False, True)
            )
            return with_recomputed(plain, again)
        splits = (degrees.mp, degrees.sep, degrees.cp, degrees.ep, degrees.mp > 1 and config.parallel.sequence_parallel)
        key = ("microbatch", *splits, train.micro_batch, train.recompute, device)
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

    def stages(self, parallel: ParallelConfig, recompute: bool | int | str) -> list[RankLoad]:
        ranks, count = stage_ranks(parallel), recompute if type(recompute) is int else 0
        key = ("stages", tuple(ranks), tuple(parallel.stage_layers or ()), count)
        if key not in self._known:
            cuts = self.blueprint.cuts()
            spans, again = stage_layers(cuts, parallel), set(recomputed_layers(cuts, parallel, count))
            self._known[key] = [self._stage(index, spans, ranks, again) for index in range(parallel.pp)]
        return self._known[key]

    def units(self, stage: RankLoad, degrees: Degrees, sequence_parallel: bool) -> list[tuple[UnitSizes, int]]:
        """What the stage's first rank holds, which no other rank exceeds, and how many of each."""
        key = ("units", min(degrees.dp, 2), degrees.sharding, degrees.sep, degrees.mp, degrees.ep, sequence_parallel)
        if key not in self._known:
            self._known[key] = self._units(degrees, sequence_parallel)
        counts = dict(stage.places)
        held = ((unit, max((counts.get(place, 0) for place in unit.places), default=1)) for unit in self._known[key])
        return [(unit, count) for unit, count in held if count]

    def _signature(self, layer: str) -> Any:
        prefix, blueprint = f"{layer}.", self.blueprint
        weights = blueprint.model.get_submodule(layer).named_parameters()
        shapes = [(name, weight.shape, weight.requires_grad) for name, weight in weights]
        calls = (call for name, call in blueprint.trace.attention.items() if name.startswith(prefix))
        return shapes, [(call.mask or {}).get("local_size") for call in calls]

    def _widths(self, layer: str) -> tuple[int, int, int]:
        """A token's elements in the layer's queries, in its keys, and on their way to its experts."""
        trace, prefix = self.blueprint.trace, f"{layer}."
        calls = [call for name, call in trace.attention.items() if name.startswith(prefix)]
        choices = [trace.calls[name][0].args[1] for name in self.blueprint.parts.experts if name.startswith(prefix)]
        return (
            sum(call.query[0, :, 0].numel() for call in calls),
            sum(call.key[0, :, 0].numel() for call in calls),
            sum(chosen.shape[-1] for chosen in choices) * self.width,
        )

    def _stage(self, index: int, spans: list[range], ranks: list[int], again: set[int]) -> RankLoad:
        mine = [number for number, rank in enumerate(ranks) if rank == index]
        layers = Counter(self.kinds[layer] for number in mine for layer in spans[number])
        first, last = ([(end, 1)] * (ranks[at] == index) for end, at in ((FIRST, 0), (LAST, -1)))
        sends = sum(0 <= n < len(ranks) and ranks[n] != index for number in mine for n in (number - 1, number + 1))
        work = Counter[Place](
            recomputed(self.kinds[layer]) if layer in again else self.kinds[layer]
            for number in mine
            for layer in spans[number]
        )
        held = tuple(spans[number] for number in mine)
        return RankLoad(index, held, (*first, *layers.items(), *last), (*first, *work.items(), *last), sends)

    def _units(self, degrees: Degrees, sequence_parallel: bool) -> list[UnitSizes]:
        units: dict[Any, UnitSizes] = {}
        at = dict.fromkeys(GROUP_KINDS, 0)
        for name, cut in self._cuts.items():
            shard = cut_by_mp(Shard.whole(name, self.blueprint.shapes[name]), cut, degrees, 0, sequence_parallel)
            assert shard is not None
            if cut.get("expert") and degrees.ep > 1:
                shard = cut_by_ep(shard, degrees.ep, 0)
            places, (axis, replicas) = tuple(cut.get("place", ())), data_axes(cut, degrees)
            is_embedding = places == (FIRST,) and name == f"{self.blueprint.parts.embedding}.weight"
            is_root = not is_embedding and not any(isinstance(place, int) for place in places)
            unit = units.setdefault(
                (places, is_root, axis), UnitSizes(places, is_root, axis, replica_kind(degrees, replicas))
            )
            whole, share = prod(shard.local_shape), prod(cut_by_data(shard, cut, degrees, at).local_shape)
            unit.whole, unit.shard = unit.whole + whole, unit.shard + share
            unit.small += whole * (whole < _HEAP_ELEMENTS)
            unit.persistent += whole * (whole <= _ZERO_PERSISTENT)
            if cut.get("frozen"):
                continue
            unit.trained, unit.trained_shard = unit.trained + whole, unit.trained_shard + share
            if "mp" in shard.summed_over:
                unit.traded += _traded(shard, cut, degrees.mp) / degrees.sharding
        return list(units.values())


def _traded(shard: Shard, cut: Cut, mp: int) -> float:
    """The mean over the mp ranks. Of n holders, each sends 2(n-1)/n of the elements, as in an all-reduce."""
    if "sections" not in cut:
        return prod(shard.shape) * 2 * (mp - 1) / mp
    slices = 0
    for section in cut["sections"]:
        if "queries" in section:
            holders = Counter(
                key for share in partition_heads(section["queries"], section["units"], mp) for key in share.keys
            )
            slices += section["width"] * sum(2 * (count - 1) for count in holders.values())
    return slices * prod(shard.shape) / shard.shape[cut["dim"]] / mp
