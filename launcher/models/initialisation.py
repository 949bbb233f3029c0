"""Initial weights that are the same on every layout, at the cost of a rank's own share.

A model is built with its parameters on the meta device, while an `InitRecorder` writes down what its own
initialisation does to each. `InitOps` replay that on any box, in fixed tiles with their own seeds.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from launcher.compat.patching import patched
from launcher.compat.torch import (
    TorchDispatchMode,
    replacing_trunc_normal,
    schema_of,
    storage_id,
    tree_leaves,
    tree_map_only,
    trunc_normal_,
)
from launcher.compat.transformers import replacing_init_function
from launcher.shards import Box

aten = torch.ops.aten
_TILE_SIDE = 256
_MOST_REAL_ZEROS = 2**26
_RANDOM = {aten.normal_.default, aten.uniform_.default, trunc_normal_}
_OVERWRITING = {*_RANDOM, aten.zero_.default, aten.fill_.Scalar}
_ELEMENTWISE = {*_OVERWRITING, aten.mul_.Tensor, aten.div_.Tensor, aten.add_.Tensor, aten.clamp_.default}


def derive_seed(*keys: object) -> int:
    """A seed that depends on `keys` alone."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


@dataclass
class InitOps:
    """How a tensor starts: `values` if there are any, then elementwise `steps`, each on a box."""

    blank: Tensor
    values: Tensor | None = None
    steps: list[tuple[Box, Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)

    def make(self, box: Box, *seed_keys: object) -> Tensor:
        """The initial values of `box`."""
        if self.values is not None and not self.steps:
            return self.values[box.slices]
        result = torch.empty(box.size, dtype=self.blank.dtype)
        generator = torch.Generator()
        for tile in self._tiles(box):
            generator.manual_seed(derive_seed(*seed_keys, tile.offset))
            values = result.new_zeros(tile.size) if self.values is None else self.values[tile.slices].clone()
            for target, operation, args, kwargs in self.steps:
                if part := target.intersect(tile):
                    source = {"generator": generator} if operation in _RANDOM else {}
                    operation(values[part.within(tile).slices], *args, **kwargs | source)
            if part := tile.intersect(box):
                result[part.within(box).slices] = values[part.within(tile).slices]
        return result

    def _tiles(self, box: Box) -> Iterator[Box]:
        ndim, whole = self.blank.ndim, Box.whole(self.blank.shape)
        size = (_TILE_SIDE**2,) * ndim if ndim < 2 else (1,) * (ndim - 2) + (_TILE_SIDE, _TILE_SIDE)
        starts = (range(a // side * side, b, side) for a, b, side in zip(box.offset, box.end, size, strict=True))
        for offset in itertools.product(*starts):
            if tile := Box(offset, size).intersect(whole):
                yield tile


class InitRecorder(TorchDispatchMode):
    """Keeps parameters on the meta device. Buffers, and anything computed on the way, are real."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._ops: dict[int, InitOps] = {}
        self._blanks = WeakIdKeyDictionary()

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(self._seed)
            to_meta: Any = self.to_meta
            stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(to_meta))
            # These two return at once when they are given a meta tensor.
            orthogonal = _on_real_tensor(nn.init.orthogonal_)
            stack.enter_context(patched(nn.init, "orthogonal_", orthogonal))
            stack.enter_context(replacing_init_function("orthogonal_", orthogonal))
            stack.enter_context(replacing_trunc_normal(self._trunc_normal))
            stack.enter_context(_Undispatched(self))
            stack.enter_context(self)
            yield

    def adopt_copies(self, model: nn.Module) -> None:
        """Move to the meta device the parameters that were never registered, as those of a deep copy."""
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if not parameter.is_meta:
                    setattr(module, name, self.to_meta(module, name, parameter))

    def ops_of(self, tensor: Tensor) -> InitOps:
        """The `InitOps` of a tensor that was made while recording."""
        if tensor.is_meta and tensor.is_contiguous() and self._of(tensor).blank.shape == tensor.shape:
            return self._of(tensor)
        return InitOps(tensor, self.real(tensor))

    def real(self, tensor: Tensor) -> Tensor:
        """The tensor's values. A scheme that is not elementwise needs them, and so builds that tensor whole."""
        if not tensor.is_meta:
            return tensor
        ops = self._of(tensor)
        if ops.steps or ops.values is None:
            index = list(self._ops).index(storage_id(tensor))
            ops.values, ops.steps = ops.make(Box.whole(ops.blank.shape), self._seed, index), []
        return ops.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is aten.empty.memory_format and (kwargs.get("dtype") or torch.float).is_floating_point:
            return self._new(func(*args, **kwargs | {"device": "meta", "pin_memory": False}))
        # Llama 4 makes each layer's experts as gigabytes of zeros.
        if func is aten.zeros.default and prod(args[0]) > _MOST_REAL_ZEROS and not kwargs.get("dtype"):
            blank = self._new(func(*args, **kwargs | {"device": "meta", "pin_memory": False}))
            self._note(aten.zero_.default, (blank,), {})
            return blank
        if func.is_view:
            return func(*args, **kwargs)
        if str(kwargs.get("device")) == "meta":
            kwargs["device"] = "cpu"
        if func is aten.fill_.Tensor and not args[1].is_meta:
            func, args = aten.fill_.Scalar, (args[0], args[1].item())
        if func in _ELEMENTWISE and self._note(func, args, kwargs):
            return args[0]
        real_args, real_kwargs = tree_map_only(Tensor, self.real, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        return args[0] if schema_of(func).is_mutable and result is real_args[0] else result

    def _note(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        target, *scalars = args
        if not target.is_meta or any(isinstance(value, Tensor) for value in tree_leaves((scalars, kwargs))):
            return False
        ops = self._of(target)
        place = locate_view(target, ops.blank)
        if place is None:
            return False
        if operation in _OVERWRITING and place[0].numel == ops.blank.numel():
            ops.values, ops.steps = None, []
        ops.steps.append((place[0], operation, tuple(scalars), kwargs))
        return True

    def _trunc_normal(self, tensor: Tensor, *args: Any, generator: Any = None) -> Tensor:
        if self._note(trunc_normal_, (tensor, *args), {}):
            return tensor
        return _on_real_tensor(trunc_normal_)(tensor, *args)

    def to_meta(self, module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or not parameter.is_floating_point():
            return parameter
        if parameter not in self._blanks:  # One that several modules register must stay one.
            blank = torch.empty(parameter.shape, dtype=parameter.dtype)
            self._of(blank).values = parameter.detach().contiguous()
            self._blanks[parameter] = nn.Parameter(blank, parameter.requires_grad)
        return self._blanks[parameter]

    def _new(self, blank: Tensor) -> Tensor:
        self._ops[storage_id(blank)] = InitOps(blank)
        return blank

    def _of(self, tensor: Tensor) -> InitOps:
        return self._ops[storage_id(tensor)]


class _Undispatched(TorchFunctionMode):
    """What goes past the dispatcher: `parameter.data = values`, and tensors made of lists on a parameter's device."""

    def __init__(self, recorder: InitRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and args[0].is_meta and not args[1].is_meta:  # type: ignore[attr-defined]
            args = (args[0], self._recorder.to_meta(nn.Module(), "", nn.Parameter(args[1])).detach())
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            device = kwargs.get("device") or getattr(args[0], "device", None)
            kwargs = kwargs | {"device": "cpu"} if str(device) == "meta" else kwargs
        return func(*args, **kwargs)


def locate_view(view: Tensor, base: Tensor) -> tuple[Box, tuple[int | None, ...]] | None:
    """The box of the contiguous `base` that `view` shows, and the base's dim behind each of the view's dims.

    None if it shows no box. A dim of length one has no dim behind it.
    """
    if storage_id(view) != storage_id(base):
        return None
    by_stride = {stride: dim for dim, stride in enumerate(base.stride()) if base.shape[dim] > 1}
    size = [1] * base.ndim
    dims: list[int | None] = []
    for length, stride in zip(view.shape, view.stride(), strict=True):
        if length != 1 and stride not in by_stride:
            return None
        dims.append(None if length == 1 else by_stride.pop(stride))
        if (dim := dims[-1]) is not None:
            size[dim] = length
    start = int(view.storage_offset())
    offset = tuple(start // max(stride, 1) % max(n, 1) for stride, n in zip(base.stride(), base.shape, strict=True))
    box = Box(offset, tuple(size))
    return (box, tuple(dims)) if box.intersect(Box.whole(base.shape)) == box else None


def _on_real_tensor(fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @torch.no_grad()
    def fill_whole(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor.copy_(fill(torch.zeros(tensor.shape), *args, **kwargs))

    return fill_whole
