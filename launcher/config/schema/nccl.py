from dataclasses import dataclass


@dataclass
class NcclConfig:
    """NCCL settings of each process group."""
