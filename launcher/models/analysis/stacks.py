"""Finding the lists of repeated layers, and the modules that the result does not depend on."""

from collections.abc import Collection
from itertools import groupby

from torch import nn

from launcher.models.analysis.trace import Call, Trace
from launcher.models.arguments import tensors_in
from launcher.shards.model_plan import is_inside


def find_layers(model: nn.Module, trace: Trace, has_several: bool, tables: Collection[str] = ()) -> list[str]:
    """Those of the largest list that runs. If the model `has_several`, also those that run wholly ahead or behind."""
    lists = [
        {f"{name}.{key}".lstrip("."): child for key, child in module.named_children()}
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and len(set(map(type, module))) == 1)
    ]
    lists = [one for one in lists if one.keys().isdisjoint(tables)]
    lists = sorted((one for one in lists if next(iter(one), None) in trace.calls), key=_size, reverse=True)
    if not lists or not has_several:
        return list(lists[0]) if lists else []
    # A list of projections that tap a tower's layers may be larger than those layers.
    lists.sort(key=lambda stack: not trace.calls[next(iter(stack))][0].keeps_shape)
    began = {name: index for index, name in enumerate(trace.calls)}

    def span(stack: dict[str, nn.Module]) -> range:
        inside = tuple(f"{layer}." for layer in stack)
        times = [index for name, index in began.items() if f"{name}.".startswith(inside)]
        return range(min(times), max(times) + 1)

    chosen, taken = list(lists[0]), set(span(lists[0]))
    for stack in lists[1:]:
        is_a_stack = all(map(_is_like_a_layer, stack.values())) and trace.calls[next(iter(stack))][0].keeps_shape
        if is_a_stack and taken.isdisjoint(span(stack)):
            # A layer that runs once for each image would be gathered more often on some ranks than on others.
            if all(len(trace.calls.get(name, ())) <= 1 for name in stack):
                chosen += stack
            taken.update(span(stack))
    return chosen


def by_stack(layers: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(stack) for _, stack in groupby(layers, lambda name: name.rpartition(".")[0])) or ((),)


def without_effect(model: nn.Module, trace: Trace, idle: tuple[str, ...]) -> list[str]:
    """The outermost modules that the logits do not depend on: `idle` ones, and some that run, as a tower's last."""
    return _unreached(model, trace, [*idle, *trace.calls])


def find_indexers(model: nn.Module, trace: Trace) -> list[str]:
    """The outermost modules with parameters that return nothing but indices, so that no gradient can reach them."""

    def gives_indices(calls: list[Call]) -> bool:
        results = [tensor for call in calls for _, tensor in tensors_in(call.result)]
        return bool(results) and not any(tensor.is_floating_point() for tensor in results)

    return _unreached(model, trace, [name for name, calls in trace.calls.items() if gives_indices(calls)])


def _unreached(model: nn.Module, trace: Trace, modules: list[str]) -> list[str]:
    reached, found = trace.sources(trace.logits), list[str]()
    stored = {parameter: name for name, parameter in model.named_parameters()}
    for name in modules:
        held = {stored[parameter] for parameter in model.get_submodule(name).parameters()}
        if held and held.isdisjoint(reached) and not any(is_inside(name, outer) for outer in found):
            found.append(name)
    return found


def _size(stack: dict[str, nn.Module]) -> int:
    return sum(weight.numel() for layer in stack.values() for weight in layer.parameters())


def _is_like_a_layer(module: nn.Module) -> bool:
    return sum(weight.ndim > 1 for weight in module.parameters()) > 1
