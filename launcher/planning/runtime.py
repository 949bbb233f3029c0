"""What a rank's peak holds besides the run's tensors.

On a GPU the peak counts live tensors. On CPUs it is the resident set, which also holds the freed blocks that glibc
keeps in its heap. Those cannot be derived, so the shares below were measured, on other models than the benchmark's.
"""

import os
import platform

from launcher.planning.case import FP32, Case
from launcher.planning.model import HEAP_ELEMENTS, Stage

_DEEPSPEED_BYTES = 76 * 2**20
_OF_ACTIVATIONS = 0.45
# Of each small weight that is gathered or reduced, and of each small unit's flat buffers, by the sharding stage.
_OF_WEIGHTS, _OF_UNITS = {1: 1.2, 2: 1.2, 3: 1.7}, {1: 1.5, 2: 1.5, 3: 3.0}
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def runtime_bytes(case: Case, stage: Stage, activations: float) -> float:
    fixed = case.hardware.runtime_mib * 2**20
    if case.on_gpu:
        return fixed
    return fixed + _DEEPSPEED_BYTES * (case.sync == "zero") + _heap_slack(case, stage, activations) * has_heap_slack()


def has_heap_slack() -> bool:
    """With a low threshold, every tensor has pages of its own, and freeing it gives them back."""
    threshold = os.environ.get("MALLOC_MMAP_THRESHOLD_", "")
    return _IS_GLIBC and not (threshold.isdigit() and int(threshold) <= 2**18)


def _heap_slack(case: Case, stage: Stage, activations: float) -> float:
    slack = _OF_ACTIVATIONS * activations * (case.activation_bytes < HEAP_ELEMENTS * FP32)
    for unit, count in case.units(stage) if case.sync != "replicas" else ():
        if not unit.is_root:
            flat = unit.whole * (case.sync == "fsdp" and unit.whole < HEAP_ELEMENTS)
            slack += count * FP32 * (_OF_WEIGHTS[case.level] * unit.small + _OF_UNITS[case.level] * flat)
    return slack
