"""What a rank sends in a step, on which group. A collective counts as the bytes that a ring would send."""

from collections.abc import Iterator
from typing import NamedTuple

from launcher.comm.meter import bus_factor
from launcher.models.layout import FIRST, LAST
from launcher.planning.case import FP32, ZERO_BUCKET, ZERO_LIVE, Case
from launcher.planning.model import RankLoad, Sizes

# The count of tokens, and then the figures with each rank's peak memory: two small all-reduces of 8-byte numbers.
_FIGURES, _METRICS_CALLS = 8, 2


class Transfer(NamedTuple):
    kind: str
    calls: float
    sent_bytes: float
    each_microbatch: bool
    beside: str | None = None
    """What a GPU computes meanwhile: `forward`, `backward` or `attention`. None: it waits."""


def stage_transfers(case: Case, stage: RankLoad) -> list[Transfer]:
    transfers = []
    for place, count in stage.runs:
        cost = case.costs[place]
        for kind, sent in cost.sent_bytes.items():
            hidden, beside = (sent, "attention") if kind == "cp" else (cost.overlapped_bytes.get(kind, 0), "backward")
            for part, cover in ((sent - hidden, None), (hidden, beside)):
                if part:
                    transfers.append(Transfer(kind, count * cost.calls[kind] * part / sent, count * part, True, cover))
    # With several stages, a rank has other work while a message travels.
    cover = "backward" if len(stage.layers) > 1 else None
    transfers.append(Transfer("pp", stage.sends, stage.sends * case.activation_bytes, True, cover))
    transfers += {"replicas": _replicas, "sharded": _sharded, "zero": _zero}[case.sync](case, stage)
    metrics = 8 * (_FIGURES + case.degrees.world) * bus_factor("all_reduce", case.degrees.world)
    transfers.append(Transfer("world", _METRICS_CALLS, metrics + FP32 * shared_elements(case, stage), False))
    return [transfer for transfer in transfers if transfer.sent_bytes]


def shared_elements(case: Case, stage: RankLoad) -> float:
    """The gradient terms that a rank sends to others that hold the same weights: tied ones, and replicated norms."""
    ends_apart = case.degrees.pp > 1 and case.config.parallel.schedule not in ("zero_bubble", "dualpipe")
    total = 0.0
    for unit, count in case.units(stage):
        peers = int(ends_apart) if {FIRST, LAST} <= set(unit.places) else 0 if unit.places else case.degrees.pp - 1
        total += count * (unit.traded + peers * unit.trained_shard)
    return total


def group_size(case: Case, kind: str) -> int:
    degrees = case.degrees
    return degrees.dp * degrees.sep if kind == "dp_sep" else getattr(degrees, kind)


def _share(case: Case, operation: str, kind: str) -> float:
    return bus_factor(operation, group_size(case, kind))


def _replicas(case: Case, stage: RankLoad) -> Iterator[Transfer]:
    for unit, count in case.units(stage):
        sent = count * unit.trained * FP32 * _share(case, "all_reduce", unit.replicas)
        in_layer = any(isinstance(place, int) for place in unit.places)
        yield Transfer(unit.replicas, count * in_layer, sent, False, "backward" if in_layer else None)


def _sharded(case: Case, stage: RankLoad) -> Iterator[Transfer]:
    for unit, count in case.units(stage):
        level, others = 1 if unit.is_root else case.level, group_size(case, unit.axis) - 1
        forward, backward = (None, None) if unit.is_root else ("forward", "backward")
        weights, gradients = count * unit.shard * case.itemsize, count * unit.trained_shard * FP32
        # Below stage 3, frozen weights stay gathered from step to step.
        gathered = weights if case.level == 3 else count * unit.trained_shard * case.itemsize
        yield Transfer(unit.axis, count, others * gathered, level == 3, forward)
        if level == 3 and (unit.places != (FIRST,) or (unit.trained and not case.model.has_plain_lookup)):
            yield Transfer(unit.axis, count, others * weights, True, backward)
        yield Transfer(unit.axis, count, others * gradients, level >= 2, backward)
        yield Transfer(unit.replicas, count, gradients * _share(case, "all_reduce", unit.replicas), False, backward)


def _zero(case: Case, stage: RankLoad) -> Iterator[Transfer]:
    axis, held = case.zero_axis, Sizes.of(case.units(stage))
    buckets, gradients = 1 + held.whole // ZERO_BUCKET, held.trained * FP32
    gathered = (held.whole if case.level == 3 else held.trained) * case.itemsize * _share(case, "all_gather", axis)
    if case.level < 3:
        # It reduces with all-reduces, and each rank then keeps its own part.
        beside = "backward" if case.level == 2 else None
        yield Transfer(axis, buckets, gradients * _share(case, "all_reduce", axis), case.level == 2, beside)
        yield Transfer(axis, 1, gathered, False)
    else:
        # Parameters that are used again soon enough stay gathered for the backward pass.
        again = max(0.0, 1 - ZERO_LIVE / 2 / held.whole)
        once = gathered * sum(unit.persistent * count for unit, count in case.units(stage)) / held.whole
        yield Transfer(axis, 1, once, False)
        yield Transfer(axis, buckets, gathered - once, True, "forward")
        yield Transfer(axis, buckets, (gathered - once) * again, True, "backward")
        yield Transfer(axis, buckets, gradients * _share(case, "reduce_scatter", axis), True, "backward")
    for other in sorted({"dp", "sep"} - {axis}):
        yield Transfer(other, 1, gradients / group_size(case, axis) * _share(case, "all_reduce", other), False)
