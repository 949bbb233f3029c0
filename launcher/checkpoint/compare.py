"""Compare two checkpoints element by element, whatever their layouts."""

from dataclasses import dataclass
from math import inf, isfinite, isnan

import numpy as np

from launcher.checkpoint.dtypes import TORCH_NAME, to_torch
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import Checkpoint
from launcher.checkpoint.stream import Stream
from launcher.checkpoint.tiling import slabs
from launcher.shards import Box

_SLAB_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class Comparison:
    mismatches: list[str]
    """Differences in counters, names, shapes, types, and values that are not finite."""
    differences: dict[str, float]
    """The largest absolute difference of each tensor that is not equal."""


def compare(first: Checkpoint, second: Checkpoint, stream: Stream) -> Comparison:
    ours, theirs = first.metadata.counters, second.metadata.counters
    names = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    mismatches = [f"{name} is {ours.get(name)} against {theirs.get(name)}" for name in names]
    differences = {}
    for key in sorted(first.tensors | second.tensors):
        a, b = first.tensors.get(key), second.tensors.get(key)
        if a is None or b is None:
            mismatches.append(f"{key} is only in {first.path if a else second.path}")
            continue
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            mismatches.append(f"{key} is {a.dtype}{list(a.shape)} against {b.dtype}{list(b.shape)}")
        difference = largest_difference(a, b, stream) if a.shape == b.shape else 0
        if not isfinite(difference):
            mismatches.append(f"{key} differs in a value that is not finite")
        elif difference:
            differences[str(key)] = difference
    return Comparison(mismatches, differences)


def largest_difference(a: LazyTensor, b: LazyTensor, stream: Stream) -> float:
    """Infinite where only one of the two is NaN."""
    largest = 0.0
    for box in slabs(Box.whole(a.shape), _SLAB_ELEMENTS):
        left, right = (stream.read("", tensor.window(box)).reshape(-1) for tensor in (a, b))
        unequal = left != right if a.dtype == b.dtype else np.ones(left.shape, bool)
        if unequal.any():
            ours, theirs = _values(left[unequal], a.dtype), _values(right[unequal], b.dtype)
            differ = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
            difference = float(abs(ours[differ] - theirs[differ]).max(initial=0))
            largest = max(largest, inf if isnan(difference) else difference)
    return largest


def _values(raw: np.ndarray, dtype: str) -> np.ndarray:
    if dtype.startswith(("BF", "F8")):
        return to_torch(raw, dtype).double().numpy()
    return raw.view(TORCH_NAME[dtype]).astype(np.float64)
