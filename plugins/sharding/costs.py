"""What sharding holds at the fullest moments of a step, and what it sends."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from launcher.toolkit import (
    FIRST,
    FP32,
    Activations,
    Moment,
    RankLoad,
    Sizes,
    StateCosts,
    Transfer,
    UnitSizes,
    shares_memory,
)

from .cuts import gradients_stay_whole, weights_stay_whole


class ShardedCosts(StateCosts):
    heap_share = 0.75

    def master_elements(self, load: RankLoad) -> float:
        """A rank's part of the weights is its master. What no rank shares has a master apart, as in a replica."""
        if self.case.config.parallel.offload:
            return self.updated_elements(load)
        return Sizes.of(self._units(load, split=False)).trained if self.case.itemsize != FP32 else 0

    def moments(self, load: RankLoad, activations: Activations) -> Iterator[Moment]:
        case, units = self.case, self._units(load, split=True)
        size, stage, accumulating = (
            case.itemsize,
            case.config.parallel.sharding_stage,
            gradients_stay_whole(case.layout),
        )
        unshared = Sizes.of(self._units(load, split=False))
        root = Sizes.of([(unit, count) for unit, count in units if unit.is_root])
        rest = Sizes.of([(unit, count) for unit, count in units if not unit.is_root])
        one_of = {
            place: Sizes.of([(unit, 1) for unit, _ in units if unit.places == (place,) and not unit.is_root])
            for place, _ in load.places
        }
        embedding = one_of.pop(FIRST, Sizes())
        layer = max(one_of.values(), default=Sizes())

        trained = rest.trained_shard + root.trained_shard
        frozen = rest.shard + root.shard - trained
        stored = trained * (size if case.config.parallel.offload else FP32) + (frozen + unshared.whole) * size
        gradients = (root.trained + unshared.trained + (rest.trained if accumulating else rest.trained_shard)) * FP32
        early = gradients if activations.after_a_backward or accumulating else unshared.trained * FP32

        def weights(in_use: int) -> float:
            return stored + size * (root.whole + (in_use if stage == 3 else rest.whole))

        # At the loss.
        yield Moment(weights(0), early, activations.top, 0)
        # In a layer's backward pass it fills its bucket, the last one's is reduced, and the next one's weights arrive.
        # The loss has made the head's gradient by then.
        filling = reducing = last_bucket = last_reducing = 0.0
        if not accumulating:
            filling, reducing = layer.trained * FP32, self._reducing_bytes(layer)
            last_bucket, last_reducing = embedding.trained * FP32, self._reducing_bytes(embedding)
        arriving = layer.whole * size if stage == 3 else 0
        so_far = max(early, root.trained * FP32)
        yield Moment(weights(layer.whole), so_far + filling, activations.in_layer, arriving + reducing)
        # At the embedding. The step's last backward pass has freed the gathered layers, unless they stay.
        left = stored + size * (root.whole + (rest.whole if weights_stay_whole(case.layout) else 0))
        yield Moment(left, gradients + last_bucket, activations.bottom, reducing)
        yield Moment(left, gradients, 0, last_reducing)
        # While the root is reduced, and then the tied weights are summed.
        left = left if weights_stay_whole(case.layout) else stored
        reduced = gradients if accumulating else (trained + unshared.trained) * FP32
        yield Moment(left, reduced, 0, max(self._reducing_bytes(root), FP32 * case.shared_elements(load)))

    def transfers(self, load: RankLoad) -> Iterator[Transfer]:
        case, level = self.case, self.case.config.parallel.sharding_stage
        for unit, count in case.units(load):
            stage, others = 1 if unit.is_root else level, case.degrees.size(unit.axis) - 1
            forward, backward = (None, None) if unit.is_root else ("forward", "backward")
            weights, gradients = count * unit.shard * case.itemsize, count * unit.trained_shard * FP32
            # Below stage 3, frozen weights stay gathered from step to step.
            gathered = weights if level == 3 else count * unit.trained_shard * case.itemsize
            gather = partial(Transfer, unit.axis, count, is_copied=True, operators=count * len(unit.shards))
            yield gather(others * gathered, stage == 3, forward)
            if stage == 3 and (unit.places != (FIRST,) or (unit.trained and not case.model.has_plain_lookup)):
                yield gather(others * weights, True, backward)
            yield Transfer(unit.axis, count, others * gradients, stage >= 2, backward, is_copied=True)
            yield Transfer(
                unit.replicas, count, gradients * case.bus_factor("all_reduce", unit.replicas), False, backward
            )

    def _units(self, load: RankLoad, split: bool) -> list[tuple[UnitSizes, int]]:
        return [pair for pair in self.case.units(load) if (self.case.degrees.size(pair[0].axis) > 1) == split]

    def _reducing_bytes(self, unit: Sizes) -> float:
        """Its bucket, and the rank's part of the sum. gloo receives into a second bucket."""
        case = self.case
        on_gloo = not case.on_gpu and not shares_memory(case.config, case.degrees.world, case.ranks_per_node)
        return (unit.trained * (2 if on_gloo else 1) + unit.trained_shard) * FP32
