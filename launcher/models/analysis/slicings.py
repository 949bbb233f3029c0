"""The ways in which a block's weights might be sliced, likeliest first."""

from torch import nn

from launcher.models.analysis.split_check import Sections
from launcher.models.analysis.trace import Trace
from launcher.models.patterns import LINEAR, PlanPatterns
from launcher.shards.heads import Section, total_width
from launcher.shards.model_plan import Heads, ParallelBlock


def slicings(
    model: nn.Module,
    trace: Trace,
    patterns: PlanPatterns,
    block: ParallelBlock,
    columns: list[str],
    parameters: set[str],
) -> dict[str, list[Sections | None]]:
    """For the row's input, each column's output, and each weight with a value a head. None leaves it whole."""
    heads, width = block.heads, trace.calls[block.row][0].input.shape[-1]  # type: ignore[union-attr]
    units = heads.queries if heads else width
    ways: dict[str, list[Sections | None]] = {block.row: [[Section(units=units, width=width // units)]]}
    for name in columns:
        length = trace.calls[name][0].output.shape[-1]
        split = _by_heads(trace, block, heads, name, width) if heads else _by_width(length, width)
        fitting = [way for way in split if total_width(way) == length]
        ways[name] = [None] if patterns.keeps_whole(name) else [*fitting, None]
    if heads:
        for name in sorted(parameters):
            weight, module = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
            if not isinstance(module, LINEAR) and weight.ndim and len(weight) in (heads.queries, heads.keys):
                ways[name] = [None, [Section(units=len(weight), width=1, queries=heads.queries)]]
    return ways


def _by_width(length: int, width: int) -> list[Sections]:
    """One projection; or several fused, end to end or interleaved."""
    fused = length // width
    end_to_end = [Section(units=width, width=1)] * fused
    return [end_to_end, [Section(units=width, width=fused)]] if fused > 1 else [end_to_end]


def _by_heads(trace: Trace, block: ParallelBlock, heads: Heads, column: str, width: int) -> list[Sections]:
    def queries(size: int) -> Section:
        return Section(units=heads.queries, width=size)

    def keys(size: int) -> Section:
        return Section(units=heads.keys, width=size, queries=heads.queries)

    sizes, feeds_queries, feeds_keys = [width // heads.queries] * 3, True, True
    if call := trace.attention.get(block.attention or ""):
        tensors, entry = (call.query, call.key, call.value), [trace.calls[block.name][0].input]
        sizes = [tensor.shape[-1] for tensor in tensors]
        to_query, to_key, to_value = (f"{column}.weight" in trace.sources(tensor, entry) for tensor in tensors)
        feeds_keys = to_key or to_value
        # A column that feeds none of the three, such as a gate, follows the query heads.
        feeds_queries = to_query or not feeds_keys
    length, ways = trace.calls[column][0].output.shape[-1], []
    if feeds_queries and feeds_keys:
        ways.append([queries(sizes[0]), keys(sizes[1]), keys(sizes[2])])
    if feeds_queries:
        ways += [[queries(length // heads.queries)], [queries(sizes[0]), queries(sizes[0])]]
    if feeds_keys:
        ways += [[keys(length // heads.keys)], [keys(sizes[1]), keys(sizes[2])]]
    return ways
