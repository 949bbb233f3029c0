"""The terms in which a plugin states its costs, and those of a run with none. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

from launcher.shards import Shard
from launcher.shards.layout import BUCKET_ELEMENTS

if TYPE_CHECKING:
    from launcher.planning.case import Case

FP32 = 4
Place = int | str
"""The index of the first layer of a kind, `first` or `last`."""


@dataclass(eq=False)
class UnitSizes:
    """Parameters that are gathered and reduced together. Sizes count elements."""

    places: tuple[Place, ...]
    is_root: bool
    """Whether they are in no unit of the model's plan."""
    axis: str
    replicas: str
    """The kind of group whose ranks hold the same shard."""
    shards: list[Shard] = field(default_factory=list)
    whole: int = 0
    """What the rank computes with."""
    shard: int = 0
    """Its share of that along `axis`."""
    trained: int = 0
    trained_shard: int = 0
    """The parts of `whole` and `shard` that are not frozen."""

    @property
    def is_in_layers(self) -> bool:
        return any(isinstance(place, int) for place in self.places)

    def in_tensors_below(self, elements: int) -> int:
        """The part of `whole` in tensors that are smaller than this."""
        return sum(shard.numel for shard in self.shards if shard.numel < elements)


class Sizes(NamedTuple):
    """The sizes of some units together."""

    whole: int = 0
    shard: int = 0
    trained: int = 0
    trained_shard: int = 0

    @staticmethod
    def of(units: Sequence[tuple[UnitSizes, int]]) -> Sizes:
        sizes = ((u.whole * n, u.shard * n, u.trained * n, u.trained_shard * n) for u, n in units)
        return Sizes(*map(sum, zip(*sizes, strict=True)))


@dataclass(frozen=True)
class RankLoad:
    """All that one rank of the pipeline runs."""

    index: int
    layers: tuple[range, ...]
    """Of each of its stages."""
    places: tuple[tuple[Place, int], ...]
    """Each part of the model that it holds, and how many of it."""
    runs: tuple[tuple[Place, int], ...]
    """The same by their costs, which tell the layers that `train.recompute=N` picks from the others."""
    sends: int
    """Tensors that it sends for a microbatch: activations on, and gradients back."""


class Transfer(NamedTuple):
    kind: str
    calls: float
    sent_bytes: float
    each_microbatch: bool
    beside: str | None = None
    """What a GPU computes meanwhile: `forward`, `backward` or `attention`. None: it waits."""
    is_copied: bool = False
    """Whether what arrives is copied out of its buffer, or added to a sum."""
    operators: float = 0
    """The launches that this takes, where each tensor is copied on its own."""


class Activations(NamedTuple):
    """Bytes, at three moments of a step."""

    top: float
    """At the loss, or as the backward pass reaches the last layer."""
    in_layer: float
    bottom: float
    """As a backward pass ends."""
    after_a_backward: bool
    """Whether a backward pass has run by the time that the most are held."""

    @property
    def most(self) -> float:
        return max(self.top, self.in_layer, self.bottom)


class Moment(NamedTuple):
    """Bytes that are held at once."""

    parameters: float
    gradients: float
    activations: float
    buffers: float


class InFlight(NamedTuple):
    """The most (stage, microbatch) pairs that a rank holds something of."""

    activations: int = 1
    losses: int = 1
    deferred: int = 0
    """Those that wait for their weight gradients."""
    beside_deferred: int = 0
    """The activations that it holds while the most of those wait."""


class Costs:
    """What a plugin adds to a step, beyond what the trace of a microbatch shows."""

    def __init__(self, case: Case) -> None:
        self.case = case

    def transfers(self, load: RankLoad) -> Iterable[Transfer]:
        return ()

    def shared_elements(self, load: RankLoad) -> float:
        """The gradient terms that a rank sends to others, for the shards that the plugin has marked as `summed`."""
        return 0

    def buffer_bytes(self, load: RankLoad) -> float:
        """What it holds all through a step."""
        return 0

    def custody_bytes(self, load: RankLoad) -> tuple[float, float]:
        """The parameters that are in its custody, and its optimizer's state for them."""
        return 0, 0


class ScheduleCosts(Costs):
    """Of the order in which microbatches run. Here it is one by one."""

    def in_flight(self, load: RankLoad) -> InFlight:
        return InFlight()

    def seconds(self, paces: Sequence[float]) -> float:
        """All microbatches, from each rank's time for one."""
        return self.case.layout.microbatches * max(paces)


class StateCosts(Costs):
    """Of what holds the weights, the gradients and the optimizer's state. Here it is whole replicas."""

    heap_share: float = 0
    """What a CPU rank's heap keeps of freed buffers, in multiples of the small weights. It was measured."""
    library_bytes: int = 0
    """What a CPU rank takes to import a library for it."""

    def updated_elements(self, load: RankLoad) -> float:
        return Sizes.of(self.case.units(load)).trained_shard

    def master_elements(self, load: RankLoad) -> float:
        """The fp32 weights that are kept apart from those which `moments` counts."""
        has_masters = self.case.itemsize != FP32 or self.case.config.parallel.offload
        return self.updated_elements(load) if has_masters else 0

    def moments(self, load: RankLoad, activations: Activations) -> Iterator[Moment]:
        """Those of a step at which the memory may be fullest."""
        held = Sizes.of(self.case.units(load))
        state = held.whole * self.case.itemsize, held.trained * FP32
        yield Moment(*state, activations.most, 0)
        yield Moment(*state, 0, FP32 * self.case.shared_elements(load))

    def transfers(self, load: RankLoad) -> Iterator[Transfer]:
        for unit, count in self.case.units(load):
            sent = count * unit.trained * FP32 * self.case.bus_factor("all_reduce", unit.replicas)
            if unit.is_in_layers:
                # Small layers share a bucket.
                calls = min(count, ceil(count * unit.trained / BUCKET_ELEMENTS))
                yield Transfer(unit.replicas, calls, sent, False, "backward")
            else:
                yield Transfer(unit.replicas, 0, sent, False)
