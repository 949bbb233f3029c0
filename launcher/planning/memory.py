"""A rank's memory at the fullest moment of a step, by part."""

from typing import NamedTuple

from launcher.cluster.heap import OWN_PAGES_BYTES
from launcher.planning.case import Case
from launcher.planning.costs import FP32, Activations, RankLoad
from launcher.planning.microbatch import SHARED
from launcher.shards.model_plan import FIRST, LAST

# What a CPU rank's heap keeps of freed activations. The benchmark's models had no part in fitting it.
_HEAP_SHARE_OF_ACTIVATIONS = 0.3


class Memory(NamedTuple):
    """Bytes. The fp32 master weights count as `optimizer` where the model computes with a copy of them."""

    parameters: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float
    """What collectives and the pipeline send from and receive into."""
    runtime: float


def rank_memory(case: Case, load: RankLoad) -> Memory:
    state, activations = case.state, _activations(case, load)
    optimizer = FP32 * (state.master_elements(load) + case.optimizer.state_elements(load))
    if case.config.parallel.offload and case.on_gpu:
        optimizer = 0
    moments = list(state.moments(load, activations))
    peak = max(*moments, moments[-1]._replace(activations=0, buffers=case.optimizer.gathering_bytes(load)), key=sum)
    buffers = peak.buffers + sum(costs.buffer_bytes(load) for costs in case.costs)
    runtime = _runtime_bytes(case, load, activations.most)
    apart = [costs.custody_bytes(load) for costs in case.costs]
    parameters = peak.parameters + sum(weights for weights, _ in apart)
    optimizer += sum(slots for _, slots in apart)
    return Memory(parameters, peak.gradients, optimizer, peak.activations, buffers, runtime)


def _activations(case: Case, load: RankLoad) -> Activations:
    costs, stages, ends = case.microbatch, len(load.layers), dict(load.places)
    layers = [(costs[place], count) for place, count in load.runs if place not in (FIRST, LAST)]
    flying = case.schedule.in_flight(load)
    # What one microbatch keeps in one stage: all its activations, or only what its weight gradients need.
    kept = sum(cost.kept_bytes * count for cost, count in layers) / stages + costs[SHARED].kept_bytes
    deferred = sum(cost.linear_bytes * count for cost, count in layers) / stages if flying.deferred else 0
    first, last = (costs[end].kept_bytes * ends.get(end, 0) for end in (FIRST, LAST))
    # The other microbatches, early in a step or late.
    others = (flying.activations - 1) * (kept + first) + (flying.losses - 1) * last
    others = max(others, flying.beside_deferred * kept + (flying.deferred - 1) * deferred)
    passing = max((cost.peak_bytes - cost.kept_bytes for cost, _ in layers), default=0)
    return Activations(
        top=others + first + kept + (costs[LAST].peak_bytes if LAST in ends else 0),
        in_layer=others + first + max(kept, deferred) + passing,
        bottom=others + deferred + (costs[FIRST].peak_bytes if FIRST in ends else 0),
        after_a_backward=flying.activations < stages * case.layout.microbatches,
    )


def _runtime_bytes(case: Case, load: RankLoad, activations: float) -> float:
    """On a GPU the peak counts live tensors. On CPUs it is the resident set, with the freed blocks that glibc keeps."""
    total = case.hardware.runtime_mib * 2**20
    if case.on_gpu:
        return total
    if case.activation_bytes < OWN_PAGES_BYTES:
        total += _HEAP_SHARE_OF_ACTIVATIONS * activations
    units = [(unit, count) for unit, count in case.units(load) if not unit.is_root]
    small = sum(unit.in_tensors_below(OWN_PAGES_BYTES // FP32) * count for unit, count in units)
    return total + case.state.library_bytes + case.state.heap_share * FP32 * small
