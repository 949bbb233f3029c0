"""Where a model draws random numbers, and what each dim of them stands for.

The model is traced on one row, and on three rows of another length. What a dim is shows in how its size follows.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from launcher.compat.transformers import attention_implementation
from launcher.models.analysis.generators import Generators
from launcher.models.analysis.trace import AttentionCall, Trace, trace_model
from launcher.randomness.operations import OPERATIONS, UNSEEN_WHEN_COMPILED, Chance, is_one_number
from launcher.shards.heads import total_width
from launcher.shards.model_plan import ParallelBlock, is_inside

if TYPE_CHECKING:
    from launcher.models.blueprint import Blueprint

_ROWS, _TOKENS, _MORE_TOKENS = 3, 7, 4
_RUN_CODE_AGAIN = ("torch.utils.checkpoint", "torch.autograd.function")
_RUN_AGAIN = "draws inside the model's own checkpoint or autograd.Function, which train.recompute can replace"
Dim = Literal["rows", "tokens", "rows x tokens", "fixed"]


@dataclass(frozen=True)
class DrawSite:
    """One draw of a forward pass."""

    module: str
    """The module that draws."""
    owner: str
    """The innermost module around the draw that runs only once. Its draws are told apart by their order."""
    dims: tuple[Dim, ...]
    """Empty for the weights of transformers' attention interface, which are [rows, heads, queries, keys]."""
    block: ParallelBlock | None = None
    """The block that may split it."""
    split_dim: int | None = None
    """Where it has the block's heads, or the input of the block's row. None if that is not known."""
    split_size: int = 0
    in_flat_block: bool = False
    """Whether it is in a block that takes [rows x tokens, width]."""
    compiles: bool = True

    @property
    def is_attention(self) -> bool:
        return not self.dims or self.dims.count("tokens") > 1


@dataclass
class Draws:
    sites: list[DrawSite] = field(default_factory=list)
    """In the order in which they are drawn."""
    unplaced: list[str] = field(default_factory=list)
    """Each random operation whose place in the unsplit tensor is not known, with the reason."""
    outside_torch: list[str] = field(default_factory=list)
    """The modules that draw from the generator of numpy or of Python."""


class _Seen(NamedTuple):
    running: tuple[str, ...]
    shape: tuple[int, ...]
    tensor: Tensor | None
    compiles: bool = True


def find_draws(blueprint: Blueprint) -> Draws:
    """Call it before the model is cut."""
    try:
        one, three = _DrawTrace(blueprint, rows=1, more_tokens=0), _larger_trace(blueprint)
    except Exception as error:
        return Draws(unplaced=[f"the model raises {type(error).__name__} on a trial batch of {_ROWS} rows: {error}"])
    draws = Draws(unplaced=[*one.unknown, *_in_experts(blueprint)], outside_torch=one.outside_torch)
    draws.unplaced += (f"{name or 'the model'} draws with numpy or Python's random" for name in one.outside_torch)
    if [seen.running for seen in one.seen] != [seen.running for seen in three.seen]:
        draws.unplaced.append("the model makes other draws for other rows")
        return draws
    owners: dict[str, str] = {}
    for small, large in zip(one.seen, three.seen, strict=True):
        module = small.running[-1]
        owner = next(name for name in reversed(small.running) if len(one.trace.calls[name]) == 1)
        dims = _dims(small.shape, large.shape, one, three)
        if reason := _out_of_reach(blueprint, small.running, owner):
            draws.unplaced.append(f"{module or 'the model'} {reason}")
        elif owners.setdefault(module, owner) != owner:
            draws.unplaced.append(f"{module} is called by both {owners[module]} and {owner}")
        elif dims is None:
            shapes = f"{list(small.shape)} for one row and {list(large.shape)} for {_ROWS}"
            draws.unplaced.append(f"{module or 'the model'} draws {shapes}, where rows and tokens cannot be told")
        else:
            split, is_flat = _split(blueprint, one.trace, small, dims), _in_flat_block(blueprint, one.trace, small)
            draws.sites.append(DrawSite(module, owner, dims, *split, is_flat, small.compiles))
    for name, call in one.trace.attention.items():
        if not call.options.get("dropout"):
            continue
        if reason := _out_of_reach(blueprint, (name,), name) or _odd_attention(blueprint, name, one, three):
            draws.unplaced.append(f"the attention of {name} {reason}")
        block = next((block for block in blueprint.plan.blocks if is_inside(name, block.name)), None)
        split_dim = 1 if block and block.attention == name else None
        draws.sites.append(DrawSite(name, name, (), block, split_dim, call.query.shape[1]))
    return draws


def _larger_trace(blueprint: Blueprint) -> _DrawTrace:
    # A row may be as long as the model allows, or of the only length that it takes.
    for more_tokens in (_MORE_TOKENS, -1):
        with suppress(Exception):
            return _DrawTrace(blueprint, _ROWS, more_tokens)
    return _DrawTrace(blueprint, _ROWS, 0)


def _dims(small: Sequence[int], large: Sequence[int], one: _DrawTrace, three: _DrawTrace) -> tuple[Dim, ...] | None:
    """None unless each dim is understood, and just one has the rows."""
    known: dict[tuple[int, int], Dim] = {}
    if one.tokens != three.tokens:
        known[one.tokens, three.tokens] = "tokens"
        if not three.has_tokens_first:
            known[one.tokens, _ROWS * three.tokens] = "rows x tokens"
    known[1, _ROWS] = "rows"
    if len(small) != len(large):
        return None
    dims: list[Dim] = []
    for sizes in zip(small, large, strict=True):
        if sizes[0] != sizes[1] and sizes not in known:
            return None
        dims.append(known.get(sizes, "fixed"))
    return tuple(dims) if dims.count("rows") + dims.count("rows x tokens") == 1 else None


def _out_of_reach(blueprint: Blueprint, running: Sequence[str], owner: str) -> str | None:
    parts, module = blueprint.parts, running[-1]
    if any(is_inside(module, experts) for experts in parts.routed):
        return "is in an expert, which gets only some of the tokens"
    if blueprint.text_model and not is_inside(module, blueprint.text_model):
        return "is outside the text model, where dim 0 may count images and not rows"
    picks_tokens = blueprint.labels is None or blueprint.labels.by_token
    in_head = is_inside(module, parts.head or "?") or bool(parts.body and not is_inside(module, parts.body))
    if picks_tokens and in_head:
        return "is part of the head, which gets only the tokens with labels"
    if owner not in parts.layers and set(parts.layers).intersection(running[running.index(owner) :]):
        return "is in a layer that runs more than once"
    if any(mixer.name in running[running.index(owner) + 1 :] for mixer in blueprint.plan.mixers):
        return "is in a mixer that runs more than once"
    return None


def _in_experts(blueprint: Blueprint) -> Iterator[str]:
    """The trace skips stacked experts, and reaches only a few of the others."""
    for experts in (*blueprint.parts.experts, *blueprint.parts.routed):
        for name, module in blueprint.model.get_submodule(experts).named_modules(prefix=experts):
            if isinstance(module, nn.Dropout) and module.p:
                yield f"{name} is in an expert, which gets only some of the tokens"


def _odd_attention(blueprint: Blueprint, name: str, one: _DrawTrace, three: _DrawTrace) -> str | None:
    implementation = attention_implementation(blueprint.model.get_submodule(name).config)
    if implementation not in ("sdpa", "eager"):
        return f"has its dropout inside {implementation}"
    if name in one.run_again:
        return _RUN_AGAIN
    if len(one.trace.calls[name]) > 1:
        return "runs more than once"
    dims = _dims(_weights_shape(one.trace.attention[name]), _weights_shape(three.trace.attention[name]), one, three)
    expected = ("rows", "fixed", "tokens", "tokens") if blueprint.labels is None else ("rows", "fixed")
    if dims is None or dims[: len(expected)] != expected:
        return "has weights that are not [rows, heads, tokens, tokens]"
    return None


def _weights_shape(call: AttentionCall) -> tuple[int, ...]:
    return (*call.query.shape[:3], call.key.shape[2])


def _split(
    blueprint: Blueprint, trace: Trace, seen: _Seen, dims: tuple[Dim, ...]
) -> tuple[ParallelBlock | None, int | None, int]:
    """The block whose ranks each have a slice of the draw, with the dim and its size."""
    wide = [dim for dim, size in enumerate(seen.shape) if dims[dim] == "fixed" and size > 1]
    for block in blueprint.plan.blocks:
        if not wide or block.home not in seen.running:
            continue
        if seen.tensor is None:
            return block, None, 0
        sources = trace.sources(seen.tensor, until=[trace.calls[block.name][0].input])
        behind = {part for part in block.sections for name in sources if is_inside(name, part)}
        if not behind or block.row in behind:
            continue
        width = total_width(block.sections[block.row])
        if wide == [len(dims) - 1] and seen.shape[-1] == width:
            return block, wide[0], width
        if dims == ("rows", "fixed", "tokens", "tokens") and block.heads and seen.shape[1] == block.heads.queries:
            return block, 1, block.heads.queries
        return block, None, 0
    return None, None, 0


def _in_flat_block(blueprint: Blueprint, trace: Trace, seen: _Seen) -> bool:
    around = (block for module in reversed(seen.running) for block in blueprint.plan.blocks if block.home == module)
    block = next(around, None)
    return block is not None and getattr(trace.calls[block.name][0].input, "ndim", None) == 2


class _DrawTrace(TorchFunctionMode, Chance):
    """Making one runs the trace."""

    def __init__(self, blueprint: Blueprint, rows: int, more_tokens: int) -> None:
        super().__init__()
        self.seen: list[_Seen] = []
        self.unknown: list[str] = []
        self.outside_torch: list[str] = []
        self.run_again: set[str] = set()
        """The modules that the model's own code may run again in the backward pass."""
        self.has_tokens_first = False
        """Whether some tensor is [tokens, rows, ...]. The order within a dim that holds both is then not known."""
        self._model, self._rows = blueprint.model, rows
        self._running: list[str] = []
        if blueprint.inputs is None:
            self.tokens = _TOKENS + more_tokens
            inputs = {"input_ids": torch.ones(rows, self.tokens, dtype=torch.long), "use_cache": False}
        else:
            row = blueprint.inputs.example
            if row.tokens:
                row = row.with_tokens(np.arange(row.tokens + more_tokens).clip(max=row.tokens - 1))
            self.tokens, inputs = row.tokens, blueprint.inputs.of(*[row] * rows)
        self._generators = Generators()
        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                # What a module's own hooks draw is then counted to its caller, in whose `forward` they run.
                stack.enter_context(module.register_forward_hook(self._leave, prepend=True))
            with self:
                self.trace = trace_model(self._model, inputs, blueprint.trace.reads_tokens)

    def _enter(self, name: str, *_: Any) -> None:
        self._note_unseen_draws()
        self._running.append(name)
        if _may_run_again():
            self.run_again.add(name)

    def _leave(self, *_: Any) -> None:
        self._note_unseen_draws()
        self._running.pop()

    def _note_unseen_draws(self) -> None:
        if self._generators.others_moved() and self._running:
            self.outside_torch.append(self._running[-1])
        self._note_unseen_torch_draws()

    def _note_unseen_torch_draws(self) -> None:
        if self._generators.torch_moved() and self._running:
            self.unknown.append(f"{self._running[-1] or 'the model'} draws in TorchScript or in an extension")

    def kept(self, shape: Sequence[int], rate: float, of: Tensor) -> Tensor:
        # A copy keeps its place in the graph if the model changes the tensor in place.
        self.seen.append(_Seen(tuple(self._running), tuple(shape), of.flatten()[:1].clone()))
        return torch.ones(shape, dtype=torch.bool)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        self.seen.append(_Seen(tuple(self._running), tuple(shape), None))
        return torch.full(shape, 0.5)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._running:
            return func(*args, **kwargs)
        module = self._running[-1]
        self._note_unseen_torch_draws()
        if is_one_number(func, args):
            if getattr(self._model.get_submodule(module), "layerdrop", None) != 0:
                self.unknown.append(f"{module or 'the model'} draws one number for all the rows of a microbatch")
            return self._generators.draw_uncounted(func, args, kwargs)
        if func in OPERATIONS and _takes(OPERATIONS[func], (self, *args), kwargs):
            before, result = len(self.seen), OPERATIONS[func](self, *args, **kwargs)
            if len(self.seen) > before and _may_run_again():
                self.unknown.append(f"{module or 'the model'} {_RUN_AGAIN}")
            if func in UNSEEN_WHEN_COMPILED:
                self.seen[-1] = self.seen[-1]._replace(compiles=False)
            return result
        result = func(*args, **kwargs)
        if self._generators.torch_moved() or kwargs.get("generator") is not None:
            self.unknown.append(f"{module or 'the model'} draws with {func.__name__}, in a way that has no exact form")
        if isinstance(result, Tensor) and result.shape[:2] == (self.tokens, self._rows):
            self.has_tokens_first = True
        return result


def _takes(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(operation).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _may_run_again() -> bool:
    """Such a repeat would be outside the module that hands out the masks, or among another microbatch's rows."""
    return any(frame.f_globals.get("__name__") in _RUN_CODE_AGAIN for frame, _ in traceback.walk_stack(None))
