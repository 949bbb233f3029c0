"""Weights in the formats of compressed-tensors, which that library decompresses a band of rows at a time."""

import re
from importlib.util import find_spec
from math import lcm
from typing import Any

import torch
from torch import Tensor

from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.published.computed import computed, values_of
from launcher.errors import Problem, RequestError
from launcher.shards import Box

_STORED = ("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_global_scale", "weight_shape")
_FORMATS = (
    *("naive-quantized", "int-quantized", "float-quantized", "mxfp8-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
# The zero points of 32 rows fill whole words, whatever their width.
_ROWS_IN_A_BAND = 32
_BAND_ELEMENTS = 1 << 20


def decompress(tensors: dict[str, LazyTensor], settings: dict[str, Any]) -> None:
    """Put one plain weight in the place of each module's compressed tensors. Raises ValueError if that cannot be."""
    if find_spec("compressed_tensors") is None:
        cause = "its weights need the library compressed-tensors, which is not installed"
        raise RequestError(Problem("model.path", cause, "run: pip install 'parallel-launcher[quantised]'"))
    from compressed_tensors.quantization import QuantizationConfig

    if settings.get("transform_config"):
        raise ValueError("they were rotated in a way that the model would have to undo as it runs")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("they are stored sparsely")
    if ordered := next((name for name in tensors if name.endswith(".weight_g_idx")), None):
        raise ValueError(f"their columns are grouped out of order ({ordered})")
    known = {key: value for key, value in settings.items() if key in QuantizationConfig.model_fields}
    config = QuantizationConfig.model_validate(known)
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        stored = {key: tensors.pop(f"{module}.{key}") for key in _STORED if f"{module}.{key}" in tensors}
        scheme = _scheme_of(module, config)
        form = scheme.format or config.format
        if "weight" in stored and stored["weight"].dtype in ("F32", "F16", "BF16"):
            tensors[f"{module}.weight"] = stored["weight"]
        elif form not in _FORMATS:
            raise ValueError(f"{module} has the format {form}, which cannot be read by rows")
        else:
            tensors[f"{module}.weight"] = _Compressed(module, stored, scheme, form).tensor()


def _scheme_of(module: str, config: Any) -> Any:
    """The group that names the module, or else the one that names a class."""
    schemes = [scheme for scheme in config.config_groups.values() if scheme.weights]
    if len(schemes) == 1:
        return schemes[0]

    def names_it(target: str) -> bool:
        return bool(re.match(target.removeprefix("re:"), module)) if target.startswith("re:") else target == module

    by_name = [scheme for scheme in schemes if any(map(names_it, scheme.targets))]
    by_class = [scheme for scheme in schemes if ("Embedding" if "embed" in module else "Linear") in scheme.targets]
    found = by_name or by_class
    if len(found) != 1:
        raise ValueError(f"config.json does not say which of its groups {module} belongs to")
    return found[0]


class _Compressed:
    def __init__(self, module: str, stored: dict[str, LazyTensor], scheme: Any, form: str) -> None:
        from compressed_tensors.compressors import BaseCompressor

        self._module, self._stored, self._scheme = module, stored, scheme
        self._compressor = BaseCompressor.get_value_from_registry(form)
        weight = stored.get("weight_packed") or stored.get("weight")
        if weight is None or len(weight.shape) != 2:
            raise ValueError(f"{module} has a scale and no matrix")
        self._rows, self._columns = weight.shape
        if "weight_shape" in stored:
            self._columns = int(values_of(stored["weight_shape"])[1])
        elif "weight_packed" in stored:
            self._columns *= 8 * values_of(weight, Box((0, 0), (1, 1))).element_size() // scheme.weights.num_bits
        self._block_rows = (scheme.weights.block_structure or [1])[0]

    def tensor(self) -> LazyTensor:
        return computed((self._rows, self._columns), self._compute)

    def _compute(self, box: Box) -> Tensor:
        unit = lcm(_ROWS_IN_A_BAND, self._block_rows)
        height = min(max(1, _BAND_ELEMENTS // self._columns // unit), -(-box.size[0] // unit)) * unit
        values = torch.empty(box.size)
        for start in range(box.offset[0] // unit * unit, box.end[0], height):
            band = Box.whole((self._rows, self._columns)).along(0, range(start, min(start + height, self._rows)))
            common = band.intersect(box)
            assert common
            values[common.within(box).slices] = self._band(start, band.end[0])[common.within(band).slices]
        return values

    def _band(self, start: int, stop: int) -> Tensor:
        state = {key: self._rows_of(key, start, stop) for key in self._stored}
        try:
            return self._compressor.decompress(state, self._scheme)["weight"]
        except (RuntimeError, ValueError, AssertionError, KeyError, TypeError) as error:
            cause = f"{self._module} is not stored as the quantization_config in config.json says: {error}"
            raise RequestError(Problem("model.path", cause, "download the model again")) from error

    def _rows_of(self, key: str, start: int, stop: int) -> Tensor:
        tensor = self._stored[key]
        if key == "weight_shape":
            return torch.tensor([stop - start, self._columns])
        if len(tensor.shape) == 2 and tensor.numel > 1:
            if key == "weight_zero_point" and tensor.dtype == "I32":
                bits = self._scheme.weights.num_bits
                start, stop = start * bits // 32, -(-stop * bits // 32)
            elif key in ("weight_scale", "weight_zero_point"):
                start, stop = start // self._block_rows, -(-stop // self._block_rows)
            tensor = tensor.narrow(0, range(start, stop))
        # The library multiplies in the type of the scale.
        return values_of(tensor).float() if tensor.dtype in ("F16", "BF16") else values_of(tensor)
