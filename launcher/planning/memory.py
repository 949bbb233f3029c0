"""A rank's memory at the fullest moment of a step, by part."""

from collections.abc import Iterator
from typing import NamedTuple

from launcher.models.layout import FIRST, LAST
from launcher.planning.case import FP32, ZERO_BUCKET, ZERO_LIVE, Case
from launcher.planning.microbatch import SHARED
from launcher.planning.model import Held, Stage
from launcher.planning.pipeline import in_flight
from launcher.planning.runtime import runtime_bytes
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
    held, offload = Held.of(case.units(stage)), case.config.parallel.offload
    activations, updated = _activations(case, stage), held.trained_shard
    if case.sync == "replicas":
        masters, state = int(case.itemsize != FP32 or offload), (held.whole * case.itemsize, held.trained * FP32)
        moments = [_Moment(*state, max(activations[:3]), 0), _Moment(*state, 0, _traded(case, stage))]
    elif case.sync == "fsdp":
        masters, moments = int(offload), list(_fsdp_moments(case, stage, activations))
    else:
        ranks = getattr(case.degrees, case.zero_axis)
        masters, updated, moments = 1, held.trained // ranks, list(_zero_moments(case, activations, held, ranks))
    optimizer = 0 if offload and case.on_gpu else updated * FP32 * (masters + case.optimizer_slots)
    peak = max(moments, key=sum)
    buffers = peak.buffers + _pipeline_buffers(case, stage)
    runtime = runtime_bytes(case, stage, max(activations[:3]))
    return Memory(peak.parameters, peak.gradients, optimizer, peak.activations, buffers, runtime)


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
    passing = max((cost.peak_bytes - cost.kept_bytes for cost, _ in layers), default=0)
    in_layer = others + first + max(chunk, deferred) + passing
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
    root, rest = (Held.of([(unit, n) for unit, n in units if unit.is_root == is_root]) for is_root in (True, False))
    at = {
        place: Held.of([(u, 1) for u, _ in units if u.places == (place,) and not u.is_root])
        for place, _ in stage.places
    }
    on_gloo = not case.on_gpu and (case.config.cluster.backend == "gloo" or case.degrees.world > case.ranks_per_node)
    embedding = at.pop(FIRST, Held())
    layer = max(at.values(), default=Held())
    masters, reduced = (rest.shard + root.shard) * FP32, (rest.trained_shard + root.trained_shard) * FP32
    accumulating = level == 1 and case.microbatches > 1
    gradients = (root.trained + (rest.trained if accumulating else rest.trained_shard)) * FP32
    early = gradients if activations.after_a_backward else 0
    # The loss has made the head's gradient by then.
    later = max(early, root.trained * FP32)

    def gathered(elements: int) -> float:
        return masters + size * (root.whole + (elements if level == 3 else rest.whole))

    def reducing(unit: Held) -> float:
        """Its gradients and their flat copy. gloo then receives into a second one."""
        return unit.trained * (FP32 + (FP32 if on_gloo else size))

    # A unit's flat gradients are kept until the next one's are made, and the next unit is gathered ahead.
    behind = 0 if accumulating else layer.trained * FP32
    ahead = layer.whole * size * (2 if on_gloo else 1) * (level == 3)
    yield _Moment(gathered(0), early, activations.top, ahead)
    yield _Moment(gathered(layer.whole), later + layer.trained * size, activations.in_layer, ahead + behind)
    yield _Moment(gathered(0), later, activations.in_layer, reducing(layer))
    # The step's last backward pass frees the gathered layers as it goes.
    stay = gathered(embedding.whole) if case.microbatches > 1 else masters + size * (root.whole + embedding.whole)
    yield _Moment(stay, gradients, activations.bottom, behind)
    if not accumulating:
        yield _Moment(
            stay - size * embedding.whole * (level == 3), gradients, 0, max(map(reducing, (embedding, layer)))
        )
    yield _Moment(masters, reduced, 0, max(2 * root.trained * FP32, _traded(case, stage)))


def _zero_moments(case: Case, activations: _Activations, held: Held, ranks: int) -> Iterator[_Moment]:
    size, most, shard = case.itemsize, max(activations[:3]), held.trained / ranks * FP32
    # On CPUs only the pages that are written to count.
    bucket = (ZERO_BUCKET * 2 if case.on_gpu else min(held.trained, ZERO_BUCKET)) * FP32
    if case.level == 3:
        yield _Moment((held.whole / ranks + min(held.whole, ZERO_LIVE)) * size, 2 * shard, most, bucket)
        return
    gradients = held.trained * FP32 if case.level == 1 else shard
    yield _Moment(held.whole * size, gradients * activations.after_a_backward, most, bucket * (case.level == 2))
    yield _Moment(held.whole * size, gradients + shard, 0, bucket)
