"""Finding the parts of a layer that mix tokens other than by attention that our kernels compute."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from launcher.models.analysis.low_rank_probe import made_up_weights, noise, probing, restoring_attributes
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.trace import Call, Trace
from launcher.models.arguments import Arguments, by_key, call_with, tensors_in, with_value
from launcher.shards.model_plan import Mixer, ParallelBlock, is_inside


def find_mixers(
    model: nn.Module, parts: Parts, trace: Trace, plain: Container[str], blocks: list[ParallelBlock]
) -> list[Mixer]:
    """`plain` names the attention that needs none of this. What is missed here, the probes of `Behaviour` refuse."""
    if not trace.reads_tokens:
        return []
    # Such attention may need its mask, or take a token's place in its input for its position.
    odd = {name for name in trace.attention if name not in plain or name in trace.counting} | trace.reading_masks
    odd |= {name for name, module in model.named_modules() if isinstance(module, nn.Conv1d | nn.RNNBase)}
    routing = (*parts.experts, *parts.routers, *parts.routed)
    tried: dict[str, bool] = {}
    handed_on: set[int] = set()
    mixers = []
    for layer in parts.layers:
        for name in _parts_of(model, trace, layer, routing):
            (call, *again), module = trace.calls[name], model.get_submodule(name)
            if again or not _keeps_the_hidden_shape(call, trace):
                continue
            if not any(is_inside(one, name) for one in odd):
                if any(is_inside(one, name) for one in trace.attention):
                    continue
                kind = repr((name.removeprefix(layer), module))
                if kind not in tried:
                    tried[kind] = _mixes_tokens(module, call)
                if not tried[kind]:
                    continue
            attending = [one for one in trace.attention if is_inside(one, name)]
            # Our kernels need no mask.
            takes_masks = not attending or any(one not in plain for one in attending)
            takes_masks |= any(is_inside(one, name) for one in trace.reading_masks)
            if mixer := _describe(name, layer, trace, handed_on, takes_masks):
                mixers.append(replace(mixer, is_block=_is_one_block(name, trace, blocks)))
                handed_on |= {id(tensor) for _, tensor in tensors_in(call.result)}
    return mixers


def _parts_of(model: nn.Module, trace: Trace, holder: str, routing: tuple[str, ...]) -> Iterator[str]:
    """The outermost modules in `holder` that run, and route no tokens: experts and their losses see whole rows."""
    for key, _ in model.get_submodule(holder).named_children():
        name = f"{holder}.{key}"
        if name in trace.calls and not any(is_inside(one, name) for one in routing):
            yield name
        elif name not in routing:
            yield from _parts_of(model, trace, name, routing)


def _keeps_the_hidden_shape(call: Call, trace: Trace) -> bool:
    hidden, output = call.input, call.output
    is_hidden = hidden is not None and hidden.ndim > 2 and hidden.shape[:2] == trace.logits.shape[:2]
    return is_hidden and isinstance(output, Tensor) and output.shape == getattr(hidden, "shape", None)


def _is_one_block(name: str, trace: Trace, blocks: list[ParallelBlock]) -> bool:
    inside = [block for block in blocks if is_inside(block.row, name)]
    if len(inside) != 1 or not inside[0].name == inside[0].home == name:
        return False
    return inside[0].is_mixer or trace.calls[inside[0].row][0].handed_on(trace.calls[name][0].output)


def _arguments(call: Call) -> Arguments:
    return by_key(call.args[: len(call.args) - len(call.kwargs)], call.kwargs)


def _mixes_tokens(module: nn.Module, call: Call) -> bool:
    """Whether a change to the first token reaches any other."""
    arguments, weights = _arguments(call), made_up_weights(module)
    path, like = next((path, tensor) for path, tensor in tensors_in(arguments) if tensor is call.input)
    hidden = noise(*like.shape)
    changed = torch.cat([noise(*like.shape, key="other")[:, :1], hidden[:, 1:]], dim=1)

    def run(*args: Any, **kwargs: Any) -> Tensor:
        with probing(module), restoring_attributes(module):
            result = torch.func.functional_call(module, dict(weights), args, kwargs)
        return (result if isinstance(result, Tensor) else result[0])[:, 1:]

    try:
        return not torch.allclose(*(call_with(run, with_value(arguments, path, one)) for one in (hidden, changed)))
    except Exception:  # Its code cannot run on made-up weights.
        return False


def _describe(name: str, layer: str, trace: Trace, handed_on: set[int], takes_masks: bool) -> Mixer | None:
    """None if it has an argument that can neither be cut into documents nor be made for one."""
    call, tokens = trace.calls[name][0], trace.logits.shape[1]
    of_layer = {id(tensor): list(path) for path, tensor in tensors_in(_arguments(trace.calls[layer][0]))}
    by_token: list[tuple[list[int | str], int]] = []
    remade, takes_mask = [], False
    for path, tensor in tensors_in(_arguments(call)):
        is_mask = tensor.shape[-2:] == (tokens, tokens)
        if tensor is call.input:
            by_token.insert(0, (list(path), 1))
        elif tensor.requires_grad or id(tensor) in handed_on:
            if (dim := _token_dim(tensor, tokens)) is not None:
                by_token.append((list(path), dim))
            elif tokens in tensor.shape:
                return None
        elif id(tensor) not in of_layer:
            if tensor.ndim:
                return None
        elif takes_masks or not is_mask:
            remade.append((list(path), of_layer[id(tensor)]))
            takes_mask |= is_mask
    results = [
        (list(path), 1 if tensor is call.output else dim)
        for path, tensor in tensors_in(call.result)
        if (dim := _token_dim(tensor, tokens) or 0) or tensor is call.output
    ]
    return Mixer(name, layer, by_token, remade, results, takes_mask)


def _token_dim(tensor: Tensor, tokens: int) -> int | None:
    """For a tensor with the rows as its first dim, and the tokens as just one other."""
    is_by_token = tensor.ndim > 1 and len(tensor) == 1 and tensor.shape.count(tokens) == 1
    return tensor.shape.index(tokens) if is_by_token else None
