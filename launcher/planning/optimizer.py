"""What the optimizer keeps, and what it costs to bring whole tensors to their owners. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, prod
from typing import TYPE_CHECKING

from launcher.optim.owners import ROUND_ELEMENTS
from launcher.planning.costs import FP32, Costs, RankLoad, Sizes, Transfer
from launcher.shards import Shard
from launcher.topology.axes import LAYER_AXIS

if TYPE_CHECKING:
    from launcher.planning.case import Case

_BF16 = 2
# Newton-Schulz holds the new matrix and two square ones, and an optimizer of the user's is assumed to need as much.
_TEMPORARIES = 3


@dataclass
class Updating:
    """What the mean rank of a pipeline stage updates. Sizes count elements."""

    slots: float = 0
    """The state for each element of its shards."""
    owned_state: float = 0
    """The state of the whole tensors that it owns."""
    owned: float = 0
    held: float = 0
    """Its pieces of the tensors that are gathered, whoever owns them."""
    at_home: float = 0
    """The part of `owned` that it holds anyway."""
    largest: int = 0
    flops: float = 0


class OptimizerCosts(Costs):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        # Muon gathers a direction. Any other gathers the weight and the gradient.
        self._itemsize, self._gathered = (_BF16, 1) if case.model.assignment.muon else (FP32, 2)
        self._known: dict[object, Updating] = {}

    def of(self, load: RankLoad) -> Updating:
        if load.places not in self._known:
            self._known[load.places] = self._updating(load)
        return self._known[load.places]

    def state_elements(self, load: RankLoad) -> float:
        return self.case.state.updated_elements(load) * self.of(load).slots + self.of(load).owned_state

    def gathering_bytes(self, load: RankLoad) -> float:
        """In a round: the wholes, and beside them the update's temporaries or else the messages."""
        ours = self.of(load)
        wholes = max(ours.largest, min(ours.owned, ROUND_ELEMENTS))
        messages = wholes + (ours.held - ours.at_home) / self._rounds(ours) if self.case.degrees.world > 1 else 0
        return self._itemsize * (self._gathered * wholes + max(_TEMPORARIES * ours.largest, messages))

    def transfers(self, load: RankLoad) -> Iterator[Transfer]:
        ours = self.of(load)
        sent = self._gathered * (ours.owned - ours.at_home) + ours.held - ours.at_home
        if round(sent):
            calls = (self._gathered + 1) * self._rounds(ours)
            yield Transfer("world", calls, sent * self._itemsize, False, is_copied=True)

    def _rounds(self, ours: Updating) -> int:
        return max(1, ceil(ours.owned / ROUND_ELEMENTS))

    def _updating(self, load: RankLoad) -> Updating:
        case, model, ours = self.case, self.case.model, Updating()
        ranks = case.degrees.world // case.degrees.size(LAYER_AXIS)
        # An engine may cut the state finer than the layout does.
        finer = case.state.updated_elements(load) / max(1, Sizes.of(case.units(load)).trained_shard)
        state = elements = 0.0
        for unit, count in case.units(load):
            for shard in (shard for shard in unit.shards if shard.name in model.state_elements):
                name, size = shard.name, prod(shard.shape)
                held = shard.numel * finer * unit.trained_shard / max(1, unit.trained)
                elements += count * held
                if name in model.assignment.whole:
                    ours.owned_state += count * model.state_elements[name] / ranks
                    touched = largest = size
                else:
                    state += count * held * (model.state_elements[name] // max(1, size))
                    if name not in model.assignment.muon:
                        continue
                    ours.flops += count * model.muon_flops[name] / ranks
                    touched, largest = _matrices_touched(shard), prod(shard.shape[-2:])
                ours.owned += count * size / ranks
                ours.held += count * held
                ours.at_home += count * size / ranks * held / max(1, touched)
                ours.largest = max(ours.largest, largest)
        ours.slots = state / elements if elements else 0
        return ours


def _matrices_touched(shard: Shard) -> int:
    """The elements of the matrices that a shard has a part of."""
    return prod(shard.local_shape[:-2]) * prod(shard.shape[-2:])
