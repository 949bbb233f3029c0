"""The shapes and types of a message's tensors, as a small tensor that goes ahead of it.

They depend on the model's code, on the run's precision and on every other axis, so the stage that made them says.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_DTYPES = sorted({one for one in vars(torch).values() if isinstance(one, torch.dtype)}, key=str)
_MOST_DIMS = 7


def header_like(tensors: int) -> Tensor:
    return torch.empty(tensors, 1 + _MOST_DIMS, dtype=torch.int32, device="meta")


def write_header(tensors: Sequence[Tensor]) -> list[list[int]]:
    """A row for each tensor: its type, its sizes, and -1 for each dim that it lacks."""
    return [[_DTYPES.index(one.dtype), *one.shape, *[-1] * (_MOST_DIMS - one.ndim)] for one in tensors]


def read_header(header: Sequence[Sequence[int]]) -> list[Tensor]:
    """Tensors without values, like those that it describes."""
    return [
        torch.empty([size for size in sizes if size >= 0], dtype=_DTYPES[dtype], device="meta")
        for dtype, *sizes in header
    ]
