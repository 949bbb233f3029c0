"""Running the real training code with no memory and no ranks, and writing down what it would have cost.

Whatever depends on a weight is a fake tensor. Token ids, positions and routing stay real, so code that reads them
on the host still runs.
"""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor

from launcher.compat.torch import (
    NEEDS_VALUES,
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    arguments_by_name,
    cpu_attention,
    cpu_attention_backward,
    grouped_mm,
    schema_of,
    storage_id,
    tree_leaves,
    unsafe_view,
)
from launcher.planning.costs import Place

aten = torch.ops.aten
# Above these, a result of real tensors is fake too, as the mask of a long sequence must be.
_REAL_FLOATS, _REAL_INTEGERS = 2**20, 2**24
_MATMULS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm: 1, grouped_mm: 0}
# They touch only as much as they return, or nothing.
_GATHERS = {aten.embedding, aten.index, aten.index_select, aten.gather, aten.new_zeros, aten.nll_loss_forward}
# They touch only as much as the argument that they put in.
_PUTS = {aten.index_put_: 2, aten.index_add_: 3}
_FREE = {unsafe_view, aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided}


@dataclass
class Cost:
    """What one microbatch costs a rank in one part of the model, forward and backward."""

    matmul_flops: float = 0
    attention_flops: float = 0
    moved_bytes: float = 0
    """Read and written by the other operators."""
    operators: float = 0
    calls: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    sent_bytes: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    kept_bytes: float = 0
    """Held from the forward pass until the backward pass."""
    peak_bytes: float = 0
    """The most that is held while the part runs, on top of what earlier parts keep."""
    linear_bytes: float = 0
    """What its linear layers need for their weight gradients, which some schedules put off."""
    overlapped_bytes: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The part of `sent_bytes` that travels while a matmul runs."""


class CostTracker(TorchDispatchMode):
    """Books each operator, and each tensor's memory, to `place`."""

    def __init__(self, real_elements: int = 0) -> None:
        """What is computed from real tensors alone stays real if it is small, or has at most `real_elements`."""
        super().__init__()
        self._real_elements = real_elements
        self.costs: dict[Place, Cost] = defaultdict(Cost)
        self.place: Place = "setup"
        self.scale = 1.0
        """How many times work and memory count, but for tensors of `weight_shapes`, whose dims are sorted."""
        self.weight_shapes: set[tuple[int, ...]] = set()
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self._live: dict[int, tuple[Place, int]] = {}
        self._total = 0

    def weight(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """A tensor whose memory does not count."""
        weight = self.activation(shape, dtype)
        self._book(weight, "weights", 0)
        return weight

    def activation(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A tensor whose memory counts, if it is made while the tracker is on."""
        with self._fakes:
            return torch.empty(shape, dtype=dtype)

    def hand_over(self, tensor: Tensor, place: Place) -> None:
        if (key := storage_id(tensor)) in self._live:
            self._live[key] = (place, self._live[key][1])

    def note_kept(self) -> None:
        for place, size in self._live.values():
            self.costs[place].kept_bytes += size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func.namespace != "aten":
            return func(*args, **kwargs)
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        result = self._run(func, inputs, args, kwargs)
        outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        self._count(func, args, kwargs, inputs, outputs)
        shared = {storage_id(tensor) for tensor in inputs}
        for tensor in outputs:
            if (key := storage_id(tensor)) not in self._live and key not in shared:
                scale = 1 if tuple(sorted(tensor.shape)) in self.weight_shapes else self.scale
                self._book(tensor, self.place, round(tensor.untyped_storage().nbytes() * scale))
        cost = self.costs[self.place]
        cost.peak_bytes = max(cost.peak_bytes, self._total)
        return result

    def _book(self, tensor: Tensor, place: Place, size: int) -> None:
        """Until the storage is freed. Its id then goes to another, which must not pass for booked."""
        key = storage_id(tensor)
        if key in self._live:
            self._free(key)
        else:
            weakref.finalize(tensor.untyped_storage(), self._free, key)
        self._live[key] = (place, size)
        self._total += size

    def _free(self, key: int) -> None:
        self._total -= self._live.pop(key)[1]

    def _run(self, func: Any, inputs: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        all_real = not any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if schema_of(func).is_mutable and not isinstance(args[0], FakeTensor | list):
            return func(*args, **kwargs) if all_real else args[0]
        if func.overloadpacket is grouped_mm:
            return _grouped_product(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("offs"))
        if func is aten.index.Tensor and not all_real:
            args = (args[0], [one for index in args[1] for one in _as_indices(index)])
        try:
            with self._fakes:
                result = func(*args, **kwargs)
        except (*NEEDS_VALUES, RuntimeError):
            if not all_real:
                raise
            return func(*args, **kwargs)
        if func is aten.topk.default:  # A router that loads its experts evenly.
            values, indices = result
            return values, torch.arange(indices.numel()).view(indices.shape) % args[0].shape[-1]
        small = all(
            tensor.numel() <= max(self._real_elements, _REAL_FLOATS if tensor.is_floating_point() else _REAL_INTEGERS)
            for tensor in tree_leaves(result)
            if isinstance(tensor, Tensor)
        )
        return func(*args, **kwargs) if all_real and small else result

    def _count(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        cost, kind = self.costs[self.place], func.overloadpacket
        cost.operators += 1
        if kind in _MATMULS:
            left, right = args[_MATMULS[kind] :][:2]
            cost.matmul_flops += self.scale * 2 * left.numel() * right.shape[-1]
        elif kind in (cpu_attention, cpu_attention_backward):
            named = arguments_by_name(func, args, kwargs)
            pairs = prod(named["query"].shape[:3]) * named["key"].shape[2] / (2 if named.get("is_causal") else 1)
            cost.attention_flops += pairs * named["query"].shape[3] * (4 if kind is cpu_attention else 10)
        elif kind is aten.convolution:
            # Its two gradients cost as much again each.
            is_transposed = args[6]
            cost.matmul_flops += (
                self.scale * 6 * (args[0] if is_transposed else outputs[0]).numel() * prod(args[1].shape[1:])
            )
        elif kind not in _FREE:
            touched = outputs * 2 if kind in _GATHERS else inputs + outputs
            if kind in _PUTS:
                touched = [args[_PUTS[kind]]] * 3
            sizes = (min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in touched)
            cost.moved_bytes += self.scale * sum(sizes)


def _as_indices(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """A real mask, such as that of a row's image tokens, as indices: the result's shape is then known."""
    is_real_mask = index is not None and index.dtype == torch.bool and not isinstance(index, FakeTensor)
    return index.nonzero().unbind(dim=1) if index is not None and is_real_mask else (index,)


def _grouped_product(left: Tensor, right: Tensor, offsets: Any) -> Tensor:
    """torch's own rule for the shape refuses fp32, which the CPU kernel takes."""
    groups = (len(offsets),) if left.ndim == right.ndim else ()
    fake = left if isinstance(left, FakeTensor) else right
    return fake.new_empty(*groups, left.shape[-2], right.shape[-1])
