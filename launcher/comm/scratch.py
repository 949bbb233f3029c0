"""Buffers for collectives, used again on CPUs.

glibc maps a large block anew each time, and faulting its pages in costs ten times as much as filling them. A GPU's
caching allocator does this job already.
"""

import torch
from torch import Tensor

_SMALLEST_BYTES, _LARGEST_BYTES = 2**22, 2**24
_MOST_SPARES = 4
_spares: list[Tensor] = []


def borrow(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat tensor with any values."""
    for index, spare in enumerate(_spares):
        if (spare.numel(), spare.dtype, spare.device) == (numel, dtype, device):
            return _spares.pop(index)
    return torch.empty(numel, dtype=dtype, device=device)


def give_back(flat: Tensor) -> None:
    """Nothing may use the tensor afterwards."""
    if flat.is_cpu and type(flat) is Tensor and _SMALLEST_BYTES <= flat.nbytes <= _LARGEST_BYTES:
        _spares.append(flat)
        del _spares[:-_MOST_SPARES]
