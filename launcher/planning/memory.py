"""A rank's memory at the fullest moment of a step, by part."""

from collections.abc import Iterator
from typing import NamedTuple

from launcher.models.layout import FIRST, LAST
from launcher.planning.case import FP32, ZERO_BUCKET, ZERO_LIVE, Case
from launcher.planning.microbatch import SHARED
from launcher.planning.model import Stage
from launcher.planning.pipeline import in_flight
from launcher.planning.traffic import shared_elements


class Memory(NamedTuple):
    """Bytes. The fp32 master weights count as `optimizer` where the model computes with a copy of them."""

    parameters: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float
    """What collectives and the pipeline send from and receive into."""
    runtime: float


class _Activations(NamedTuple):
    top: float
    """At the loss, or as the backward pass reaches the last layer."""
    in_layer: float
    bottom: float
    """As a backward pass ends."""
    after_a_backward: bool
    """Whether a backward pass has run by the time that the most are held."""


class _Moment(NamedTuple):
    parameters: float
    gradients: float
    activations: float
    buffers: float


def stage_memory(case: Case, stage: Stage) -> Memory:
    units, offload = case.units(stage), case.config.parallel.offload
    whole, shard = (sum(getattr(unit, size) * count for unit, count in units) for size in ("whole", "shard"))
    activations = _activations(case, stage)
    if case.sync == "replicas":
        masters = int(case.itemsize != FP32 or offload)
        most = max(activations.top, activations.in_layer, activations.bottom)
        moments = [_Moment(whole * case.itemsize, whole * FP32, most, 0)]
        moments.append(_Moment(whole * case.itemsize, whole * FP32, 0, _traded(case, stage)))
    elif case.sync == "fsdp":
        masters, moments = int(offload), list(_fsdp_moments(case, stage, activations))
    else:
        shard = -(-whole // getattr(case.degrees, case.zero_axis))
        masters, moments = 1, list(_zero_moments(case, stage, activations, whole, shard))
    state = 0 if offload and case.on_gpu else shard * FP32 * (masters + case.optimizer_slots)
    peak = max(moments, key=sum)
    buffers = peak.buffers + _pipeline_buffers(case, stage)
    return Memory(peak.parameters, peak.gradients, state, peak.activations, buffers, case.hardware.runtime_mib * 2**20)


def _activations(case: Case, stage: Stage) -> _Activations:
    costs, parallel, chunks = case.costs, case.config.parallel, len(stage.layers)
    counts = dict(stage.places)
    layers = [(costs[place], count) for place, count in stage.places if place not in (FIRST, LAST)]
    held, waiting = in_flight(parallel, stage.index, case.microbatches)
    chunk = sum(cost.kept_bytes * count for cost, count in layers) / chunks + costs[SHARED].kept_bytes
    deferred = sum(cost.linear_bytes * count for cost, count in layers) / chunks if waiting else 0
    first, last = (costs[end].kept_bytes * counts.get(end, 0) for end in (FIRST, LAST))
    # The loss is followed at once by its backward pass, except under gpipe.
    losses = held if parallel.schedule == "gpipe" else 1
    others = (held - 1) * (chunk + first) + (losses - 1) * last
    # Late in a step, weight gradients pile up on the ranks at the turn of a V.
    others = max(others, (parallel.pp - 2 - stage.index) * chunk + (waiting - 1) * deferred)
    top = others + first + chunk + (costs[LAST].peak_bytes if LAST in counts else 0)
    in_layer = others + first + max(chunk, deferred) + max(cost.peak_bytes - cost.kept_bytes for cost, _ in layers)
    bottom = others + deferred + (costs[FIRST].peak_bytes if FIRST in counts else 0)
    return _Activations(top, in_layer, bottom, held < chunks * case.microbatches)


def _pipeline_buffers(case: Case, stage: Stage) -> float:
    """torch keeps a tensor to receive into for every microbatch, and most schedules keep all that they sent."""
    parallel, size, count = case.config.parallel, case.activation_bytes, case.microbatches
    if parallel.pp == 1:
        return 0
    ends = sum(place in (FIRST, LAST) for place, _ in stage.places)
    receiving = (2 * len(stage.layers) - ends) * count
    # What it receives also gets a gradient, which stays until the next step.
    gradients = (len(stage.layers) - (stage.index == 0)) * count
    outputs = in_flight(parallel, stage.index, count)[0] if parallel.schedule == "1f1b" else len(stage.layers) * count
    return size * (receiving + gradients + outputs)


def _traded(case: Case, stage: Stage) -> float:
    """Gradients of tied or shared weights, copied out and received."""
    return 2 * FP32 * shared_elements(case, stage)


def _fsdp_moments(case: Case, stage: Stage, activations: _Activations) -> Iterator[_Moment]:
    units, size, level = case.units(stage), case.itemsize, case.level
    root, root_shard = (sum(getattr(u, name) for u, _ in units if u.is_root) for name in ("whole", "shard"))
    whole, shard = (sum(getattr(u, name) * n for u, n in units if not u.is_root) for name in ("whole", "shard"))
    embedding = sum(unit.whole for unit, _ in units if not unit.is_root and unit.places == (FIRST,))
    layer = max(
        sum(u.whole for u, _ in units if u.places == (place,))
        for place, _ in stage.places
        if place not in (FIRST, LAST)
    )
    masters = (shard + root_shard) * FP32
    accumulating = level == 1 and case.microbatches > 1
    gradients = root * FP32 + (whole if accumulating else shard) * FP32
    early = gradients if activations.after_a_backward else 0
    # gloo's collectives work on a copy.
    copies = 1 if case.on_gpu else 2

    def gathered(count: int) -> float:
        return masters + size * (root + (count if level == 3 else whole))

    # The last unit's input to its reduce-scatter is kept until the next one's, and the next unit is gathered ahead.
    behind = 0 if accumulating else FP32
    ahead = size * copies * (level == 3)
    yield _Moment(gathered(0), early, activations.top, ahead * layer + behind * max(embedding, layer) * bool(early))
    yield _Moment(gathered(layer), early + layer * size, activations.in_layer, (ahead + behind) * layer)
    yield _Moment(gathered(0), early, activations.in_layer, layer * (FP32 + max(size, FP32 * (copies - 1))))
    last = max(embedding, layer)
    reducing = last * (FP32 + max(size, FP32 * (copies - 1)))
    if accumulating:
        yield _Moment(gathered(0), gradients, activations.bottom, 0)
    elif level == 3 or case.microbatches > 1:
        yield _Moment(gathered(embedding), gradients, activations.bottom, behind * layer)
        yield _Moment(gathered(0), gradients, 0, reducing)
    done = (shard + root_shard) * FP32
    yield _Moment(masters + root * size, done, activations.bottom if embedding else 0, reducing - last * size)
    yield _Moment(masters, done, 0, max(2 * root * FP32, _traded(case, stage)))


def _zero_moments(case: Case, stage: Stage, activations: _Activations, whole: int, shard: int) -> Iterator[_Moment]:
    size, most = case.itemsize, max(activations.top, activations.in_layer, activations.bottom)
    bucket = (ZERO_BUCKET * 2 if case.on_gpu else min(whole, ZERO_BUCKET)) * FP32
    if case.level == 3:
        yield _Moment((shard + min(whole, ZERO_LIVE)) * size, 2 * shard * FP32, most, bucket)
        return
    gradients = (whole if case.level == 1 else shard) * FP32
    yield _Moment(whole * size, gradients * activations.after_a_backward, most, bucket * (case.level == 2))
    yield _Moment(whole * size, gradients + shard * FP32, 0, bucket)
