"""The types in which weights are exported."""

from collections.abc import Mapping
from typing import Any

from launcher.checkpoint.dtypes import TORCH_NAME, is_float
from launcher.checkpoint.lazy import LazyTensor
from launcher.shards.model_plan import stays_fp32


def cast_weights(
    weights: Mapping[str, LazyTensor], dtype: str | None, cuts: Mapping[str, Any] | None
) -> dict[str, LazyTensor]:
    """Floating-point weights as `dtype`, but for those that the model's class keeps in fp32 under it."""
    cast = dict(weights)
    for name, tensor in weights.items():
        cut = (cuts or {}).get("tensors", {}).get(name, {})
        # A plugin's buffers keep their type, because 16 bits would not hold a table's counts.
        if dtype and is_float(tensor.dtype) and not (cut.get("apart") and cut.get("buffer")):
            cast[name] = tensor.cast("F32" if stays_fp32(cut, TORCH_NAME[dtype]) else dtype)
    return cast
