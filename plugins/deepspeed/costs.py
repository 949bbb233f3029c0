"""What DeepSpeed's ZeRO holds and sends."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from launcher.toolkit import FP32, Activations, Moment, RankLoad, Sizes, StateCosts, Transfer

from .settings import BUCKET, replica_axes, zero_axis

# DeepSpeed's defaults at stage 3, in elements: what it keeps gathered, and the tensors that it never lets go in a step.
_LIVE, _PERSISTENT = 10**9, 10**5


class ZeroCosts(StateCosts):
    heap_share = 2
    library_bytes = 76 * 2**20

    def updated_elements(self, load: RankLoad) -> float:
        return Sizes.of(self.case.units(load)).trained // self.case.degrees.size(zero_axis(self.case.degrees))

    def master_elements(self, load: RankLoad) -> float:
        return self.updated_elements(load)

    def moments(self, load: RankLoad, activations: Activations) -> Iterator[Moment]:
        case, held = self.case, Sizes.of(self.case.units(load))
        stage, ranks = case.config.parallel.sharding_stage, case.degrees.size(zero_axis(case.degrees))
        shard, weights = held.trained / ranks * FP32, held.whole * case.itemsize
        # On CPUs only the pages that are written to count.
        bucket = (BUCKET * 2 if case.on_gpu else min(held.trained, BUCKET)) * FP32
        if stage == 3:
            yield Moment(weights / ranks + min(held.whole, _LIVE) * case.itemsize, 2 * shard, activations.most, bucket)
            return
        gradients = held.trained * FP32 if stage == 1 else shard
        early = gradients if activations.after_a_backward else 0
        yield Moment(weights, early, activations.most, bucket if stage == 2 else 0)
        yield Moment(weights, gradients + shard, 0, bucket)

    def transfers(self, load: RankLoad) -> Iterator[Transfer]:
        case, held = self.case, Sizes.of(self.case.units(load))
        stage, axis = case.config.parallel.sharding_stage, zero_axis(case.degrees)
        buckets, gradients = 1 + held.whole // BUCKET, held.trained * FP32
        gathered = (held.whole if stage == 3 else held.trained) * case.itemsize * case.bus_factor("all_gather", axis)
        transfer = partial(Transfer, axis, is_copied=True)
        if stage < 3:
            # It reduces with all-reduces, and each rank then keeps its own part.
            beside = "backward" if stage == 2 else None
            yield transfer(buckets, gradients * case.bus_factor("all_reduce", axis), stage == 2, beside)
            yield transfer(1, gathered, False)
        else:
            # Parameters that are used again soon enough stay gathered for the backward pass.
            again = max(0.0, 1 - _LIVE / 2 / held.whole)
            persistent = sum(unit.in_tensors_below(_PERSISTENT + 1) * count for unit, count in case.units(load))
            once = gathered * persistent / held.whole
            yield transfer(1, once, False)
            yield transfer(buckets, gathered - once, True, "forward")
            yield transfer(buckets, (gathered - once) * again, True, "backward")
            yield transfer(buckets, gradients * case.bus_factor("reduce_scatter", axis), True, "backward")
        for other in replica_axes(case.degrees):
            yield Transfer(other, 1, gradients / case.degrees.size(axis) * case.bus_factor("all_reduce", other), False)
