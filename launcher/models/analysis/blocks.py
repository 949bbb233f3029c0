"""Finding the blocks that mp can split. The trace proposes each, with ways to slice it, and a rehearsal decides."""

from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.models.analysis.parts import Parts
from launcher.models.analysis.split_check import ParallelBlock, Sections, SplitCheck
from launcher.models.analysis.trace import AttentionCall, Trace
from launcher.models.heads import Heads, find_heads
from launcher.models.hooks import is_hooked
from launcher.models.layout import Cut, Section
from launcher.models.patterns import LINEAR, PlanPatterns, is_inside, parents

_MOST_TRIES = 64


@dataclass(frozen=True)
class FoundBlock:
    block: ParallelBlock
    sections: dict[str, Sections]
    """How its linear layers and per-head weights are sliced."""
    parameters: set[str]
    """All that it uses."""
    is_first: bool
    """False if an earlier block is built just like it."""

    def cuts(self, model: nn.Module) -> dict[str, Cut]:
        cuts = {name: Cut(in_block=True) for name in self.parameters}
        for name, sections in self.sections.items():
            if name in self.parameters:
                cuts[name] = Cut(dim=0, sections=sections)
                continue
            linear, is_row = model.get_submodule(name), name == self.block.row
            cuts[f"{name}.weight"] = Cut(dim=int(is_row != isinstance(linear, Conv1D)), sections=sections)
            if linear.bias is not None:
                cuts[f"{name}.bias"] = Cut(first_rank_only=True) if is_row else Cut(dim=0, sections=sections)
        return cuts


def find_blocks(model: nn.Module, parts: Parts, trace: Trace, plan: PlanPatterns) -> list[FoundBlock]:
    layers, routed = set(parts.layers), set(parts.routed)
    linears = {
        name: trace.calls[name][0].output.grad_fn
        for name, module in model.named_modules()
        # A subclass may do more with its weight than multiply, unless the plan vouches for it.
        if type(module) in LINEAR or plan.styles.get(name) in ("column", "row", "fused")
        if len(trace.calls.get(name, ())) == 1
        if layers.intersection(parents(name)) and not routed.intersection(parents(name))
    }
    linear_at = {node: name for name, node in linears.items()}
    known: dict[str, dict[str, Sections] | None] = {}
    found: list[FoundBlock] = []
    taken: set[str] = set()
    # Last to first, so that of a chain of linear layers the last two are tried first.
    for row in reversed([name for name in trace.calls if name in linears]):
        if f"{row}.weight" in taken or plan.keeps_whole(row):
            continue
        (layer,) = layers.intersection(parents(row))
        if not (proposal := _propose(model, trace, plan, layer, row, linear_at)):
            continue
        block, columns, parameters = proposal
        home = model.get_submodule(block.home)
        if parameters & taken or any(is_hooked(module) for module in home.modules() if module is not home):
            continue
        kind = _kind(model, trace, plan, block, parameters)
        if is_first := kind not in known:
            chosen = _choose(model, trace, plan, block, columns, parameters)
            known[kind] = chosen and {name.removeprefix(block.home): one for name, one in chosen.items()}
        if sections := known[kind]:
            taken |= parameters
            found.append(
                FoundBlock(block, {block.home + name: one for name, one in sections.items()}, parameters, is_first)
            )
    return found[::-1]


def _propose(
    model: nn.Module, trace: Trace, plan: PlanPatterns, layer: str, row: str, linear_at: dict[Any, str]
) -> tuple[ParallelBlock, list[str], set[str]] | None:
    """The block that ends in `row`, the linear layers that feed the row, and all the block's parameters."""
    call = trace.calls[row][0]
    layer_input = trace.calls[layer][0].input
    columns = sorted(linear_at[node] for node in trace.graph.edge(call.input, linear_at.keys(), [layer_input]))
    if not columns:
        return None
    home = _holder([*columns, row])
    for entry in dict.fromkeys((home, _holder(columns))):
        if home and (parameters := _sealed(trace, entry, row, home)):
            attending = [name for name in trace.attention if is_inside(name, entry)]
            attention = attending[0] if attending else entry
            width = call.input.shape[-1]  # type: ignore[union-attr]
            heads = find_heads(model.get_submodule(attention), trace.attention.get(attention), width, plan)
            if len(attending) <= bool(heads):
                return ParallelBlock(entry, row, home, attention if heads else None, heads), columns, parameters
    return None


def _holder(names: list[str]) -> str:
    around = (names[0], *parents(names[0]))
    return next((module for module in around if all(is_inside(name, module) for name in names)), "")


def _sealed(trace: Trace, entry: str, row: str, home: str) -> set[str] | None:
    """The parameters on the way, if all comes in by `entry`'s first argument and all goes out through `row`."""
    if len(trace.calls.get(entry, ())) != 1 or len(trace.calls.get(home, ())) != 1:
        return None
    start, end, graph = trace.calls[entry][0], trace.calls[row][0].output, trace.graph
    others = [one for one in start.args if isinstance(one, Tensor)][1:]
    if start.input is None or start.input.grad_fn is None:
        return None
    fence = [start.input, trace.calls[home][0].input]
    inside = graph.nodes(end, fence)
    parameters = graph.parameters(inside)
    if is_inside(row, entry):
        bypassed = start.input.grad_fn in graph.edge(start.output, {start.input.grad_fn}, [end, *others])
    else:
        bypassed = bool(graph.edge(end, {one.grad_fn for one in fence if one is not None}, [start.output]))
    sealed = (
        not bypassed
        and graph.edge(end, {one.grad_fn for one in fence if one is not None}) == {start.input.grad_fn}
        and all(is_inside(name, home) for name in parameters)
        and not any(one is start.input or one.grad_fn in inside for one in others)
        and graph.exits(inside) == {end.grad_fn}
    )
    return parameters if sealed else None


def _kind(model: nn.Module, trace: Trace, plan: PlanPatterns, block: ParallelBlock, parameters: set[str]) -> str:
    """Equal for blocks that differ in nothing but their place."""
    home, simple = model.get_submodule(block.home), (bool, int, float, str, type(None))
    settings = [
        (
            (name, type(module), plan.keeps_whole(name), [weight.shape for weight in module.parameters(False)]),
            [item for item in vars(module).items() if isinstance(item[1], simple) and item[0] != "layer_idx"],
        )
        for name, module in home.named_modules(prefix=block.home)
    ]
    arguments = [getattr(argument, "shape", type(argument)) for argument in trace.calls[block.home][0].args]
    return repr((block, sorted(parameters), settings, arguments)).replace(block.home, "")


def _choose(
    model: nn.Module, trace: Trace, plan: PlanPatterns, block: ParallelBlock, columns: list[str], parameters: set[str]
) -> dict[str, Sections] | None:
    heads, width = block.heads, trace.calls[block.row][0].input.shape[-1]  # type: ignore[union-attr]
    units = heads.queries if heads else width
    ways: dict[str, list[Sections | None]] = {block.row: [[Section(units=units, width=width // units)]]}
    for name in columns:
        length = trace.calls[name][0].output.shape[-1]
        split = _by_heads(length, heads, width, _feeds(trace, block, name)) if heads else _by_width(length, width)
        fitting = [way for way in split if sum(part["units"] * part["width"] for part in way) == length]
        ways[name] = [None] if plan.keeps_whole(name) else [*fitting, None]
    for name in sorted(parameters) if heads else ():
        weight, module = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
        if heads and not isinstance(module, LINEAR) and weight.ndim and len(weight) in (heads.queries, heads.keys):
            ways[name] = [None, [Section(units=len(weight), width=1, queries=heads.queries)]]
    check = SplitCheck(model, trace, block)
    for choice in islice(product(*ways.values()), _MOST_TRIES):
        sections = {name: way for name, way in zip(ways, choice, strict=True) if way}
        if sections.keys() & set(columns) and check.passes(sections, min(2, units)):
            return sections
    return None


def _by_width(length: int, width: int) -> list[Sections]:
    """One projection; or several fused, end to end or interleaved."""
    fused = length // width
    return [[Section(units=width, width=1)] * fused] + [[Section(units=width, width=fused)]] * (fused > 1)


def _feeds(trace: Trace, block: ParallelBlock, column: str) -> tuple[AttentionCall | None, bool, bool]:
    """The block's attention call, and whether `column` may feed its queries, and its keys or values."""
    if not (call := trace.attention.get(block.attention or "")):
        return None, True, True
    entry = [trace.calls[block.name][0].input]
    query, key, value = (f"{column}.weight" in trace.sources(one, entry) for one in (call.query, call.key, call.value))
    return call, query or not (key or value), key or value


def _by_heads(length: int, heads: Heads, width: int, feeds: tuple[AttentionCall | None, bool, bool]) -> list[Sections]:
    call, feeds_queries, feeds_keys = feeds
    sizes = [one.shape[-1] for one in (call.query, call.key, call.value)] if call else [width // heads.queries] * 3

    def queries(size: int) -> Section:
        return Section(units=heads.queries, width=size)

    def keys(size: int) -> Section:
        return Section(units=heads.keys, width=size, queries=heads.queries)

    ways = [[queries(sizes[0]), keys(sizes[1]), keys(sizes[2])]] * (feeds_queries and feeds_keys)
    ways += [[queries(length // heads.queries)], [queries(sizes[0])] * 2] * feeds_queries
    return ways + [[keys(length // heads.keys)], [keys(sizes[1]), keys(sizes[2])]] * feeds_keys
