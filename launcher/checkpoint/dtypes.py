"""Element types under their safetensors names. NumPy carries elements as unsigned integers of the same width."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

_TYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U64": ("uint64", 8),
    "U32": ("uint32", 4),
    "U16": ("uint16", 2),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
ITEMSIZE = {dtype: size for dtype, (_, size) in _TYPES.items()}
TORCH_NAME = {dtype: name for dtype, (name, _) in _TYPES.items()}
BY_NAME = {name: dtype for dtype, name in TORCH_NAME.items()} | {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}


def is_float(dtype: str) -> bool:
    return "float" in TORCH_NAME[dtype]


def dtype_of(tensor: torch.Tensor) -> str:
    return BY_NAME[str(tensor.dtype).removeprefix("torch.")]


def empty(shape: Sequence[int], dtype: str) -> np.ndarray:
    return np.empty(shape, f"u{ITEMSIZE[dtype]}")


def to_torch(raw: np.ndarray, dtype: str) -> torch.Tensor:
    import torch

    return torch.from_numpy(raw).view(getattr(torch, TORCH_NAME[dtype]))


def to_raw(tensor: torch.Tensor) -> np.ndarray:
    """The elements of a CPU tensor, sharing its memory."""
    import torch

    return tensor.detach().view(getattr(torch, f"uint{8 * tensor.element_size()}")).numpy()


def convert(raw: np.ndarray, source: str, target: str) -> np.ndarray:
    """Round as torch does. Raises OverflowError where a finite value would become infinite."""
    converted = empty(raw.shape, target)
    before, after = to_torch(raw, source), to_torch(converted, target)
    after.copy_(before)
    if target == "F16" and (after.isinf() & before.float().isfinite()).any():
        raise OverflowError("it holds values beyond 65504, the largest in fp16")
    return converted
