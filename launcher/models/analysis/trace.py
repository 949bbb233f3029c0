"""One cheap forward pass that shows how a model's parts are wired.

It runs the model's own code on real tensors, so data-dependent branches work, but every weight is one
number stretched to its shape and every matmul is skipped, so the size of the model hardly matters.
"""

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from launcher.compat.patching import patched
from launcher.compat.torch import tree_leaves
from launcher.errors import Problem, RequestError
from launcher.models.analysis.generators import WatchGenerators
from launcher.models.analysis.graph import Graph
from launcher.models.analysis.heap import trimming_heap
from launcher.models.attention import attending_with

_TOKENS = 7
_IMPLEMENTATION = "launcher_trace"


@dataclass
class Call:
    """A module's first tensor argument, all its arguments, and what it returned."""

    input: Tensor | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """Those of the arguments that came by name."""
    came_from: Any = None
    """The operation that had made the input when the call began."""
    result: Any = None
    made_by: Any = None
    """The operation that made the output. An in-place change later on replaces the tensor's own."""
    copied_by: Any = None
    """The operation that made the copy which the model got in place of a linear layer's output."""
    leaves_notes: bool = False
    """Whether it added to a list or a dict that it was given."""

    @property
    def output(self) -> Any:
        return self.result[0] if isinstance(self.result, tuple | list) and self.result else self.result

    @property
    def keeps_shape(self) -> bool:
        """Whether its output is shaped like its input, as a layer's is."""
        return self.input is not None and self.input.shape == getattr(self.output, "shape", None)

    def handed_on(self, tensor: Tensor) -> bool:
        """Whether `tensor` is what the model got from this call, and unchanged since."""
        if self.copied_by is not None:
            return tensor.grad_fn is self.copied_by
        return tensor is self.output and tensor.grad_fn is self.made_by


@dataclass
class AttentionCall:
    """What a module handed to transformers' attention interface."""

    query: Tensor
    key: Tensor
    value: Tensor
    options: dict[str, Any]
    mask: dict[str, Any] | None
    """The arguments that its mask was made from; None if the model made or changed the mask itself."""

    @property
    def window(self) -> int | None:
        """How many tokens a query sees, itself included; None for all before it."""
        return (self.mask or {}).get("local_size")


@dataclass
class Trace:
    """The calls of each module, by name, in the order in which they began."""

    calls: dict[str, list[Call]] = field(default_factory=dict)
    attention: dict[str, AttentionCall] = field(default_factory=dict)
    returned: list[str] = field(default_factory=list)
    """The modules in the order in which they returned."""
    logits: Any = None
    graph: Graph = None  # type: ignore[assignment]
    reads_tokens: bool = True
    """Whether the model reads a row of tokens from left to right, and gives a result for each."""
    counting: set[str] = field(default_factory=set)
    """The modules that number the tokens themselves."""
    changed_buffers: list[str] = field(default_factory=list)
    is_random: bool = False
    """Whether it draws more than single numbers."""
    draws_one_number: bool = False
    draws_outside_torch: bool = False
    reading_masks: set[str] = field(default_factory=set)
    """The modules that compute with an attention mask themselves, rather than only handing it to the interface."""

    def sources(self, tensor: Tensor, until: Iterable[Tensor | None] = ()) -> set[str]:
        """The parameters that `tensor` depends on, other than through the tensors in `until`."""
        return self.graph.parameters(self.graph.nodes(tensor, until))

    def fingerprint(self, sizes: object) -> str:
        """Changes with the model's `sizes`, with the modules that run, and with what they compute."""
        return hashlib.sha256(repr((sizes, self.returned, self.graph.operations())).encode()).hexdigest()[:16]

    def experts_per_token(self, experts: str) -> int:
        choices = self.calls[experts][0].args[1]
        # A token may come as one row for each of its experts.
        return choices.shape[-1] * (max(1, len(choices) // self.logits.shape[1]) if self.reads_tokens else 1)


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


def trace_model(model: Any, inputs: dict[str, Any] | None = None, reads_tokens: bool = True) -> Trace:
    """Run one sample: a few tokens, or the arguments in `inputs`."""
    inputs = inputs or {"input_ids": torch.ones(1, _TOKENS, dtype=torch.long), "use_cache": False}
    trace = Trace(reads_tokens=reads_tokens)
    running: list[tuple[str, int]] = []
    names = {module: name for name, module in model.named_modules()}
    masks: dict[int, tuple[Tensor, dict[str, Any]]] = {}

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values = (*args, *kwargs.values())
        first = next((value for value in values if isinstance(value, Tensor)), None)
        came_from = getattr(first, "grad_fn", None)
        trace.calls.setdefault(names[module], []).append(Call(first, values, dict(kwargs), came_from))
        running.append((names[module], _notes(values)))

    def leave(module: nn.Module, args: Any, result: Any) -> Any:
        done = trace.calls[names[module]][-1]
        done.result, done.leaves_notes = result, running.pop()[1] != _notes(done.args)
        done.made_by = getattr(done.output, "grad_fn", None)
        trace.returned.append(names[module])
        for child in module.children():
            for call in trace.calls.get(names[child], ()):
                _drop_values((call.input, call.output), keep=(done.args, result))
        # The model may go on to change it in place, which would blur where the linear layer ends.
        if isinstance(module, nn.Linear) and isinstance(result, Tensor):
            copy = result.clone()
            done.copied_by = copy.grad_fn
            return copy
        return result

    def make_mask(**arguments: Any) -> Tensor:
        mask = torch.zeros(arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        masks[id(mask)] = (mask, arguments)
        return mask

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        if (queries := query.shape[1]) % (keys := key.shape[1]):
            cause = f"{queries} query heads cannot share {keys} key/value heads equally"
            fix = "use a number of key/value heads that divides the query heads"
            raise RequestError(Problem("model.config", cause, fix))
        made_from = masks.get(id(attention_mask), (None, None))[1]
        trace.attention[names[module]] = AttentionCall(query, key, value, options, made_from)
        given = (one for one in (query, key, value, attention_mask, *options.values()) if isinstance(one, Tensor))
        return _depending_on((len(query), query.shape[2], query.shape[1], value.shape[-1]), *given), None

    AttentionInterface.register(_IMPLEMENTATION, attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, make_mask)
    numbers = {name: torch.full((), 1e-3, requires_grad=True) for name, _ in model.named_parameters()}
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(one_thread())
        stack.enter_context(trimming_heap())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: torch.empty(0)))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(attending_with(model, _IMPLEMENTATION))
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
            if is_experts(module):
                stack.enter_context(patched(module, "forward", partial(_skip_experts, module)))
        weights = {name: numbers[name].expand(parameter.shape) for name, parameter in model.named_parameters()}
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        inputs = {name: _in_the_graph(value) for name, value in inputs.items()}
        tokens = inputs["input_ids"].shape[1] if reads_tokens else _TOKENS
        tensors, chance = weights | buffers, WatchGenerators()
        counting = _SkipMatmuls(tokens, lambda: trace.counting.update(name for name, _ in running[-1:]))
        with chance, counting, _WatchMasks(masks, lambda: trace.reading_masks.add(running[-1][0])):
            trace.logits = torch.func.functional_call(model, tensors, (), inputs).logits
    trace.is_random = chance.draws_tensors or chance.draws_outside_torch
    trace.draws_one_number, trace.draws_outside_torch = chance.draws_one_number, chance.draws_outside_torch
    trace.graph = Graph(trace.logits, numbers)
    trace.changed_buffers = [name for name, old in model.named_buffers() if not _same(old, tensors[name])]
    return trace


def _in_the_graph(value: Any) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.detach().requires_grad_().clone() if is_float else value


def _notes(arguments: tuple[Any, ...]) -> int:
    return sum(len(argument) for argument in arguments if isinstance(argument, list | MutableMapping))


def _same(old: Tensor, new: Tensor | None) -> bool:
    return new is not None and old.shape == new.shape and bool(((old == new) | (old != old)).all())


def _drop_values(tensors: tuple[Any, ...], keep: tuple[Any, ...]) -> None:
    """Shapes and the graph are all that is read later. The values would take a gigabyte on the largest models."""
    kept = tree_leaves(keep)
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


class _WatchMasks(TorchFunctionMode):
    def __init__(self, mask_ids: Container[int], on_read: Callable[[], None]) -> None:
        super().__init__()
        self._mask_ids, self._on_read = mask_ids, on_read

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        # The trace itself asks every tensor for these two.
        is_ours = getattr(func, "__self__", None) in (Tensor.requires_grad, Tensor.grad_fn)
        if not is_ours and any(id(given) in self._mask_ids for given in (*args, *kwargs.values())):
            self._on_read()
            # A slice that takes all of a mask is still that mask.
            if func is Tensor.__getitem__ and id(args[0]) in self._mask_ids and result.shape == args[0].shape:
                return args[0]
        return result


class _SkipMatmuls(TorchFunctionMode):
    def __init__(self, tokens: int, on_count: Callable[[], None]) -> None:
        super().__init__()
        self._tokens, self._on_count = tokens, on_count

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear and len(args) > 1:
            return _depending_on((*args[0].shape[:-1], args[1].shape[0]), *args, *kwargs.values())
        if func is torch.addmm and len(args) == 3:
            return _depending_on((args[1].shape[0], args[2].shape[1]), *args)
        if func is torch.bmm and len(args) == 2 and not any(args[1].stride()):  # A weight, as it is stretched.
            return _depending_on((*args[0].shape[:2], args[1].shape[2]), *args)
        if func is nn.functional.embedding and not args[0].is_floating_point():
            return _depending_on((*args[0].shape, args[1].shape[1]), args[1])
        if func is nn.functional.embedding_bag:  # All rows are alike, and a table may take ids beyond its rows.
            return func(torch.zeros_like(args[0]), args[1][:1], *args[2:], **kwargs | {"padding_idx": None})
        result = func(*args, **kwargs)
        if func is torch.arange and len(result) == self._tokens:
            self._on_count()
        return result
