"""A model's parts by name, as its trace shows them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from launcher.compat.torch import tree_leaves
from launcher.config import tasks
from launcher.errors import Problem, RequestError
from launcher.models.analysis.stacks import by_stack, find_layers
from launcher.models.analysis.trace import Trace, is_experts
from launcher.models.named_inputs import PAIR_INPUT
from launcher.models.patterns import TABLE, PlanPatterns
from launcher.models.scoring import SCORE
from launcher.shards.model_plan import is_inside, parents

# How the trace makes a weight, which the head may share with the embedding.
_OF_A_WEIGHT = ("ExpandBackward0", "torch::autograd::AccumulateGrad")


@dataclass(frozen=True)
class Parts:
    """Names of modules in the unsplit model."""

    layers: tuple[str, ...]
    """The repeated layers, in the order in which they run."""
    before: tuple[str, ...]
    """Modules with parameters that run ahead of the layers."""
    after: tuple[str, ...]
    """Modules with parameters that run behind the layers."""
    idle: tuple[str, ...]
    """Modules with parameters beside the layers that do not run at all."""
    embedding: str | None
    head: str | None
    body: str | None
    """The module whose `last_hidden_state` is all that the logits are made from."""
    experts: tuple[str, ...]
    routers: tuple[str, ...]
    """Modules that return (logits, weights, indices) for the experts beside them."""
    routed: tuple[str, ...]
    """Lists of modules that get different tokens, as experts that are not stacked do."""
    not_a_chain: str | None
    """Why the layers are more than a chain that hands on one tensor; None if they are not."""
    uneven_experts: tuple[str, ...] = ()
    """Experts that are not given the tokens of the rows: those of a tower, or those for image tokens alone."""
    between: tuple[tuple[str, int], ...] = ()
    """Tables that are looked up between two stacks, each with the index of the layer that runs next."""
    stacks: tuple[tuple[str, ...], ...] = ()
    """`layers` by the list that each is in: a tower's and then a decoder's, or an encoder's and then a decoder's."""


def find_parts(model: Any, trace: Trace, patterns: PlanPatterns, task: str = tasks.CAUSAL_LM) -> Parts:
    names = {module: name for name, module in model.named_modules()}
    wanted = set(patterns.layers or find_layers(model, trace, task not in tasks.TEXT_ONLY, patterns.named(TABLE)))
    layers = tuple(name for name in trace.calls if name in wanted)
    stacks = (layers,) if task in tasks.TEXT_ONLY else by_stack(layers)
    if patterns.layers and not layers:
        raise RequestError(Problem("model.plan.layers", "none of these modules is called", "end the pattern in `.*`"))
    order = {name: index for index, name in enumerate(trace.calls)}
    others = (
        list(_modules_outside_layers(model, "", wanted, {name for layer in wanted for name in parents(layer)}))
        if layers
        else []
    )
    ran = order.keys() | {parent for name in order for parent in parents(name)}
    outside = _on_one_side(model, trace, layers, [name for name in others if name in order])
    experts = tuple(name for module, name in names.items() if is_experts(module) and name in order)
    embedding, head = _ends(model, names, trace, task)
    # Where rows differ in more than their length, only a lookup's shape can be told without running it. Every stage
    # runs the other modules ahead of the layers, which are small: a tower's patches, or the projection of its result.
    has_one_shape = task in tasks.TEXT_ONLY or PAIR_INPUT in trace.calls[""][0].kwargs
    alone = [name for name in outside if _runs_once_alone(trace, name) and (has_one_shape or is_lookup(trace, name))]
    ahead = {name: sum(order[layer] < order[name] for layer in layers) for name in alone}
    uneven = tuple(
        name for name in experts if task not in tasks.TEXT_ONLY and not _gets_every_token(trace, name, stacks)
    )
    return Parts(
        layers=layers,
        before=tuple(name for name in alone if not ahead[name]),
        between=tuple((name, count) for name, count in ahead.items() if 0 < count < len(layers) and len(stacks) > 1),
        after=tuple(name for name in outside if order[name] > order[layers[-1]]),
        idle=tuple(name for name in others if name not in ran),
        embedding=next(iter(patterns.named("embedding")), embedding),
        head=next(iter(patterns.named("head")), head),
        body=_body(trace, layers, stacks[-1], task) if layers and trace.reads_tokens else None,
        experts=experts,
        routers=tuple(router for name in experts if (router := _router(trace, name)) and name not in uneven),
        uneven_experts=uneven,
        routed=tuple(name for module, name in names.items() if _is_routed(trace, name, module, wanted)),
        not_a_chain=why_not_a_chain(trace, layers),
        stacks=stacks,
    )


def last_stack(parts: Parts, trace: Trace) -> Parts:
    if len(parts.stacks) == 1:
        return parts
    return replace(parts, layers=parts.stacks[-1], not_a_chain=why_not_a_chain(trace, parts.stacks[-1]))


def is_lookup(trace: Trace, name: str) -> bool:
    """Whether the module gives a vector for each of the indices that it is given."""
    call = trace.calls[name][0]
    return call.input is not None and not call.input.is_floating_point() and call.output.shape[:-1] == call.input.shape


def _modules_outside_layers(module: nn.Module, prefix: str, layers: set[str], holders: set[str]) -> Iterator[str]:
    for key, child in module.named_children():
        if (name := prefix + key) in holders:
            yield from _modules_outside_layers(child, name + ".", layers, holders)
        elif name not in layers and any(True for _ in child.parameters()):
            yield name


def _on_one_side(model: nn.Module, trace: Trace, layers: tuple[str, ...], modules: list[str]) -> list[str]:
    """Without those whose weights are also read on the far side of the layers, as in `hidden @ table.weight.T`."""
    if not layers:
        return []
    order, names = list(trace.calls), {parameter: name for name, parameter in model.named_parameters()}
    early = trace.sources(trace.calls[layers[0]][0].input)  # type: ignore[arg-type]
    late = trace.sources(trace.logits, [trace.calls[layers[-1]][-1].output])
    holds = {module: {names[one] for one in model.get_submodule(module).parameters()} for module in modules}
    ahead = {module for module in modules if order.index(module) < order.index(layers[0])}
    for module in modules:
        (early if module in ahead else late).difference_update(holds[module])
    return [module for module in modules if not holds[module] & (early | late)]


def _runs_once_alone(trace: Trace, name: str) -> bool:
    """Whether zeros can stand in for the module on later stages: it gives one tensor with a row for each token."""
    call, *again = trace.calls[name]
    return not again and call.input is not None and isinstance(call.output, Tensor)


def _ends(model: Any, names: dict[nn.Module, str], trace: Trace, task: str) -> tuple[str | None, str | None]:
    """The embedding and the head."""
    scores = task == tasks.REWARD
    if not trace.reads_tokens:
        if task in (tasks.CUSTOM, tasks.IMAGE_CLASSIFICATION) or not hasattr(model, "get_output_embeddings"):
            return None, None
        head = None if task in tasks.CLASSIFIERS else model.get_output_embeddings()
        return names.get(model.get_input_embeddings()), names.get(head)  # type: ignore[arg-type]
    if hasattr(model, "get_output_embeddings"):
        return names.get(model.get_input_embeddings()), SCORE if scores else names.get(model.get_output_embeddings())
    ran = [(module, name) for module, name in names.items() if name in trace.calls]
    words = trace.logits.shape[-1]
    tables = {name: module.num_embeddings for module, name in ran if hasattr(module, "num_embeddings")}
    embeddings = [name for name, rows in tables.items() if scores or rows == words]
    ids = trace.calls[""][0].input
    heads = [name for module, name in ran if getattr(module, "out_features", None) == words]
    return (
        next((name for name in embeddings if trace.calls[name][0].input is ids), None),
        max(heads, key=trace.returned.index, default=None),
    )


def _body(trace: Trace, layers: tuple[str, ...], last_stack: tuple[str, ...], task: str) -> str | None:
    around = [name for name in parents(last_stack[0]) if name in trace.calls]
    # The head is run with a stand-in for the body, which must also stand in for all that runs ahead of the layers:
    # the code that looks for images, and an embedding that is called from outside the text model.
    started = list(trace.calls)
    ahead_of_all = [name for name in around if set(started[: started.index(name)]) <= {"", *around}]
    body = next(reversed(around) if task == tasks.IMAGE_TEXT else iter(ahead_of_all or around), None)
    hidden = getattr(trace.calls[body][0].result, "last_hidden_state", None) if body else None
    if hidden is None or hidden.shape[:-1] != trace.logits.shape[:-1]:
        return None
    # The head may be tied to the embedding, so the test is that no layer reaches the logits another way.
    return None if _in_layers(trace.sources(trace.logits, [hidden]), layers) else body


def _in_layers(parameters: set[str], layers: tuple[str, ...]) -> set[str]:
    return {name for name in parameters if any(is_inside(name, layer) for layer in layers)}


def _router(trace: Trace, experts: str) -> str | None:
    given = trace.calls[experts][0].args
    for name, calls in trace.calls.items():
        result = calls[0].result
        if isinstance(result, tuple) and len(result) == 3 and all(isinstance(part, Tensor) for part in result):
            logits, weights, indices = result
            if any(indices is argument for argument in given) and weights.is_floating_point() and logits.ndim == 2:
                return name
    return None


def _gets_every_token(trace: Trace, experts: str, stacks: tuple[tuple[str, ...], ...]) -> bool:
    layer = next((name for name in stacks[-1] if is_inside(experts, name)), None)
    if layer is None or (len(stacks) > 1 and not trace.reads_tokens):
        return False
    given, hidden = trace.calls[experts][0].input, trace.calls[layer][0].input
    return given is not None and hidden is not None and given.shape[:-1].numel() % hidden.shape[1] == 0


def _is_routed(trace: Trace, name: str, module: nn.Module, layers: set[str]) -> bool:
    if not isinstance(module, nn.ModuleList | nn.ModuleDict) or not layers.intersection(parents(name)):
        return False
    calls = [trace.calls.get(f"{name}.{key}") for key, _ in module.named_children()]
    return len({call and getattr(call[0].input, "shape", (0,))[:-1] for call in calls}) > 1


def why_not_a_chain(trace: Trace, layers: tuple[str, ...]) -> str | None:
    if not layers:
        return "the model has no list of layers; model.plan.layers can name them"
    previous = None
    extras: set[int] = set()
    for name in layers:
        call, *again = trace.calls[name]
        if again:
            return f"{name} runs more than once"
        if call.input is None or not isinstance(call.output, Tensor) or call.output.shape != call.input.shape:
            return f"{name} does not return a tensor shaped like its first argument"
        if trace.reads_tokens and call.input.shape[:-1] != trace.logits.shape[:2]:
            return f"the input of {name} is not shaped (batch, sequence, width)"
        if len(call.input) != 1:
            return f"the input of {name} does not have the batch as its first dim"
        if previous and not previous.handed_on(call.input):
            return f"the model changes the hidden state ahead of {name}"
        if foreign := {source for source in trace.sources(call.output, [call.input]) if not is_inside(source, name)}:
            return f"{name} depends on {min(foreign)} other than through the hidden state"
        # What carries no gradient, such as a choice of tokens, does not show in the graph.
        takes_extras = any(id(one) in extras for one in tree_leaves(call.args) if one is not call.input)
        if takes_extras or call.leaves_notes:
            return f"the layers hand on more than the hidden state, at {name}"
        made = (one for one in tree_leaves(call.result) if isinstance(one, Tensor))
        extras |= set(map(id, made)) - set(map(id, tree_leaves(call.args))) - {id(call.output)}
        previous = call
    if bypass := _in_layers(trace.sources(trace.logits, [call.output]), layers):
        return f"the logits depend on {min(bypass)} other than through the last layer"
    # Later stages see zeros in place of what ran ahead of the layers.
    early = trace.graph.nodes(trace.calls[layers[0]][0].input)  # type: ignore[arg-type]
    late = trace.graph.nodes(trace.logits, [call.output])
    if any(node.name() not in _OF_A_WEIGHT for node in early & late):
        return "the logits depend on the model's input other than through the layers"
    return None
