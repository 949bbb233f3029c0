"""The region in which sequence parallelism leaves each mp rank with only some of the tokens."""

from torch import Tensor

from launcher.errors import Problem, RequestError
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.splits import Splits
from launcher.models.analysis.trace import Call, Trace
from launcher.models.patterns import SEQUENCE_BEGIN, SEQUENCE_END, PlanPatterns
from launcher.shards.model_plan import Region, is_inside, parents


def find_region(parts: Parts, trace: Trace, patterns: PlanPatterns, splits: Splits) -> tuple[Region, set[str]]:
    """All layers, unless a style moves an end; and the parameters beside the layers that the region uses.

    Raises if the gradients of the region that the styles ask for would not be exact.
    """
    if not patterns.named(SEQUENCE_BEGIN) and not patterns.named(SEQUENCE_END):
        return Region(parts.layers[0], parts.layers[-1], list(parts.layers)), set()
    begin = _marked(parts, trace, patterns, SEQUENCE_BEGIN) or parts.layers[0]
    end = _marked(parts, trace, patterns, SEQUENCE_END) or parts.layers[-1]
    first, last, graph = trace.calls[begin][0], trace.calls[end][0], trace.graph
    _check_tensors(begin, first, end, last, trace)

    nodes = graph.nodes(last.output, [first.input])
    layers = [name for name in parts.layers if trace.calls[name][0].made_by in nodes]
    if not layers or not graph.edge(last.output, {first.came_from}):
        raise _refusal(f"no layer runs from {begin} to {end}", "put the begin ahead of the end, around some layers")
    # Inside, a rank's gradient is a term of a sum. Outside it is whole. No tensor can have both.
    others = [one for one in first.args if isinstance(one, Tensor)][1:]
    bypassed = any(graph.edge(one, {first.came_from}, [first.output]) for one in (last.output, *others))
    if bypassed or graph.exits(nodes) != {last.made_by}:
        cause = f"a weight or an activation is used both between {begin} and {end}, and outside them"
        raise _refusal(cause, "name modules that all of the hidden state goes through, with no tied weight between")

    def beside(name: str) -> bool:
        return not any(is_inside(name, layer) or is_inside(layer, name) for layer in parts.layers)

    def within(call: Call) -> bool:
        return call.made_by in nodes and (call.came_from in nodes or call.input is first.input)

    modules = [name for name, calls in trace.calls.items() if name and beside(name) and all(map(within, calls))]
    parameters = set(filter(beside, graph.parameters(nodes)))
    region = Region(begin, end, layers, modules)
    if by_word := parameters & splits.cuts.keys():
        raise _refusal(f"{min(by_word)} is split by word, and needs all tokens", "leave it outside the two")
    if left_out := [name for name in (*parts.experts, *parts.routers) if not region.in_its_layers(name)]:
        raise _refusal(f"{left_out[0]} is not between {begin} and {end}", "take in every layer that has experts")
    return region, parameters


def _marked(parts: Parts, trace: Trace, patterns: PlanPatterns, style: str) -> str | None:
    if not (matched := patterns.named(style)):
        return None
    # `norm` may name the final norm, though each layer has one too.
    names = [name for name in matched if not set(parts.layers).intersection(parents(name))]
    if not names:
        raise _refusal(f"{style} is inside a layer, at {matched[0]}", "name a whole layer, or a module beside them")
    if len(names) > 1:
        raise _refusal(f"both {names[0]} and {names[1]} have the style {style}", "name one module")
    (name,) = names
    if (count := len(trace.calls.get(name, ()))) != 1:
        raise _refusal(f"{name} runs {count} times, and cannot be {style}", "name a module that runs once")
    # The loss runs what lies outside the body again, on chunks of tokens.
    if parts.body and parts.body not in parents(name):
        raise _refusal(f"{name} cannot be {style}", f"name a module inside {parts.body}")
    return name


def _check_tensors(begin: str, first: Call, end: str, last: Call, trace: Trace) -> None:
    fix = "name a module between the embedding and the head"
    for what, tensor, made_by in (
        (f"the first argument of {begin}", first.input, first.came_from),
        (f"the result of {end}", last.output, last.made_by),
    ):
        if not isinstance(tensor, Tensor) or made_by is None or tensor.shape[:-1] != trace.logits.shape[:2]:
            raise _refusal(f"{what} is not a hidden state of shape (batch, sequence, width)", fix)
        if tensor.grad_fn is not made_by:
            raise _refusal(f"the model changes {what} in place", "name another module")
    if first.output is first.input:
        raise _refusal(f"{begin} returns its argument as it is", "name the next module")


def _refusal(cause: str, fix: str) -> RequestError:
    return RequestError(Problem("model.plan.styles", cause, fix))
