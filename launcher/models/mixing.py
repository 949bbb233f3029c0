"""Running a module that mixes tokens on each document alone, through its own forward."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.torch import copy_model
from launcher.models.analysis.parts import Parts, is_lookup
from launcher.models.analysis.trace import Trace
from launcher.models.arguments import Arguments, by_key, call_with, tensors_in, value_at, with_value
from launcher.models.attention import make_no_masks
from launcher.models.stand_ins import Reached, SkippedLayer, Zeros
from launcher.shards.model_plan import Mixer

LayerArguments = dict[str, Arguments]


class Prelude:
    """Tells what the model would give each layer for some tokens alone: their masks, positions and rotary tables.

    It is a copy of the model in which every module with weights is a stand-in. Make it before the model is cut.
    """

    def __init__(self, model: nn.Module, parts: Parts, trace: Trace, mixers: Sequence[Mixer], like: Tensor) -> None:
        """`like` has the type and the device of the hidden state."""
        self._live, self._last_layer = model, parts.layers[-1]
        self._seen: LayerArguments = {}
        stand_ins: dict[int, nn.Module] = {}
        for name in (*parts.before, *parts.layers, *parts.after, *parts.idle):
            module, calls = model.get_submodule(name), trace.calls.get(name)
            kind = Zeros if name in parts.before else SkippedLayer
            stand_ins[id(module)] = stand_in = kind(module, calls[0].result if calls else None, like)
            if name in parts.before and calls and is_lookup(trace, name):
                stand_in.shared_dims = calls[0].output.ndim - 1
            if name in parts.layers:
                stand_in.register_forward_pre_hook(partial(self._note, name), with_kwargs=True)
        self._model = copy_model(model, stand_ins)
        # What depends on a weight is never taken from here.
        self._zeros = {name: like.new_zeros(()).expand(one.shape) for name, one in self._model.named_parameters()}
        if not any(mixer.takes_mask for mixer in mixers):
            make_no_masks(self._model)

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, **others: Any) -> LayerArguments:
        """`others` are a document's images, and what else marks its tokens."""
        buffers = {name: self._live.get_buffer(name) for name, _ in self._model.named_buffers()}
        inputs = {"input_ids": input_ids, "use_cache": False, **others}
        # A recomputed layer repeats its random numbers, but not this pass with its dropout of the embeddings.
        with torch.random.fork_rng([] if input_ids.is_cpu else [input_ids.device]), suppress(Reached):
            torch.func.functional_call(self._model, self._zeros | buffers, (), inputs, tie_weights=False)
        seen, self._seen = self._seen, {}
        return seen

    def _note(self, layer: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        arguments = by_key(args, kwargs)
        hidden = next(key for key, value in arguments.items() if isinstance(value, Tensor))
        self._seen[layer] = arguments | {hidden: None}
        if layer == self._last_layer:
            raise Reached(None)


def run_alone(mixer: Mixer, forward: Callable[..., Any], arguments: Arguments, alone: LayerArguments | None) -> Any:
    """On rows that are each one document. `alone` is what the prelude gave for them, if the mixer needs that."""
    for path, source in mixer.remade:
        assert alone is not None
        arguments = with_value(arguments, path, value_at(alone[mixer.layer], source))
    result = call_with(forward, arguments)
    kept = {tuple(path) for path, _ in mixer.results}
    for dropped, _ in list(tensors_in(result)):
        result = result if dropped in kept else with_value(result, dropped, None)
    return result


def run_by_document(
    mixer: Mixer,
    forward: Callable[..., Any],
    arguments: Arguments,
    lengths: list[int],
    alone: Sequence[LayerArguments | None],
) -> Any:
    """`lengths` and `alone` have an entry for each document, row after row."""
    rows = len(value_at(arguments, mixer.by_token[0][0]))
    pieces = [_end_to_end(value_at(arguments, path), dim, rows).split(lengths) for path, dim in mixer.by_token]
    results = []
    for its_pieces, its_prelude in zip(zip(*pieces, strict=True), alone, strict=True):
        for (path, dim), piece in zip(mixer.by_token, its_pieces, strict=True):
            arguments = with_value(arguments, path, piece[None].movedim(1, dim))
        results.append(run_alone(mixer, forward, arguments, its_prelude))
    joined = results[0]
    for path, dim in mixer.results:
        if value_at(joined, path) is not None:
            whole = torch.cat([_end_to_end(value_at(result, path), dim, rows=1) for result in results])
            joined = with_value(joined, path, whole.unflatten(0, (rows, -1)).movedim(1, dim))
    return joined


def _end_to_end(tensor: Tensor, dim: int, rows: int) -> Tensor:
    """[rows or 1, ..., tokens at `dim`, ...] -> [rows * tokens, ...]"""
    return tensor.expand(rows, *tensor.shape[1:]).movedim(dim, 1).flatten(0, 1)
