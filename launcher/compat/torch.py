"""torch's private names. Tried on torch 2.11.0 and 2.13.0."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.distributed import ProcessGroup, distributed_c10d
from torch.optim import _muon
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from launcher.compat.patching import patched

# Operators.

_aten = torch.ops.aten
cpu_attention = _aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
flash_attention = _aten._scaled_dot_product_flash_attention
flash_attention_backward = _aten._scaled_dot_product_flash_attention_backward
efficient_attention = _aten._scaled_dot_product_efficient_attention
efficient_attention_backward = _aten._scaled_dot_product_efficient_attention_backward
varlen_attention = _aten._flash_attention_forward
varlen_attention_backward = _aten._flash_attention_backward
grouped_mm, to_copy, unsafe_view = _aten._grouped_mm, _aten._to_copy, _aten._unsafe_view
foreach_copy_, foreach_mul_, foreach_norm = torch._foreach_copy_, torch._foreach_mul_, torch._foreach_norm
read_number = _aten._local_scalar_dense.default
trunc_normal_ = nn.init._no_grad_trunc_normal_
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
"""What an operator raises if the shape of its result depends on the values of a fake tensor."""


def schema_of(operator: Any) -> Any:
    return operator._schema


def arguments_by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that the operator was called with. Defaults are not filled in."""
    names = (argument.name for argument in schema_of(operator).arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def replacing_trunc_normal(function: Any) -> Any:
    """A context in which `nn.init.trunc_normal_` ends in `function`."""
    return patched(nn.init, "_no_grad_trunc_normal_", function)


# Muon.


MUON_STEPS = _muon.DEFAULT_NS_STEPS


def orthogonalise(matrix: Tensor) -> Tensor:
    """The Newton-Schulz iteration of `torch.optim.Muon`, with its defaults. It overwrites a bf16 `matrix`."""
    coefficients = (_muon.DEFAULT_A, _muon.DEFAULT_B, _muon.DEFAULT_C)
    return _muon._zeropower_via_newtonschulz(matrix, coefficients, MUON_STEPS, _muon.EPS)


# Tensors and modules.


def storage_id(tensor: Tensor) -> int:
    """Tells storages apart also where they have no memory, and so no address."""
    return tensor.untyped_storage()._cdata


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


BASE_OF = Tensor._base.__get__  # type: ignore[union-attr]
"""How `base_of` and `is_view` reach a subclass's `__torch_function__`."""


def without_memory(kind: Any, shape: list[int], like: Tensor) -> Any:
    """A tensor of the subclass `kind` that has a shape, a type and a device, and no values."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def version_of(tensor: Tensor) -> int:
    """Goes up with every change in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


@contextmanager
def outside_modes(kind: type) -> Iterator[None]:
    """Leave the innermost function modes for a while, as far as they are of this kind."""
    left = []
    while isinstance(overrides._get_current_function_mode(), kind):
        left.append(overrides._pop_mode())
    try:
        yield
    finally:
        for mode in reversed(left):
            overrides._push_mode(mode)


def is_plain(tensor: Tensor) -> bool:
    """A plugin's subclass may stand for a tensor that ranks share, and follows only torch's own operations."""
    return type(tensor) in (Tensor, torch.nn.Parameter, FakeTensor)


def copy_model(model: nn.Module, substitutes: dict[int, Any]) -> Any:
    """A deep copy. An object whose `id` is in `substitutes` is not copied, and its substitute takes its place."""
    # `deepcopy` refuses a tensor that is computed from parameters, as `weight_norm`'s is.
    values = (value for module in model.modules() for value in vars(module).values())
    computed = {id(value): value.detach() for value in values if isinstance(value, Tensor) and not value.is_leaf}
    return copy.deepcopy(model, substitutes | computed)


# The compiler.

ORDERED = EffectType.ORDERED


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def set_up_compiler(compilations: int) -> None:
    config: Any = torch._dynamo.config
    # Layers share their compiled code, which must not carry one layer's hooks to the next.
    config.skip_nnmodule_hook_guards = False
    # An nn.Dropout leads to the keys of the microbatch, whose length must be free to vary.
    config.force_nn_module_property_static_shapes = False
    config.recompile_limit = max(config.recompile_limit, compilations)
    # A recomputed layer must run the graph that it ran at first, though a more general one has been made since.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


# Process groups.

PRIVATE_GROUP_METHODS = {
    "_end_coalescing": ("wait", None),
    "_allgather_base": ("all_gather", 0),
    "_reduce_scatter_base": ("reduce_scatter", 1),
}
"""Each with its operation, and the argument that holds the whole message. torch 2.13 renamed the last two."""


def group_named(name: Any) -> ProcessGroup:
    return distributed_c10d._resolve_process_group(name)


def set_group_timeout(group: ProcessGroup, timeout: timedelta) -> None:
    distributed_c10d._set_pg_timeout(timeout, group)


class GroupWithoutBackend(ProcessGroup):
    def _get_backend(self, device: torch.device) -> Any:
        """From 2.14 on, torch asks it whether sends can be coalesced."""
        return None


@contextmanager
def registered(group: ProcessGroup, backend: str) -> Iterator[None]:
    """Make `torch.distributed` accept a group that it did not make."""
    world = distributed_c10d._world
    world.pg_map[group] = (backend, None)  # type: ignore[assignment]
    world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}
    try:
        yield
    finally:
        del world.pg_map[group], world.pg_group_ranks[group]
