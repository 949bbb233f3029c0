"""Finding the blocks that tensor parallelism can split. The trace proposes each, and a `SplitCheck` decides."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, product
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.compat.torch import is_hooked
from launcher.models.analysis.head_groups import grouped_blocks
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.shared_keys import lent_and_borrowed, sharing
from launcher.models.analysis.slicings import slicings
from launcher.models.analysis.split_check import Sections, SplitCheck, sliced_dim
from launcher.models.analysis.trace import Trace
from launcher.models.analysis.wide_norms import WideNorms
from launcher.models.heads import find_heads
from launcher.models.patterns import LINEAR, PlanPatterns
from launcher.shards.model_plan import Cut, ParallelBlock, is_inside, parents

_MOST_TRIES = 64
_COLUMN_STYLES = ("column", "fused")


class _Proposal(NamedTuple):
    block: ParallelBlock
    columns: list[str]
    parameters: set[str]
    """All that the block uses."""
    objection: str | None
    """What the trace alone shows to be wrong with splitting it."""


class BlockSearch:
    """Making one runs the search."""

    def __init__(self, model: nn.Module, parts: Parts, trace: Trace, patterns: PlanPatterns) -> None:
        self._model, self._parts, self._trace, self._patterns = model, parts, trace, patterns
        self.blocks: list[ParallelBlock] = []
        self.cuts: dict[str, Cut] = {}
        self.reasons: dict[str, str] = {}
        """Why a linear layer is not split, for those that are not."""
        self.overruled: dict[str, str] = {}
        self._verdicts: dict[str, tuple[ParallelBlock, str | None]] = {}
        linears = [name for name in trace.calls if self._may_split(name)]
        self._linear_at = {trace.calls[name][0].output.grad_fn: name for name in linears}
        # Last to first, so that of a chain of linear layers the last two are tried first.
        for row in reversed(linears):
            if f"{row}.weight" not in self.cuts and not patterns.keeps_whole(row):
                self._try(row)
        self.blocks.reverse()
        for names in dict.fromkeys(tuple(sharing(trace, name)) for name in trace.attention):
            self._split_all_or_none(names)

    def _may_split(self, name: str) -> bool:
        module, around = self._model.get_submodule(name), set(parents(name))
        if not isinstance(module, LINEAR) or around.isdisjoint(self._parts.layers):
            return False
        # A subclass may do more with its weight than multiply, unless a style vouches for it.
        if type(module) not in LINEAR and self._patterns.styles.get(name) not in (*_COLUMN_STYLES, "row"):
            self.reasons[name] = f"it is a {type(module).__name__}, and no style says that it is a plain linear layer"
        elif len(self._trace.calls[name]) > 1:
            self.reasons[name] = "it runs more than once"
        elif around.intersection(self._parts.routed):
            self.reasons[name] = "it is in an expert that gets only some of the tokens"
        return name not in self.reasons

    def _try(self, row: str) -> None:
        styles, proposal = self._patterns.styles, self._propose(row)
        if proposal is None or styles.get(row) in _COLUMN_STYLES or proposal.parameters & self.cuts.keys():
            return
        block, columns, parameters, objection = proposal
        insisted = [name for name in columns if name in self._patterns.insisted and styles[name] in _COLUMN_STYLES]
        overrules = bool(insisted) and row in self._patterns.insisted
        if objection is None:
            block, objection = self._probe(proposal)
        if overrules and not block.sections.keys() >= set(insisted):
            block = proposal.block
            ways = slicings(self._model, self._trace, self._patterns, block, columns, parameters)
            block = replace(block, sections=_chosen(ways, [options[0] for options in ways.values()]))
            if block.sections.keys().isdisjoint(columns):
                return
            self.overruled[block.home] = objection or f"it computes the same only with {insisted[0]} whole"
        if not block.sections:
            for name in (row, *columns):
                self.reasons.setdefault(name, f"in {block.home}, {objection}")
            return
        self.blocks.append(block)
        self.cuts |= _cuts(self._model, block, parameters)

    def _split_all_or_none(self, attentions: tuple[str, ...]) -> None:
        """A rank makes only its own heads of the keys and values that these modules share, so no other may use them."""
        trace, blocks = self._trace, [block for block in self.blocks if block.attention in attentions]
        insides = [_inside(trace, block) for block in blocks]
        ends = {trace.calls[block.row][0].output.grad_fn for block in blocks}
        shares = {block.heads and (block.heads.queries, block.heads.keys) for block in blocks}
        is_alike = len(blocks) == len(attentions) and len(shares) == 1 and None not in shares
        if is_alike and trace.graph.exits(set().union(*insides)) == ends:
            return
        for block, inside in zip(blocks, insides, strict=True):
            self.blocks.remove(block)
            for name in _cuts(self._model, block, trace.graph.parameters(inside)):
                self.cuts.pop(name, None)
                cause = f"not all that use the keys and values of {attentions[0]} can be split alike"
                self.reasons[name.rpartition(".")[0]] = cause

    def _propose(self, row: str) -> _Proposal | None:
        """The block that ends in `row`, and begins where the linear layers that feed the row get their input."""
        trace = self._trace
        (layer,) = set(self._parts.layers).intersection(parents(row))
        call, given = trace.calls[row][0], [one for one in trace.calls[layer][0].args if isinstance(one, Tensor)]
        # What an earlier layer has made of its own input is no part of this one's blocks.
        within = (name for name in trace.attention if is_inside(name, layer))
        borrowed = [tensor for name in within for tensor in lent_and_borrowed(trace, name)[1]]
        feeding = trace.graph.edge(call.input, self._linear_at.keys(), [*given, *borrowed])
        columns = sorted(self._linear_at[node] for node in feeding)
        home = _holder([*columns, row])
        if not columns or not home or len(trace.calls.get(home, ())) != 1:
            return None
        proposals = [self._entered_at(entry, row, home, columns) for entry in dict.fromkeys((home, _holder(columns)))]
        return next((proposal for proposal in proposals if proposal.objection is None), proposals[0])

    def _entered_at(self, entry: str, row: str, home: str, columns: list[str]) -> _Proposal:
        trace, holder = self._trace, self._model.get_submodule(home)
        attending = [name for name in trace.attention if is_inside(name, entry)]
        attention, width = attending[0] if attending else entry, trace.calls[row][0].input.shape[-1]  # type: ignore[union-attr]
        heads = None
        if attention in trace.calls:
            module = self._model.get_submodule(attention)
            heads = find_heads(module, trace.attention.get(attention), width, self._patterns)
        block = ParallelBlock(entry, row, home, attention if heads or attending else None, heads)
        parameters = {name for name in trace.graph.parameters(_inside(trace, block)) if is_inside(name, home)}
        objection = None
        if not _is_sealed(trace, block):
            objection = f"something comes in other than by the first argument, or goes out other than through {row}"
        elif len(attending) > 1:
            objection = "attention runs more than once"
        elif any(is_hooked(module) for module in holder.modules() if module is not holder):
            objection = "a hook would see a slice, or one rank's term of a sum"
        return _Proposal(block, columns, parameters, objection)

    def _probe(self, proposal: _Proposal) -> tuple[ParallelBlock, str | None]:
        """The block with the first slicing that passes, or else with none; and why the likeliest one fails."""
        block = proposal.block
        kind = self._kind(block, proposal.parameters)
        is_new = kind not in self._verdicts
        if is_new:
            self._verdicts[kind] = self._first_that_passes(proposal)
        tried, fault = self._verdicts[kind]
        return replace(_moved(tried, block.home), is_probed=is_new), fault

    def _first_that_passes(self, proposal: _Proposal) -> tuple[ParallelBlock, str | None]:
        block = proposal.block
        check, first_fault = SplitCheck(self._model, self._trace, block), None
        for way in chain(self._known_ways(proposal), self._grouped_ways(proposal, check)):
            fault = check.fault(way, min(2, way.sections[block.row][0]["units"]))
            if fault is None:
                return way, first_fault
            first_fault = first_fault or fault
        return block, first_fault or f"no linear layer ahead of {block.row} has outputs that line up with its inputs"

    def _known_ways(self, proposal: _Proposal) -> Iterator[ParallelBlock]:
        block, columns, parameters, _ = proposal
        if block.attention and not block.heads:
            return
        ways = slicings(self._model, self._trace, self._patterns, block, columns, parameters)
        choices = (_chosen(ways, choice) for choice in islice(product(*ways.values()), _MOST_TRIES))
        blocks = [replace(block, sections=one) for one in choices if not one.keys().isdisjoint(columns)]
        yield from blocks
        yield from filter(None, map(WideNorms(self._model, self._trace, block, columns).added_to, blocks))

    def _grouped_ways(self, proposal: _Proposal, check: SplitCheck) -> Iterator[ParallelBlock]:
        block, columns, parameters, _ = proposal
        calls = self._trace.calls
        if block.attention not in self._trace.attention:
            block = replace(block, attention=None)
            if block.name != block.home or not calls[block.row][0].handed_on(calls[block.home][0].output):
                return
        columns = [name for name in columns if not self._patterns.keeps_whole(name)]
        parameters = {name for name in parameters if not self._patterns.keeps_whole(name)}
        yield from grouped_blocks(self._model.get_submodule(block.home), check, block, columns, parameters)

    def _kind(self, block: ParallelBlock, parameters: set[str]) -> str:
        """Equal for blocks that differ in nothing but their place."""
        settings = []
        for name, module in self._model.get_submodule(block.home).named_modules(prefix=block.home):
            simple = {key: one for key, one in vars(module).items() if isinstance(one, int | float | str | None)}
            simple.pop("layer_idx", None)
            shapes = [weight.shape for weight in module.parameters(recurse=False)]
            settings.append((name, type(module), self._patterns.keeps_whole(name), shapes, simple))
        arguments = [getattr(argument, "shape", type(argument)) for argument in self._trace.calls[block.home][0].args]
        return repr((block, sorted(parameters), settings, arguments)).replace(block.home, "")


def _chosen(ways: dict[str, Any], choice: Any) -> dict[str, Sections]:
    return {name: way for name, way in zip(ways, choice, strict=True) if way}


def _moved(block: ParallelBlock, home: str) -> ParallelBlock:
    """The same block in another place."""

    def moved(name: str) -> str:
        return home + name.removeprefix(block.home)

    sections = {moved(name): one for name, one in block.sections.items()}
    attention = block.attention and moved(block.attention)
    return replace(
        block, name=moved(block.name), row=moved(block.row), home=home, attention=attention, sections=sections
    )


def _cuts(model: nn.Module, block: ParallelBlock, parameters: set[str]) -> dict[str, Cut]:
    cuts = {name: Cut(in_block=True) for name in parameters}
    for name, sections in block.sections.items():
        if name in parameters:
            cuts[name] = Cut(dim=sliced_dim(model.get_parameter(name)), sections=sections)
            continue
        linear, is_row = model.get_submodule(name), name == block.row
        # A Conv1D's weight is [in, out], and a Linear's is [out, in].
        cuts[f"{name}.weight"] = Cut(dim=int(is_row != isinstance(linear, Conv1D)), sections=sections)
        if linear.bias is not None:
            cuts[f"{name}.bias"] = Cut(first_rank_only=True) if is_row else Cut(dim=0, sections=sections)
    return cuts


def _holder(names: list[str]) -> str:
    around = (names[0], *parents(names[0]))
    return next((module for module in around if all(is_inside(name, module) for name in names)), "")


def _inside(trace: Trace, block: ParallelBlock) -> set[Any]:
    """The block's operations."""
    fence = [trace.calls[name][0].input for name in (block.name, block.home) if name in trace.calls]
    _, borrowed = lent_and_borrowed(trace, block.attention)
    return trace.graph.nodes(trace.calls[block.row][0].output, [*fence, *borrowed])


def _is_sealed(trace: Trace, block: ParallelBlock) -> bool:
    """Whether all comes in by the first argument and goes out through the row, but for shared keys and values."""
    entry, row, home = block.name, block.row, block.home
    if len(trace.calls.get(entry, ())) != 1:
        return False
    start, end, graph = trace.calls[entry][0], trace.calls[row][0].output, trace.graph
    others = [one for one in start.args if isinstance(one, Tensor)][1:]
    if start.input is None or start.input.grad_fn is None:
        return False
    fence = [start.input, trace.calls[home][0].input]
    fence_nodes = {one.grad_fn for one in fence if one is not None}
    inside, (lent, borrowed) = _inside(trace, block), lent_and_borrowed(trace, block.attention)
    if start.made_by is not None and start.made_by is trace.calls[row][0].copied_by:
        bypassed = False  # It returned the row's result, whatever the model then did to that in place.
    elif is_inside(row, entry):
        bypassed = start.input.grad_fn in graph.edge(start.output, {start.input.grad_fn}, [end, *others])
    else:
        bypassed = bool(graph.edge(end, fence_nodes, [start.output]))
    return (
        not bypassed
        and graph.edge(end, fence_nodes, borrowed) == {start.input.grad_fn}
        and all(is_inside(name, home) for name in graph.parameters(inside))
        and not any(one is start.input or one.grad_fn in inside for one in others)
        and graph.exits(inside) == {one.grad_fn for one in (end, *lent)}
    )
