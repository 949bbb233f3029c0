"""Large fp32 matmuls on AMD CPUs, where torch's MKL leaves AVX-512 unused and its oneDNN is twice as fast.

The kernels are replaced below autograd and every dispatch mode, so all code above them is the code that a GPU runs.
Tried on torch 2.13.0.
"""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# oneDNN compiles a kernel for each new shape, which takes as long as this many multiplications.
_LEAST_MULTIPLICATIONS = 2**25
# A kernel keeps half a MiB, and rows of unequal length would soon fill the usual 1,024 places.
_CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}
_libraries: list[torch.library.Library] = []


def is_faster() -> bool:
    """`MKL_CBWR` asks for MKL's rounding, so it keeps MKL."""
    if "MKL_CBWR" in os.environ or not (torch.backends.mkl.is_available() and is_available()):
        return False
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def is_available() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def take_over_matmuls() -> None:
    """For the rest of this process."""
    if _libraries:
        return
    for name, size in _CACHE_SIZES.items():
        os.environ.setdefault(name, size)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)  # torch drops the kernels when the library is collected.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of any kernel that is replaced.
        for name, kernel in (("mm", _mm), ("addmm", _addmm)):
            usual = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(kernel, usual), "CPU", with_keyset=True)


def _mm(usual: Any, keys: Any, left: Tensor, right: Tensor) -> Tensor:
    return _linear(left, right, None) if _suits(left, right) else usual.call_boxed(keys, left, right)


def _addmm(usual: Any, keys: Any, bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    if not factors and _suits(left, right) and bias.shape == right.shape[1:] and bias.dtype == torch.float32:
        return _linear(left, right, bias.contiguous())
    return usual.call_boxed(keys, bias, left, right, **factors)


def _suits(left: Tensor, right: Tensor) -> bool:
    if left.dim() != 2 or right.dim() != 2 or left.numel() * right.shape[1] < _LEAST_MULTIPLICATIONS:
        return False
    if not torch.backends.mkldnn.enabled:
        return False
    # Other strides would take oneDNN's slow reference kernel.
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    return is_dense and left.dtype == right.dtype == torch.float32 and left.shape[1] == len(right)


def _linear(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
