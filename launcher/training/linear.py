"""A plain linear layer's matmuls in our hands, so that a plugin can keep, overlap or put off each of them."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.compat.torch import is_plain
from launcher.operators.opaque import opaque
from launcher.operators.tape import costly, replaying_costly

Pending = list[tuple[Tensor, Tensor, Tensor]]
"""Each weight whose gradient is still to be made, with the two matrices whose product it is."""


class TakesMatmuls(Protocol):
    """`Pending`, or something that does each matmul as it comes."""

    def append(self, matmul: tuple[Tensor, Tensor, Tensor], /) -> None: ...


class Linear:
    """The `forward` of an `nn.Linear`, or of transformers' `Conv1D`, whose weight is [in, out]."""

    def __init__(self, module: Any) -> None:
        self.module, self.in_by_out = module, isinstance(module, Conv1D)
        self.ready: tuple[Tensor, Tensor] | None = None
        """An input, and the product that was made of it ahead of the call."""
        self.pending: TakesMatmuls | None = None
        """Where backward passes leave the weight's matmul. None: they do it at once."""
        self.is_summed = False
        """Whether the product only goes into a sum over ranks. A tape then keeps the sum in its place."""

    @staticmethod
    def of(module: nn.Module) -> "Linear | None":
        """Take the module over. None if it is no plain linear layer, or if someone else has replaced its `forward`."""
        if type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module):
            module.forward = Linear(module).forward
        owner = getattr(module.forward, "__self__", None)
        return owner if isinstance(owner, Linear) else None

    def forward(self, input: Tensor) -> Tensor:
        ready, self.ready = self.ready, None
        weight, bias = self.module.weight, self.module.bias
        # Under autocast, only torch's own backward pass knows the types.
        if torch.is_autocast_enabled(input.device.type) or not is_plain(input):
            return nn.functional.linear(input, weight.T if self.in_by_out else weight, bias)
        if ready is not None and ready[0] is input and ready[1].dtype == input.dtype:
            return ready[1]
        apply = _apply if self.pending is None else _apply_uncompiled
        return apply(input, weight, bias, self.in_by_out, self.is_summed, self.pending)


def _product_shape(hidden: Tensor, weight: Tensor, bias: Tensor | None, in_by_out: bool, is_summed: bool) -> Tensor:
    return hidden.new_empty(*hidden.shape[:-1], weight.shape[1 if in_by_out else 0])


@opaque("(Tensor hidden, Tensor weight, Tensor? bias, bool in_by_out, bool is_summed) -> Tensor", _product_shape)
def product(hidden: Tensor, weight: Tensor, bias: Tensor | None, in_by_out: bool, is_summed: bool) -> Tensor:
    """[..., in] -> [..., out], with no gradient."""

    def multiply() -> Sequence[Tensor]:
        # A model may change the result in place, which autograd forbids for a view that a function returns.
        return [nn.functional.linear(hidden, weight.T if in_by_out else weight, bias).detach()]

    if not is_summed:
        return costly(multiply)[0]
    if replaying_costly():
        return _product_shape(hidden, weight, bias, in_by_out, is_summed).fill_(torch.nan)
    return multiply()[0]


def gradient_factors(hidden: Tensor, grad: Tensor, in_by_out: bool) -> tuple[Tensor, Tensor]:
    """The two matrices whose product is a weight's gradient: [out, tokens] and [tokens, in], unless `in_by_out`."""
    inputs, outputs = hidden.detach().reshape(-1, hidden.shape[-1]), grad.reshape(-1, grad.shape[-1])
    return (inputs.T, outputs) if in_by_out else (outputs.T, inputs)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        in_by_out: bool,
        is_summed: bool,
        pending: TakesMatmuls | None,
    ) -> Tensor:
        ctx.save_for_backward(hidden if weight.requires_grad else None, weight)
        ctx.in_by_out, ctx.pending = in_by_out, pending
        if pending is not None:
            # Under recomputation the saved tensor is only a copy, with no gradient of its own.
            ctx.parameter = weight
        return product(hidden, weight, bias, in_by_out, is_summed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight = ctx.saved_tensors
        grad_hidden = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_hidden = grad @ (weight.T if ctx.in_by_out else weight)
        if hidden is not None:
            left, right = gradient_factors(hidden, grad, ctx.in_by_out)
            if ctx.pending is None:
                grad_weight = left @ right
            else:
                ctx.pending.append((ctx.parameter, left, right))
        if ctx.needs_input_grad[2]:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(dim=0)
        return grad_hidden, grad_weight, grad_bias, None, None, None


def _apply(*args: Any) -> Tensor:
    return _Product.apply(*args)


# A compiled backward pass cannot add to a list.
_apply_uncompiled = torch.compiler.disable(_apply)
