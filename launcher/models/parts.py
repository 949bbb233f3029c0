"""A model's parts by name, as its trace shows them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from launcher.models.trace import Trace, is_experts


@dataclass(frozen=True)
class Parts:
    """Names of modules in the unsplit model."""

    layers: tuple[str, ...]
    """The repeated layers, in the order in which they run."""
    before: tuple[str, ...]
    """Modules with parameters that run ahead of the layers."""
    after: tuple[str, ...]
    """Modules with parameters that run behind the layers."""
    embedding: str | None
    head: str | None
    body: str | None
    """The module whose `last_hidden_state` is all that the logits are made from."""
    experts: tuple[str, ...]
    routers: tuple[str, ...]
    """Modules that return (logits, weights, indices) for the experts beside them."""
    side_channel: str | None
    """Why the layers are more than a chain that hands on one tensor; None if they are not."""


def is_inside(name: str, module: str) -> bool:
    return name == module or name.startswith(module + ".")


def find_parts(model: Any, trace: Trace) -> Parts:
    names = {module: name for name, module in model.named_modules()}
    stack = _layer_stack(model, trace)
    layers = tuple(name for name in trace.calls if name.rpartition(".")[0] == stack) if stack else ()
    order = {name: index for index, name in enumerate(trace.calls)}
    outside = [name for name in _outermost_beside(model, stack) if name in order] if layers else []
    experts = tuple(name for module, name in names.items() if is_experts(module) and name in order)
    return Parts(
        layers=layers,
        before=tuple(name for name in outside if order[name] < order[layers[0]] and len(trace.calls[name]) == 1),
        after=tuple(name for name in outside if order[name] > order[layers[-1]]),
        embedding=names.get(model.get_input_embeddings()),
        head=names.get(model.get_output_embeddings()),
        body=_body(model, trace, stack),
        experts=experts,
        routers=tuple(router for name in experts if (router := _router(trace, name))),
        side_channel=_side_channel(trace, layers),
    )


def _layer_stack(model: nn.Module, trace: Trace) -> str | None:
    stacks = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and f"{name}.0" in trace.calls
    }
    return max(stacks, key=stacks.__getitem__, default=None)


def _outermost_beside(model: nn.Module, stack: str | None) -> list[str]:
    found, path = [], (stack or "").split(".")
    for depth, step in enumerate(path):
        for name, child in model.get_submodule(".".join(path[:depth])).named_children():
            if name != step and any(True for _ in child.parameters()):
                found.append(".".join([*path[:depth], name]))
    return found


def _body(model: nn.Module, trace: Trace, stack: str | None) -> str | None:
    body = (stack or "").rpartition(".")[0]
    hidden = getattr(trace.calls[body][0].result, "last_hidden_state", None) if body in trace.calls else None
    if not body or hidden is None:
        return None
    # The head may be tied to the embedding, so the test is that no layer reaches the logits another way.
    return None if any(is_inside(name, stack or "") for name in trace.sources(trace.logits, [hidden])) else body


def _router(trace: Trace, experts: str) -> str | None:
    given = trace.calls[experts][0].args
    for name, calls in trace.calls.items():
        result = calls[0].result
        if isinstance(result, tuple) and len(result) == 3 and all(isinstance(part, Tensor) for part in result):
            logits, weights, indices = result
            if any(indices is argument for argument in given) and weights.is_floating_point() and logits.ndim == 2:
                return name
    return None


def _side_channel(trace: Trace, layers: tuple[str, ...]) -> str | None:
    if not layers:
        return "the model has no list of layers"
    previous = None
    for name in layers:
        call, *again = trace.calls[name]
        if again:
            return f"{name} runs more than once"
        if call.input is None or not isinstance(call.output, Tensor) or call.output.shape != call.input.shape:
            return f"{name} does not return a tensor shaped like its first argument"
        if call.input.shape[:2] != trace.logits.shape[:2] or call.input.ndim != 3:
            return f"the input of {name} is not shaped (batch, sequence, width)"
        if previous is not None and call.input is not previous:
            return f"the model changes the hidden state ahead of {name}"
        if foreign := {source for source in trace.sources(call.output, [call.input]) if not is_inside(source, name)}:
            return f"{name} depends on {min(foreign)} other than through the hidden state"
        previous = call.output
    if bypass := {name for name in trace.sources(trace.logits, [previous]) if any(is_inside(name, n) for n in layers)}:
        return f"the logits depend on {min(bypass)} other than through the last layer"
    return None
