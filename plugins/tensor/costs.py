"""What mp sends once a step. Its collectives inside the model are in the trace of a microbatch."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from launcher import Shard
from launcher.toolkit import FP32, Costs, RankLoad, Transfer, UnitSizes, partition_section

from .cuts import copies_are_made_equal, may_drift


class TensorCosts(Costs):
    def shared_elements(self, load: RankLoad) -> float:
        return sum(count * self._share(unit) * self._traded(unit) for unit, count in self.case.units(load))

    def transfers(self, load: RankLoad) -> Iterator[Transfer]:
        case, layout = self.case, self.case.layout
        if copies_are_made_equal(case.config, case.hardware.device):
            elements = sum(
                count * self._share(unit) * shard.numel
                for unit, count in case.units(load)
                for shard in self._trained(unit)
                if may_drift(shard, layout)
            )
            yield Transfer("mp", 1, FP32 * elements * case.bus_factor("broadcast", "mp"), False)

    def _share(self, unit: UnitSizes) -> float:
        return 1 / self.case.degrees.size(unit.axis)

    def _trained(self, unit: UnitSizes) -> list[Shard]:
        return [shard for shard in unit.shards if not self.case.layout.plan.tensors[shard.name].get("frozen")]

    def _traded(self, unit: UnitSizes) -> float:
        """The mean over the mp ranks. Of n holders, each sends 2(n-1)/n of the elements, as in an all-reduce."""
        mp, total = self.case.degrees.mp, 0.0
        for shard in self._trained(unit):
            if "mp" in shard.summed_over:
                cut = self.case.layout.plan.tensors[shard.name]
                extra_copies: float = mp - 1
                if "sections" in cut:
                    held = sum(one["width"] * sum(map(len, partition_section(one, mp))) for one in cut["sections"])
                    extra_copies = held / shard.shape[cut["dim"]] - 1
                total += 2 * extra_copies * prod(shard.shape) / mp
        return total
