"""Quantised weights as the plain tensors that they stand for. A box of one is dequantised when it is read."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.published.compressed import decompress
from launcher.checkpoint.published.computed import computed, values_of
from launcher.compat.transformers_files import dequantize_mxfp4
from launcher.errors import Problem, RequestError
from launcher.shards import Box

PLAIN_WEIGHTS = "use the model's bf16 weights, or start from random ones with model.pretrained=false"
# These say how a server rounds activations, which training does not do.
_OF_ACTIVATIONS = re.compile(r"[._]((activation|input|output|input_global|q|k|v|kv)_(scale|zero_point)(_ub)?)$")
_FP4_BLOCK = 32


def quantisation_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """How a folder's config.json says that its weights are quantised. Empty if they are not."""
    text_config = config.get("text_config") or {}
    found = config.get("quantization_config") or text_config.get("quantization_config")
    return dict(found or config.get("compression_config") or {})


def dequantised(
    folder: Path, config: Mapping[str, Any], saved: Mapping[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], list[str]]:
    """The tensors with each scale folded into its weight, and a note on that."""
    tensors, settings = dict(saved), quantisation_of(config)
    if not settings:
        return tensors, []
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else "an unnamed method")
    try:
        if method in ("fp8", "mxfp8", "fbgemm_fp8"):
            _fold_fp8(tensors, settings.get("weight_block_size"))
        elif method == "mxfp4":
            _fold_mxfp4(tensors)
        elif method == "compressed-tensors":
            decompress(tensors, settings)
        else:
            raise ValueError("only FP8, MXFP4 and compressed-tensors weights can be dequantised")
    except ValueError as error:
        cause = f"the weights at {folder} are quantised with {method}, and {error}"
        raise RequestError(Problem("model.path", cause, PLAIN_WEIGHTS)) from error
    left_out = [name for name in tensors if _OF_ACTIVATIONS.search(name)]
    note = f"the weights at {folder} are dequantised from {method}"
    if left_out:
        note += f"; {len(left_out)} scales of activations, such as {left_out[0]}, are left out"
    return {name: tensor for name, tensor in tensors.items() if not _OF_ACTIVATIONS.search(name)}, [note]


def _fold_fp8(tensors: dict[str, LazyTensor], block: Sequence[int] | None) -> None:
    for name, weight in list(tensors.items()):
        if name not in tensors or len(weight.shape) < 2:
            continue
        module = name.removesuffix(".weight")
        spellings = [f"{name}_scale_inv"]
        # Beside a plain weight, a tensor under one of these names would be a parameter of the model's own.
        if weight.dtype in ("F8_E4M3", "F8_E5M2", "I8", "U8"):
            spellings += [f"{name}_scale", f"{module}.scale", f"{module}.qscale_weight"]
        scale_name = next((one for one in spellings if one in tensors), None)
        if scale_name and weight.dtype in ("I8", "U8"):
            tensors[name] = _from_fp4(name, weight, tensors.pop(scale_name))
        elif scale_name:
            tensors[name] = _scaled(name, weight, tensors.pop(scale_name), block)


def _scaled(name: str, weight: LazyTensor, scale: LazyTensor, block: Sequence[int] | None) -> LazyTensor:
    """One scale for the tensor, for each channel, or for each block."""
    ndim = len(weight.shape)
    scale = scale.reshaped((1,) * ndim if scale.numel == 1 else scale.shape + (1,) * (ndim - len(scale.shape)))
    sides = _block_sides(name, weight.shape, scale.shape, block)

    def compute(box: Box) -> Tensor:
        first = tuple(start // side for start, side in zip(box.offset, sides, strict=True))
        indices = [torch.arange(span.start, span.stop) // side for span, side in zip(box.slices, sides, strict=True)]
        size = tuple(int(index[-1] - index[0]) + 1 for index in indices)
        factors = values_of(scale, Box(first, size))
        # A scale that is saved as a byte is an exponent of two.
        factors = (factors.float() - 127).exp2() if scale.dtype == "U8" else factors.float()
        for dim, index in enumerate(indices):
            factors = factors.index_select(dim, index - first[dim])
        return values_of(weight, box).float() * factors

    return computed(weight.shape, compute)


def _block_sides(name: str, shape: Sequence[int], grid: Sequence[int], block: Sequence[int] | None) -> list[int]:
    if len(grid) == len(shape):
        # The config's blocks go first: the last one may be cut short, and the shapes alone would not show that.
        sides = [1] * (len(shape) - 2) + list(block or ())
        if block and [-(-length // side) for length, side in zip(shape, sides, strict=True)] == list(grid):
            return sides
        if all(length % count == 0 for length, count in zip(shape, grid, strict=True)):
            return [length // count for length, count in zip(shape, grid, strict=True)]
    raise ValueError(f"scales of shape {list(grid)} do not fit {name}, which is {list(shape)}")


def _fold_mxfp4(tensors: dict[str, LazyTensor]) -> None:
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales", None)
        if scales is None or len(blocks.shape) != 4:
            raise ValueError(f"{name}_blocks lacks its scales, or is not a stack of experts")
        # The model holds each expert's matrix the other way round.
        tensors[name] = _from_fp4(name, blocks, scales).rearranged([0, 2, 1])


def _from_fp4(name: str, packed: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """Two values in a byte, and one exponent for each run of 32 along the last dim."""
    *outer, runs = scales.shape
    if packed.numel * 2 != scales.numel * _FP4_BLOCK or scales.dtype not in ("U8", "F8_E8M0"):
        raise ValueError(f"scales of shape {list(scales.shape)} do not fit {name}, which is {list(packed.shape)}")
    last, is_in_runs = len(outer), len(packed.shape) > len(scales.shape)

    def compute(box: Box) -> Tensor:
        span = range(box.offset[last] // _FP4_BLOCK, -(-box.end[last] // _FP4_BLOCK))
        of_scales = box.along(last, span)
        if is_in_runs:
            of_bytes = Box((*of_scales.offset, 0), (*of_scales.size, _FP4_BLOCK // 2))
        else:
            of_bytes = box.along(last, range(span.start * _FP4_BLOCK // 2, span.stop * _FP4_BLOCK // 2))
        codes = values_of(packed, of_bytes).view(torch.uint8).reshape(1, -1, len(span), _FP4_BLOCK // 2)
        exponents = values_of(scales, of_scales).view(torch.uint8).reshape(1, -1, len(span))
        values = dequantize_mxfp4(codes, exponents, torch.float32)[0].T
        return values.reshape(*box.size[:-1], -1).narrow(last, box.offset[last] % _FP4_BLOCK, box.size[last])

    return computed((*outer, runs * _FP4_BLOCK), compute)
