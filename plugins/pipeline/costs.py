"""What a pipeline holds and sends, and how long it takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from launcher.toolkit import Case, InFlight, RankLoad, ScheduleCosts, Transfer

from .cuts import holders
from .schedules import Schedule


class PipelineCosts(ScheduleCosts):
    def __init__(self, case: Case, schedule: Schedule) -> None:
        super().__init__(case)
        self._schedule = schedule

    def in_flight(self, load: RankLoad) -> InFlight:
        return self._schedule.in_flight(load.index, self.case.layout.microbatches)

    def seconds(self, paces: Sequence[float]) -> float:
        return self._schedule.seconds(paces, self.case.layout.microbatches)

    def buffer_bytes(self, load: RankLoad) -> float:
        """The output of each microbatch in flight, and for each stage a tensor on its way in and one going out."""
        return self._message_bytes(load) * (self.in_flight(load).activations + 2 * len(load.layers))

    def transfers(self, load: RankLoad) -> Iterator[Transfer]:
        # With several stages, a rank has other work while a message travels.
        beside = "backward" if len(load.layers) > 1 else None
        yield Transfer("pp", load.sends, load.sends * self._message_bytes(load), True, beside)

    def shared_elements(self, load: RankLoad) -> float:
        layout, units = self.case.layout, self.case.units(load)
        return sum(count * unit.trained_shard * (len(holders(unit.places, layout)) - 1) for unit, count in units)

    def _message_bytes(self, load: RankLoad) -> float:
        """The mean over the rank's cuts of the hidden state and of all that is carried beside it."""
        plan = self.case.layout.plan
        cuts = [cut for span in load.layers for cut in (span.start, span.stop) if 0 < cut < len(plan.layer_costs)]
        carried = sum(one.width for one in plan.carried for cut in cuts if one.crosses(cut)) / len(cuts)
        return self.case.activation_bytes * (1 + carried / prod(plan.hidden_shape))
