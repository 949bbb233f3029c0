"""The schedules: where each puts its stages, how many microbatches it takes, what it holds, and how long it idles.

A new one is a class and an entry in `SCHEDULES`. Its passes come from `ahead`, or from torch's class of that name.
"""

from collections.abc import Sequence
from typing import ClassVar

from launcher import Config
from launcher.toolkit import InFlight


class Schedule:
    """One forward, one backward (1F1B, https://arxiv.org/abs/2006.09503). The others say how they differ."""

    torch_class: ClassVar[str | None] = None
    """The class of `torch.distributed.pipelining` that orders its passes."""
    defers_weights: ClassVar[bool] = False
    """Whether a backward pass sends the input's gradient on before it makes those of the weights."""
    stage_counts: ClassVar[tuple[int, ...]] = ()
    """The values of `stages_per_rank` that a search tries, if the schedule reads that key."""

    def __init__(self, pp: int, stages_per_rank: int) -> None:
        self.pp, self.stages_per_rank = pp, stages_per_rank

    def stage_ranks(self) -> list[int]:
        """The pp index that runs each stage."""
        return list(range(self.pp))

    def fits(self, microbatches: int) -> bool:
        return microbatches >= self.pp

    def ahead(self, rank: int, microbatches: int) -> int:
        """The forward passes that a rank runs ahead of its backward passes: here, as many as fill the later stages."""
        return self.pp - 1 - rank

    def in_flight(self, rank: int, microbatches: int) -> InFlight:
        return InFlight(min(self.pp - rank, microbatches))

    def filling(self, microbatches: int) -> float:
        """The share of the other ranks' time for a microbatch during which the slowest one idles."""
        return 1

    def seconds(self, paces: Sequence[float], microbatches: int) -> float:
        """From each rank's time for a microbatch. The slowest sets the pace, and the others fill and drain the pipe."""
        return microbatches * max(paces) + self.filling(microbatches) * (sum(paces) - max(paces))


class GPipe(Schedule):
    """All forward passes, then all backward passes (https://arxiv.org/abs/1811.06965)."""

    def fits(self, microbatches: int) -> bool:
        return microbatches >= 1

    def ahead(self, rank: int, microbatches: int) -> int:
        return microbatches

    def in_flight(self, rank: int, microbatches: int) -> InFlight:
        return InFlight(microbatches, losses=microbatches)


class Interleaved(Schedule):
    """1F1B with several stages on a rank, which microbatches pass in rounds (https://arxiv.org/abs/2104.04473)."""

    torch_class = "ScheduleInterleaved1F1B"
    stage_counts = (2, 4)

    def stage_ranks(self) -> list[int]:
        return list(range(self.pp)) * self.stages_per_rank

    def fits(self, microbatches: int) -> bool:
        return microbatches >= self.pp and microbatches % (microbatches // self.pp) == 0

    def in_flight(self, rank: int, microbatches: int) -> InFlight:
        a_round = microbatches // max(1, microbatches // self.pp)
        warm_up = (self.stages_per_rank - 1) * a_round + 2 * (self.pp - 1 - rank)
        return InFlight(min(warm_up + 1, self.stages_per_rank * microbatches))

    def filling(self, microbatches: int) -> float:
        return 1 / self.stages_per_rank


class ZeroBubble(Schedule):
    """ZB-V (https://arxiv.org/abs/2405.15362): the stages go down the ranks and back up, in a V."""

    torch_class = "ScheduleZBVZeroBubble"
    defers_weights = True

    def stage_ranks(self) -> list[int]:
        return [*range(self.pp), *reversed(range(self.pp))]

    def in_flight(self, rank: int, microbatches: int) -> InFlight:
        # The ranks nearest to the V's turn put off the most weight gradients, late in a step.
        deferred = max(1, min(2 * rank + 1, 2 * (microbatches - self.pp + rank) - 1))
        return InFlight(min(2 * self.pp, microbatches + rank + 1), 1, deferred, self.pp - 2 - rank)

    def filling(self, microbatches: int) -> float:
        # It needs 2 pp - 1 microbatches to fill its gaps.
        missing = max(0, 2 * self.pp - 1 - microbatches)
        return (1 + missing / max(1, self.pp - 1)) / 6


class DualPipe(ZeroBubble):
    """DualPipeV, which is DeepSeek-V3's schedule (https://arxiv.org/abs/2412.19437) folded into a V."""

    torch_class = "ScheduleDualPipeV"

    def fits(self, microbatches: int) -> bool:
        return microbatches >= 2 * self.pp

    def in_flight(self, rank: int, microbatches: int) -> InFlight:
        return InFlight(2 * self.pp + 1, 1, rank + 1, self.pp - 2 - rank)

    def filling(self, microbatches: int) -> float:
        return 1 / 6


SCHEDULES: dict[str, type[Schedule]] = {
    "1f1b": Schedule,
    "gpipe": GPipe,
    "interleaved": Interleaved,
    "zero_bubble": ZeroBubble,
    "dualpipe": DualPipe,
}


def schedule_of(config: Config, pp: int) -> Schedule:
    return SCHEDULES[config.parallel.schedule](pp, config.parallel.stages_per_rank)
