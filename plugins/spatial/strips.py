"""A tensor of which each rank holds a strip, and which the model's code takes for the whole.

The gradient of a strip is complete. That of a whole tensor, which all ranks hold, is the sum of theirs, just as a
weight's is. So taking a strip of a whole tensor needs no collective in either pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from launcher.compat.torch import BASE_OF, tree_leaves, version_of, without_memory
from launcher.toolkit import RunError, even_ranges

RULES: dict[Any, Callable[..., Any]] = {}
"""For each function of torch, what computes it on strips. A rule takes the function, and then its arguments."""

# torch also takes numpy's names for these arguments.
_TORCH_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_OF_THE_WHOLE = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_nested")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.element_size, Tensor.__hash__),
    *(Tensor.is_floating_point, Tensor.is_complex, torch.is_floating_point, torch.is_complex, torch.numel),
}
_OF_THE_STRIP = {
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")),
    *(BASE_OF, Tensor.untyped_storage, Tensor.is_contiguous, Tensor.register_hook),
}


class NotAcrossTheCut(RunError):
    """The model does something to a split tensor that is not known to give what it gives on the whole."""


@dataclass
class StripRanks:
    """The ranks that share one call of a module."""

    count: int
    index: int
    all_to_all: Callable[[Tensor, Sequence[int], Sequence[int]], Tensor]
    total: Callable[[Tensor], Tensor]
    """The sum over the ranks, in both passes."""
    takes_hooks: bool = True
    """Whether a gradient may be watched. Sharding does so to time its work; the model's code would see a part."""
    with_gradients: bool = field(default_factory=torch.is_grad_enabled)
    copied: WeakSet[Any] = field(default_factory=WeakSet)
    """Storages that one process shares between two tensors, and the ranks do not."""

    def spans(self, width: int) -> list[range]:
        return even_ranges(width, self.count)

    def of_each(self, small: Tensor) -> Tensor:
        """Every rank's tensor, along a new last dim."""
        return self.total(torch.nn.functional.pad(small[..., None], (self.index, self.count - 1 - self.index)))

    def part(self, whole: Tensor, dim: int) -> Tensor:
        mine = self.spans(whole.shape[dim])[self.index]
        return whole.narrow(dim, mine.start, len(mine))


class Strip(Tensor):
    """It has the shape of the whole and no values, so nothing can compute with it but through a rule."""

    local: Tensor
    cut: int
    """The dim that is split, counted from the end."""
    width: int
    ranks: StripRanks

    @staticmethod
    def __new__(cls: type[Strip], local: Tensor, cut: int, width: int, ranks: StripRanks) -> Strip:
        shape = list(local.shape)
        shape[cut] = width
        strip = without_memory(cls, shape, local)
        strip.local, strip.cut, strip.width, strip.ranks = local, cut, width, ranks
        return strip

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Strip({list(self.local.shape)} of {list(self.shape)})"

    def like(self, local: Tensor, cut: int | None = None, width: int | None = None) -> Strip:
        if local is self.local:
            return self
        return Strip(local, cut or self.cut, width or self.width, self.ranks)

    def is_cut(self, dim: int) -> bool:
        return dim % self.ndim == self.cut % self.ndim

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {_TORCH_NAMES.get(key, key): value for key, value in (kwargs or {}).items()}
        if func in _OF_THE_WHOLE:
            return super().__torch_function__(func, types, args, kwargs)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        ranks = next(tensor.ranks for tensor in tensors if isinstance(tensor, Strip))
        if func in _OF_THE_STRIP and (ranks.takes_hooks or func is not Tensor.register_hook):
            return func(args[0].local, *args[1:], **kwargs)
        if func not in RULES or kwargs.get("out") is not None:
            raise NotAcrossTheCut(f"{name_of(func)} is not known to be exact across the cut")
        if ranks.with_gradients and not torch.is_grad_enabled():
            # An autograd.Function would tie its own backward pass to the tensor with no values, and lose it.
            raise NotAcrossTheCut(f"{name_of(func)} runs under no_grad, or inside an autograd.Function")
        unchangeable = [local_of(tensor) for tensor in tensors if not _may_change(tensor)]
        versions = _versions(unchangeable)
        result = RULES[func](func, *args, **kwargs)
        if _versions(unchangeable) != versions:
            what = "a whole tensor, the module's input, or a tensor that is or has a slice along the cut"
            raise NotAcrossTheCut(f"{name_of(func)} changes in place {what}")
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # Autograd does this to a recomputed layer's saved arguments.
            return Strip(args[0].local, args[0].cut, args[0].width, args[0].ranks)
        raise NotAcrossTheCut(f"{func} is not known to be exact across the cut")


def rule(names: str, owners: Sequence[Any] = (torch, torch.nn.functional, Tensor)) -> Callable[[Any], Any]:
    """Make the function the rule for all that the owners have under these names."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        for name in names.split():
            RULES.update({getattr(owner, name): function for owner in owners if hasattr(owner, name)})
        return function

    return register


def require(condition: object, func: Any, otherwise: str) -> None:
    if not condition:
        raise NotAcrossTheCut(f"{name_of(func)} {otherwise} is not known to be exact across the cut")


def require_last(func: Any, input: Any, *others: Any) -> None:
    """For an operation whose first argument alone may be split, and only along its last dim."""
    require(not any(isinstance(other, Strip) for other in others), func, "with a split weight")
    require(input.cut == -1, func, "on a tensor whose split dim is no longer its last")


def local_of(value: Any) -> Any:
    return value.local if isinstance(value, Strip) else value


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def _may_change(tensor: Tensor) -> bool:
    return isinstance(tensor, Strip) and tensor.local.untyped_storage() not in tensor.ranks.copied


def _versions(tensors: list[Tensor]) -> list[int]:
    return [version_of(tensor) for tensor in tensors if not tensor.is_inference()]
