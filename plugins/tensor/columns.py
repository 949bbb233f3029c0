"""The column linears that share a block's input, as one function whose collectives overlap its matmuls.

This is the backward pass of Megatron-LM's column-parallel linear (https://arxiv.org/abs/2205.05198, section 4.2.2).
Under sequence parallelism it keeps only the rank's tokens, and gathers the others again while it makes the input's
gradient. That is then summed over the ranks while it makes the weights' gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.toolkit.runtime import Linear, collectives, gradient_factors, opaque, product, regions


class ColumnParallelLinears:
    def __init__(self, linears: list[Linear], group: ProcessGroup, by_sequence: bool, keeps_slice: bool) -> None:
        self.linears, self.group, self.by_sequence, self.keeps_slice = linears, group, by_sequence, keeps_slice

    def enter(self, hidden: Tensor) -> Tensor:
        """The block's input with all its tokens. Each linear layer that is then called on it has its result ready."""
        parameters = [one for linear in self.linears for one in (linear.module.weight, linear.module.bias)]
        apply = _apply if all(linear.pending is None for linear in self.linears) else _apply_uncompiled
        whole, *products = apply(self, hidden, *parameters)
        for linear, result in zip(self.linears, products, strict=True):
            linear.ready = (whole, result)
        return whole


class _ColumnParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, columns: ColumnParallelLinears, hidden: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[0::2], parameters[1::2]
        # [rows, tokens / mp, in] -> [rows, tokens, in]
        whole = regions.all_gather(hidden, columns.group, hidden.ndim - 2) if columns.by_sequence else hidden.detach()
        saved = hidden if columns.keeps_slice or not columns.by_sequence else whole
        ctx.save_for_backward(saved if any(weight.requires_grad for weight in weights) else None, *weights)
        ctx.columns = columns
        ctx.set_materialize_grads(False)
        # [rows, tokens, in] -> [rows, tokens, out / mp]
        products = [
            product(whole, weight, bias, linear.in_by_out, False)
            for linear, weight, bias in zip(columns.linears, weights, biases, strict=True)
        ]
        return whole, *products

    @staticmethod
    def backward(ctx: Any, grad_whole: Tensor | None, *grads: Any) -> Any:
        columns, (saved, *weights) = ctx.columns, ctx.saved_tensors
        linears, group, needs = columns.linears, columns.group, ctx.needs_input_grad
        used = [index for index, grad in enumerate(grads) if grad is not None]
        trained = [index for index in used if needs[2 + 2 * index]]
        now = [index for index in trained if linears[index].pending is None]
        results = _column_gradients(
            saved if now else None,
            grad_whole,
            [grads[index] for index in used],
            [weights[index] for index in used],
            [linears[index].in_by_out for index in used],
            [index in now for index in used],
            needs[1],
            group,
            columns.by_sequence,
            columns.keeps_slice,
        )
        parameters: list[Tensor | None] = [None] * (2 * len(linears))
        for index, grad in zip(now, results, strict=False):
            parameters[2 * index] = grad
        for index in used:
            if needs[3 + 2 * index]:
                parameters[2 * index + 1] = _rows(grads[index]).sum(dim=0)
        if later := [index for index in trained if index not in now]:
            whole = regions.all_gather(saved, group, saved.ndim - 2) if columns.keeps_slice else saved
            for index in later:
                linear = linears[index]
                linear.pending.append((linear.module.weight, *gradient_factors(whole, grads[index], linear.in_by_out)))
        return None, results[-1] if needs[1] else None, *parameters


def _apply(*args: Any) -> Any:
    return _ColumnParallel.apply(*args)


# A compiled backward pass cannot add to a list.
_apply_uncompiled = torch.compiler.disable(_apply)


def _gradient_shapes(
    saved: Tensor | None,
    grad_whole: Tensor | None,
    grads: list[Tensor],
    weights: list[Tensor],
    in_by_out: list[bool],
    trained: list[bool],
    needs_input: bool,
    group: ProcessGroup,
    by_sequence: bool,
    is_slice: bool,
) -> list[Tensor]:
    results = [weight.new_empty(weight.shape) for weight, wanted in zip(weights, trained, strict=True) if wanted]
    if needs_input:
        *rows, tokens, _ = grads[0].shape
        width = weights[0].shape[0 if in_by_out[0] else 1]
        results.append(grads[0].new_empty(*rows, tokens // group.size() if by_sequence else tokens, width))
    return results


@opaque(
    "(Tensor? saved, Tensor? grad_whole, Tensor[] grads, Tensor[] weights, bool[] in_by_out, bool[] trained, "
    "bool needs_input, str group, bool by_sequence, bool is_slice) -> Tensor[]",
    _gradient_shapes,
)
def _column_gradients(
    saved: Any,
    grad_whole: Tensor | None,
    grads: list[Tensor],
    weights: list[Tensor],
    in_by_out: list[bool],
    trained: list[bool],
    needs_input: bool,
    group: ProcessGroup,
    by_sequence: bool,
    is_slice: bool,
) -> list[Tensor]:
    """Those of the `trained` weights, and then that of the input."""
    gathering = summing = None
    if saved is not None and is_slice:
        gathering = collectives.start_all_gather_along(saved, group, saved.ndim - 2)
    if needs_input:
        # [rows, tokens, out / mp] -> [rows, tokens, in], which is this rank's term of the sum.
        term = None if grad_whole is None else grad_whole.clone(memory_format=torch.contiguous_format)
        for grad, weight, turned in zip(grads, weights, in_by_out, strict=True):
            matrix = weight.T if turned else weight
            if term is None:
                term = grad @ matrix
            else:
                _rows(term).addmm_(_rows(grad), matrix)
    whole = gathering() if gathering else saved
    if needs_input:
        summing = _start_sum(term, group, by_sequence)
    results = [
        torch.mm(*gradient_factors(whole, grad, turned))
        for grad, turned, wanted in zip(grads, in_by_out, trained, strict=True)
        if wanted
    ]
    return [*results, summing()] if summing else results


def _start_sum(term: Any, group: ProcessGroup, by_sequence: bool) -> Callable[[], Tensor]:
    if by_sequence:
        return collectives.start_reduce_scatter_along(term, group, term.ndim - 2)
    wait = collectives.start_all_reduce(term.view(-1), group)

    def finish() -> Tensor:
        wait()
        return term

    return finish


def _rows(tensor: Any) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
