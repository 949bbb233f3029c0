"""What the pipeline schedules hold at once, and how long they idle."""

from collections.abc import Sequence

from launcher.config.schema.parallel import ParallelConfig


def in_flight(parallel: ParallelConfig, rank: int, microbatches: int) -> tuple[int, int]:
    """The most (stage, microbatch) pairs that a rank holds activations of, and that wait for weight gradients."""
    pp, schedule = parallel.pp, parallel.schedule
    if pp == 1 or schedule == "1f1b":
        return min(pp - rank, microbatches), 0
    if schedule == "gpipe":
        return microbatches, 0
    if schedule == "interleaved":
        a_round = microbatches // max(1, microbatches // pp)
        warm_up = (parallel.stages_per_rank - 1) * a_round + 2 * (pp - 1 - rank)
        return min(warm_up + 1, parallel.stages_per_rank * microbatches), 0
    if schedule == "dualpipe":
        return 2 * pp + 1, rank + 1
    return min(2 * pp, microbatches + rank + 1), max(1, min(2 * rank + 1, 2 * (microbatches - pp + rank) - 1))


def pipeline_seconds(parallel: ParallelConfig, seconds: Sequence[float], microbatches: int) -> float:
    """From each rank's time for a microbatch. The slowest sets the pace, and the others fill and drain the pipe."""
    slowest, others = max(seconds), sum(seconds) - max(seconds)
    filling = {"interleaved": 1 / parallel.stages_per_rank, "dualpipe": 1 / 6, "zero_bubble": 1 / 6}
    share = filling.get(parallel.schedule, 1.0)
    if parallel.schedule == "zero_bubble":  # It needs 2 pp - 1 microbatches to fill its gaps.
        share += max(0, 2 * parallel.pp - 1 - microbatches) / max(1, parallel.pp - 1) / 6
    return microbatches * slowest + share * others
