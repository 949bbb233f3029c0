"""A rank's memory at the fullest moment of a step, by part."""

from collections.abc import Iterator
from typing import NamedTuple

from launcher.models.layout import FIRST, LAST
from launcher.planning.case import FP32, ZERO_BUCKET, ZERO_LIVE, Case
from launcher.planning.microbatch import SHARED
from launcher.planning.model import RankLoad, Sizes, UnitSizes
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


def stage_memory(case: Case, stage: RankLoad) -> Memory:
    held, offload = Sizes.of(case.units(stage)), case.config.parallel.offload
    activations, updated = _activations(case, stage), held.trained_shard
    if case.sync == "replicas":
        masters: float
        masters, state = int(case.itemsize != FP32 or offload), (held.whole * case.itemsize, held.trained * FP32)
        moments = [_Moment(*state, max(activations[:3]), 0), _Moment(*state, 0, _traded(case, stage))]
    elif case.sync == "sharded":
        moments = list(_sharded_moments(case, stage, activations))
        # What no rank shares has a master apart from its weights, as a replica has.
        unshared = Sizes.of([(unit, count) for unit, count in case.units(stage) if not _is_split(case, unit)])
        masters = 1 if offload else (case.itemsize != FP32) * unshared.trained / max(1, updated)
    else:
        ranks = getattr(case.degrees, case.zero_axis)
        masters, updated, moments = 1, held.trained // ranks, list(_zero_moments(case, activations, held, ranks))
    optimizer = 0 if offload and case.on_gpu else updated * FP32 * (masters + case.optimizer_slots)
    peak = max(moments, key=sum)
    buffers = peak.buffers + _pipeline_buffers(case, stage)
    runtime = runtime_bytes(case, stage, max(activations[:3]))
    return Memory(peak.parameters, peak.gradients, optimizer, peak.activations, buffers, runtime)


def _activations(case: Case, stage: RankLoad) -> _Activations:
    costs, parallel, chunks = case.costs, case.config.parallel, len(stage.layers)
    counts = dict(stage.places)
    layers = [(costs[place], count) for place, count in stage.runs if place not in (FIRST, LAST)]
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


def _pipeline_buffers(case: Case, stage: RankLoad) -> float:
    """The output of each microbatch in flight, and for each stage one tensor on its way in and one on its way out."""
    if case.degrees.pp == 1:
        return 0
    held = in_flight(case.config.parallel, stage.index, case.microbatches)[0]
    return case.activation_bytes * (held + 2 * len(stage.layers))


def _traded(case: Case, stage: RankLoad) -> float:
    """Gradients of tied or shared weights, on their way in."""
    return FP32 * shared_elements(case, stage)


def _is_split(case: Case, unit: UnitSizes) -> bool:
    return getattr(case.degrees, unit.axis) > 1


def _sharded_moments(case: Case, stage: RankLoad, activations: _Activations) -> Iterator[_Moment]:
    size, level = case.itemsize, case.level
    units = [(unit, count) for unit, count in case.units(stage) if _is_split(case, unit)]
    unshared = Sizes.of([(unit, count) for unit, count in case.units(stage) if not _is_split(case, unit)])
    root, rest = (Sizes.of([(unit, n) for unit, n in units if unit.is_root == is_root]) for is_root in (True, False))
    at = {
        place: Sizes.of([(u, 1) for u, _ in units if u.places == (place,) and not u.is_root])
        for place, _ in stage.places
    }
    on_gloo = not case.on_gpu and (case.config.cluster.backend == "gloo" or case.degrees.world > case.ranks_per_node)
    embedding = at.pop(FIRST, Sizes())
    layer = max(at.values(), default=Sizes())
    trained = rest.trained_shard + root.trained_shard
    frozen = rest.shard + root.shard - trained
    stored = trained * (size if case.config.parallel.offload else FP32) + (frozen + unshared.whole) * size
    accumulating = level == 1 and case.microbatches > 1
    gradients = (root.trained + unshared.trained + (rest.trained if accumulating else rest.trained_shard)) * FP32
    early = gradients if activations.after_a_backward or accumulating else unshared.trained * FP32
    # The loss has made the head's gradient by then.
    later = max(early, root.trained * FP32)

    def gathered(elements: int) -> float:
        return stored + size * (root.whole + (elements if level == 3 else rest.whole))

    def reducing(unit: Sizes) -> float:
        """Its bucket, and the rank's part of the sum. gloo receives into a second bucket."""
        return (unit.trained * (1 + on_gloo) + unit.trained_shard) * FP32

    # While a layer fills its bucket, the last one's is reduced and the next one's weights arrive.
    filling, behind = (0, 0) if accumulating else (layer.trained * FP32, reducing(layer))
    ahead = layer.whole * size * (level == 3)
    yield _Moment(gathered(0), early, activations.top, 0)
    yield _Moment(gathered(layer.whole), later + filling, activations.in_layer, ahead + behind)
    # The step's last backward pass frees the gathered layers as it goes.
    stay = gathered(0) if case.microbatches > 1 else stored + size * root.whole
    last_bucket = 0 if accumulating else embedding.trained * FP32
    yield _Moment(stay, gradients + last_bucket, activations.bottom, behind)
    yield _Moment(stay, gradients, 0, 0 if accumulating else reducing(embedding))
    reduced = (trained + unshared.trained) * FP32
    # With several microbatches, what is whole keeps its memory from step to step.
    weights = stored + size * (root.whole + rest.whole) * (level < 3 and case.microbatches > 1)
    yield _Moment(weights, gradients if accumulating else reduced, 0, max(reducing(root), _traded(case, stage)))


def _zero_moments(case: Case, activations: _Activations, held: Sizes, ranks: int) -> Iterator[_Moment]:
    size, most, shard = case.itemsize, max(activations[:3]), held.trained / ranks * FP32
    # On CPUs only the pages that are written to count.
    bucket = (ZERO_BUCKET * 2 if case.on_gpu else min(held.trained, ZERO_BUCKET)) * FP32
    if case.level == 3:
        yield _Moment((held.whole / ranks + min(held.whole, ZERO_LIVE)) * size, 2 * shard, most, bucket)
        return
    gradients = held.trained * FP32 if case.level == 1 else shard
    yield _Moment(held.whole * size, gradients * activations.after_a_backward, most, bucket * (case.level == 2))
    yield _Moment(held.whole * size, gradients + shard, 0, bucket)
