"""What a rank's peak holds besides the run's tensors.

On a GPU the peak counts live tensors. On CPUs it is the resident set, which also holds the freed blocks that glibc
keeps in its heap. Those cannot be derived, so the shares below were measured, on other models than the benchmark's.
"""

from launcher.cluster.heap import OWN_PAGES_BYTES
from launcher.planning.case import FP32, Case
from launcher.planning.model import RankLoad

_DEEPSPEED_BYTES = 76 * 2**20
_OF_ACTIVATIONS = 0.3
_OF_WEIGHTS = {"replicas": 0, "sharded": 0.75, "zero": 2}


def runtime_bytes(case: Case, stage: RankLoad, activations: float) -> float:
    fixed = case.hardware.runtime_mib * 2**20
    if case.on_gpu:
        return fixed
    slack = _OF_ACTIVATIONS * activations * (case.activation_bytes < OWN_PAGES_BYTES)
    slack += _OF_WEIGHTS[case.sync] * FP32 * sum(unit.small * n for unit, n in case.units(stage) if not unit.is_root)
    return fixed + _DEEPSPEED_BYTES * (case.sync == "zero") + slack
