"""Running a model's own code at its real size with made-up weights, for next to nothing.

Unlike in the trace, the values vary, so results can be compared. Every matmul with a weight is replaced by one of low
rank, and every weight by one row stretched to its shape.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from launcher.compat.patching import patched
from launcher.models.analysis.trace import is_experts, one_thread
from launcher.models.initialisation import derive_seed

_RANK = 8
_SMALL = 2**14
# Rounding stays near 1e-6, and code that treats a part differently from the whole is off by percents.
_TOLERANCE = 1e-3


def noise(*shape: int, key: object = None) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed(key)))


def agree(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


def made_up_weights(module: nn.Module) -> dict[str, Tensor]:
    weights = {name: buffer.clone() for name, buffer in module.named_buffers()}
    for name, parameter in module.named_parameters():
        shape = parameter.shape
        values = noise(*(shape if parameter.numel() <= _SMALL else shape[-1:]), key=name)
        weights[name] = (1 + values / 4 if len(shape) < 2 else values / shape[-1] ** 0.5).expand(shape)
    return weights


@contextmanager
def probing(module: nn.Module) -> Iterator[None]:
    """Inside, call `module` with `torch.func.functional_call` and its `made_up_weights`. Dropout is off."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(one_thread())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for part in module.modules():
            stack.callback(setattr, part, "training", part.training)
            part.training = False
            if is_experts(part):
                stack.enter_context(patched(part, "forward", partial(_experts, part)))
        stack.enter_context(_LowRank())
        yield


@contextmanager
def restoring_attributes(model: nn.Module) -> Iterator[None]:
    """Some modules remember their last call, as a cache of rotary tables or a recurrent state."""
    before = {module: dict(vars(module)) for module in model.modules()}
    try:
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


def probe_model(
    model: nn.Module, weights: dict[str, Tensor], skipped: Mapping[str, nn.Module], arguments: dict[str, Any]
) -> Any:
    """One forward pass that leaves the model as it was. `skipped` has stand-ins for the layers that need not run."""
    weights = weights | {name: buffer.clone() for name, buffer in model.named_buffers()}
    with probing(model), restoring_attributes(model), ExitStack() as skipping:
        for name, stand_in in skipped.items():
            skipping.enter_context(patched(model.get_submodule(name), "forward", stand_in.forward))
        return torch.func.functional_call(model, weights, (), arguments)


def _experts(module: nn.Module, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    # The choices are left out, since rounding alone may change one.
    weights = next(tensor for tensor in (*routing, *named.values()) if tensor.is_floating_point())
    return hidden_states.roll(1, -1) * weights.square().sum(dim=-1, keepdim=True).tanh()


@lru_cache(maxsize=16)
def _basis(width: int, key: str) -> Tensor:
    return noise(width, _RANK, key=key)


def _product(hidden: Tensor, row: Tensor, width: int, bias: Tensor | None) -> Tensor:
    """`row` is a row of the weight. It turns the result, so that two weights of one shape differ."""
    turn = row.flatten()[torch.arange(_RANK) % row.numel()].sign()
    narrow = hidden @ _basis(hidden.shape[-1], "in") * turn / (hidden.shape[-1] * _RANK) ** 0.5
    wide = narrow @ _basis(width, "out").T
    return wide if bias is None else wide + bias / 4


def _vectors(ids: Tensor, weight: Tensor) -> Tensor:
    return torch.sin((ids[..., None] + 1) * _basis(weight.shape[1], "in")[:, 0] + weight[0])


class _LowRank(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear and len(args) > 1:
            return _product(args[0], args[1][0], len(args[1]), args[2] if len(args) > 2 else kwargs.get("bias"))
        if func is torch.addmm and len(args) == 3:
            return _product(args[1], args[2][0], args[2].shape[1], args[0])
        # The same numbers as the product with a stretched weight, which would be copied in full first.
        if func is torch.bmm and len(args) == 2 and args[1].stride(1) == 0:
            return args[0].sum(dim=2, keepdim=True) * args[1][:, :1]
        if func is torch.bmm and len(args) == 2 and args[1].stride(2) == 0:
            return (args[0] @ args[1][..., :1]).repeat(1, 1, args[1].shape[2])
        if func is nn.functional.embedding:
            return _vectors(args[0], args[1])
        if func is nn.functional.embedding_bag:
            ids, places = args[0].unique(return_inverse=True)
            padding = ids.tolist().index(kwargs["padding_idx"]) if kwargs.get("padding_idx") in ids.tolist() else None
            return func(
                places.to(args[0].dtype), _vectors(ids, args[1]), *args[2:], **kwargs | {"padding_idx": padding}
            )
        return func(*args, **kwargs)
