"""One cheap forward pass that shows how a model's parts are wired.

It runs the model's own code on real tensors, so data-dependent branches work, but every weight is one
number stretched to its shape and every matmul is skipped, so the size of the model hardly matters.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

_TOKENS = 6
_IMPLEMENTATION = "launcher_trace"


@dataclass
class Call:
    """A module's first tensor argument, all its arguments, and what it returned."""

    input: Tensor | None
    args: tuple[Any, ...]
    result: Any = None

    @property
    def output(self) -> Any:
        return self.result[0] if isinstance(self.result, tuple | list) else self.result


@dataclass
class AttentionCall:
    """What a module handed to transformers' attention interface."""

    query: Tensor
    key: Tensor
    value: Tensor
    options: dict[str, Any]
    mask: dict[str, Any] | None
    """The arguments that its mask was made from; None if the model made or changed the mask itself."""


@dataclass
class Trace:
    """The calls of each module, by name, in the order in which they began."""

    calls: dict[str, list[Call]] = field(default_factory=dict)
    attention: dict[str, AttentionCall] = field(default_factory=dict)
    returned: list[str] = field(default_factory=list)
    """The modules in the order in which they returned."""
    logits: Any = None
    _leaves: dict[int, str] = field(default_factory=dict)

    def sources(self, tensor: Tensor, until: Iterable[Tensor | None] = ()) -> set[str]:
        """The parameters that `tensor` depends on, other than through the tensors in `until`."""
        seen = {None} | {stop.grad_fn for stop in until if stop is not None}
        found: set[str] = set()
        nodes: list[Any] = [tensor.grad_fn]
        while nodes:
            if (node := nodes.pop()) not in seen:
                seen.add(node)
                nodes += [parent for parent, _ in node.next_functions]
                if name := self._leaves.get(id(getattr(node, "variable", None))):
                    found.add(name)
        return found


def is_experts(module: nn.Module) -> bool:
    """Whether the module holds a layer's experts stacked on dim 0, as transformers' own do."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


@contextmanager
def one_thread() -> Iterator[None]:
    """For many tiny operators. On a busy login node, threads take far longer to meet than to compute them."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def trace_model(model: Any) -> Trace:
    trace = Trace()
    names = {module: name for name, module in model.named_modules()}
    masks: dict[int, tuple[Tensor, dict[str, Any]]] = {}

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values = (*args, *kwargs.values())
        first = next((value for value in values if isinstance(value, Tensor)), None)
        trace.calls.setdefault(names[module], []).append(Call(first, values))

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        trace.calls[names[module]][-1].result = result
        trace.returned.append(names[module])
        for child in module.children():
            for call in trace.calls.get(names[child], ()):
                _drop_values((call.input, call.output), keep=(trace.calls[names[module]][-1].input, result))

    def make_mask(**arguments: Any) -> Tensor:
        mask = torch.zeros(1, 1, _TOKENS, _TOKENS)
        masks[id(mask)] = (mask, arguments)
        return mask

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        made_from = masks.get(id(attention_mask), (None, None))[1]
        trace.attention[names[module]] = AttentionCall(query, key, value, options, made_from)
        return _depending_on((1, query.shape[2], query.shape[1], value.shape[-1]), query, key, value), None

    AttentionInterface.register(_IMPLEMENTATION, attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, make_mask)
    numbers = {name: torch.full((), 1e-3, requires_grad=True) for name, _ in model.named_parameters()}
    trace._leaves = {id(number): name for name, number in numbers.items()}
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(one_thread())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: torch.empty(0)))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(setattr, model.config, "_attn_implementation", model.config._attn_implementation)
        model.config._attn_implementation = _IMPLEMENTATION
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
            if is_experts(module):
                stack.enter_context(mock.patch.object(module, "forward", partial(_skip_experts, module)))
        weights = {name: numbers[name].expand(parameter.shape) for name, parameter in model.named_parameters()}
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        inputs = {"input_ids": torch.ones(1, _TOKENS, dtype=torch.long), "use_cache": False}
        with _SkipMatmuls():
            trace.logits = torch.func.functional_call(model, weights | buffers, (), inputs).logits
    return trace


def _drop_values(tensors: tuple[Any, ...], keep: tuple[Any, ...]) -> None:
    """Shapes and the graph are all that is read later. The values would take a gigabyte on the largest models."""
    kept = [part for one in keep for part in (one if isinstance(one, tuple) else (one,))]
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.grad_fn and not any(tensor is one for one in kept):
            tensor.data = tensor.new_full((), 1e-3).expand(tensor.shape)


def _depending_on(shape: tuple[int, ...], *tensors: Tensor | None) -> Tensor:
    result = torch.full(shape, 1e-3)
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad and tensor.numel():
            result = result + 0 * tensor[(0,) * tensor.ndim]
    return result


def _skip_experts(module: nn.Module, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    return _depending_on(hidden_states.shape, hidden_states, *routing, *named.values(), *module.parameters())


class _SkipMatmuls(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear and len(args) > 1:
            return _depending_on((*args[0].shape[:-1], args[1].shape[0]), *args, *kwargs.values())
        if func is torch.addmm and len(args) == 3:
            return _depending_on((args[1].shape[0], args[2].shape[1]), *args)
        if func is nn.functional.embedding:
            return _depending_on((*args[0].shape, args[1].shape[1]), args[1])
        return func(*args, **kwargs)
