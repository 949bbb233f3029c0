"""Weight gradients that wait, so that zero-bubble schedules can send the input's gradient first.

torch's own split walks the graph a second time, in an order of its own. That repeats recomputed layers with their
collectives, and reads parameters that FSDP has freed. Here the backward pass runs once, and each linear layer
leaves its one matmul for later.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.training.engine import Deferred

Pending = list[tuple[Tensor, Tensor, Tensor]]
"""Each weight, with the two matrices whose product is its gradient."""


class DeferredWeights:
    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._pending: dict[nn.Module, Pending] = {}
        for layer in layers:
            self._pending[layer] = []
            for module in layer.modules():
                if type(module) in (nn.Linear, Conv1D):
                    module.forward = torch.compiler.disable(partial(_linear, module, self._pending[layer]))

    def take(self) -> Deferred:
        """What the last backward pass left, last layer first."""
        work: Deferred = {}
        for layer, pending in reversed(self._pending.items()):
            if pending:
                work[layer] = partial(_accumulate, pending.copy())
                pending.clear()
        return work


def _linear(module: Any, pending: Pending, hidden: Tensor) -> Tensor:
    return _Linear.apply(hidden, module.weight, module.bias, isinstance(module, Conv1D), pending)


def _accumulate(pending: Pending) -> None:
    while pending:
        weight, left, right = pending.pop()
        weight.backward(left.T @ right)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, in_by_out: bool, pending: Pending
    ) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.weight, ctx.in_by_out, ctx.pending = weight, in_by_out, pending
        return nn.functional.linear(hidden, weight.T if in_by_out else weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs, outputs = ctx.saved_tensors[0].detach().flatten(0, -2), grad.flatten(0, -2)
        if ctx.needs_input_grad[1]:
            ctx.pending.append((ctx.weight, inputs, outputs) if ctx.in_by_out else (ctx.weight, outputs, inputs))
        grad_hidden = grad @ (ctx.weight.T if ctx.in_by_out else ctx.weight) if ctx.needs_input_grad[0] else None
        return grad_hidden, None, outputs.sum(dim=0) if ctx.needs_input_grad[2] else None, None, None
