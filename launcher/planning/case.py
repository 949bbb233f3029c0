"""One layout of one model on one kind of hardware: all that the estimates are made from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, TypeVar

from launcher.config import Config
from launcher.planning.costs import FP32, Costs, RankLoad, ScheduleCosts, StateCosts, UnitSizes
from launcher.planning.links import Link, find_link
from launcher.planning.optimizer import OptimizerCosts
from launcher.plugin import lay_out
from launcher.topology import Degrees
from launcher.topology.traffic import bus_factor

if TYPE_CHECKING:
    from launcher.hardware import Hardware
    from launcher.planning.microbatch import Microbatch
    from launcher.planning.model import Model

Role = TypeVar("Role", bound=Costs)


@dataclass
class Case:
    model: Model
    hardware: Hardware
    config: Config
    degrees: Degrees
    ranks_per_node: int
    microbatch: Microbatch

    def __post_init__(self) -> None:
        self.on_gpu = self.hardware.device == "cuda"
        self.layout = lay_out(self.model.blueprint.plan, self.config, self.degrees, device_type=self.hardware.device)
        """That of the first rank."""
        self.itemsize = FP32 if self.layout.dtype == "float32" else 2
        self.loads = self.model.loads(self.layout)
        self.costs = [costs for plugin in self.layout.plugins if (costs := plugin.costs(self))]
        self.state, self.schedule = self._in_role(StateCosts), self._in_role(ScheduleCosts)
        self.optimizer = OptimizerCosts(self)
        self.costs.append(self.optimizer)
        self._units: dict[int, list[tuple[UnitSizes, int]]] = {}
        self._links: dict[str, Link] = {}

    def link(self, kind: str) -> Link:
        if kind not in self._links:
            order = tuple(self.config.parallel.order)
            self._links[kind] = find_link(self.hardware, self.degrees, order, self.ranks_per_node, kind)
        return self._links[kind]

    def bus_factor(self, operation: str, kind: str) -> float:
        return bus_factor(operation, self.degrees.group_size(kind))

    def units(self, load: RankLoad) -> list[tuple[UnitSizes, int]]:
        """What the load's first rank holds, which no other rank exceeds, and how many of each."""
        if load.index not in self._units:
            counts, self._units[load.index] = dict(load.places), []
            for unit in self.model.units(self.layout):
                if count := max((counts.get(place, 0) for place in unit.places), default=1):
                    self._units[load.index].append((unit, count))
        return self._units[load.index]

    def shared_elements(self, load: RankLoad) -> float:
        """The gradient terms that a rank sends to others that hold the same weights, such as tied ones."""
        return sum(costs.shared_elements(load) for costs in self.costs)

    @cached_property
    def activation_bytes(self) -> int:
        """What passes from one layer to the next."""
        rows = self.config.train.micro_batch * self.model.objective.rows_per_example
        return prod(self.layout.activation_shape(rows, self.model.row_length)) * self.itemsize

    def _in_role(self, role: type[Role]) -> Role:
        """The plugin's costs of this kind, or else those of a run without such a plugin."""
        found = next((costs for costs in self.costs if isinstance(costs, role)), None)
        if found is None:
            found = role(self)
            self.costs.append(found)
        return found
