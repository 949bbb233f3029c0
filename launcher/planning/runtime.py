"""What a rank's peak holds besides the run's tensors."""

from launcher.planning.case import Case
from launcher.planning.model import Stage


def runtime_bytes(case: Case, stage: Stage, activations: float) -> float:
    return case.hardware.runtime_mib * 2**20
