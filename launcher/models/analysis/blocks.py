"""Finding the blocks that tensor parallelism can split. The trace proposes each, and a `SplitCheck` decides."""

from dataclasses import replace
from itertools import islice, product
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.compat.torch import is_hooked
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.slicings import slicings
from launcher.models.analysis.split_check import Sections, SplitCheck
from launcher.models.analysis.trace import Trace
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
        self._verdicts: dict[str, tuple[dict[str, Sections], str | None]] = {}
        linears = [name for name in trace.calls if self._may_split(name)]
        self._linear_at = {trace.calls[name][0].output.grad_fn: name for name in linears}
        # Last to first, so that of a chain of linear layers the last two are tried first.
        for row in reversed(linears):
            if f"{row}.weight" not in self.cuts and not patterns.keeps_whole(row):
                self._try(row)
        self.blocks.reverse()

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
        sections: dict[str, Sections] = {}
        is_probed = False
        if objection is None:
            sections, objection, is_probed = self._probe(proposal)
        if overrules and not sections.keys() >= set(insisted):
            ways = slicings(self._model, self._trace, self._patterns, block, columns, parameters)
            sections, is_probed = _chosen(ways, [options[0] for options in ways.values()]), False
            if sections.keys().isdisjoint(columns):
                return
            self.overruled[block.home] = objection or f"it computes the same only with {insisted[0]} whole"
        if not sections:
            for name in (row, *columns):
                self.reasons.setdefault(name, f"in {block.home}, {objection}")
            return
        self.blocks.append(replace(block, sections=sections, is_probed=is_probed))
        self.cuts |= _cuts(self._model, self.blocks[-1], parameters)

    def _propose(self, row: str) -> _Proposal | None:
        """The block that ends in `row`, and begins where the linear layers that feed the row get their input."""
        trace = self._trace
        (layer,) = set(self._parts.layers).intersection(parents(row))
        given = [one for one in trace.calls[layer][0].args if isinstance(one, Tensor)]
        feeding = trace.graph.edge(trace.calls[row][0].input, self._linear_at.keys(), given)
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
        fence = [trace.calls[name][0].input for name in (entry, home) if name in trace.calls]
        inside = trace.graph.nodes(trace.calls[row][0].output, fence)
        parameters = {name for name in trace.graph.parameters(inside) if is_inside(name, home)}
        objection = None
        if not _is_sealed(trace, entry, row, home):
            objection = f"something comes in other than by the first argument, or goes out other than through {row}"
        elif len(attending) > 1 or (attending and not heads):
            objection = "attention runs more than once, or its heads do not divide the width"
        elif any(is_hooked(module) for module in holder.modules() if module is not holder):
            objection = "a hook would see a slice, or one rank's term of a sum"
        block = ParallelBlock(entry, row, home, attention if heads else None, heads)
        return _Proposal(block, columns, parameters, objection)

    def _probe(self, proposal: _Proposal) -> tuple[dict[str, Sections], str | None, bool]:
        """The first slicing that passes, or else why the likeliest one fails; and whether this block was tried."""
        block, columns, parameters, _ = proposal
        kind = self._kind(block, parameters)
        is_new = kind not in self._verdicts
        if is_new:
            ways = slicings(self._model, self._trace, self._patterns, block, columns, parameters)
            sections, fault = self._first_that_passes(block, ways, columns)
            relative = {name.removeprefix(block.home): one for name, one in sections.items()}
            self._verdicts[kind] = relative, fault
        relative, fault = self._verdicts[kind]
        return {block.home + name: one for name, one in relative.items()}, fault, is_new

    def _first_that_passes(
        self, block: ParallelBlock, ways: dict[str, list[Sections | None]], columns: list[str]
    ) -> tuple[dict[str, Sections], str | None]:
        check, first_fault = SplitCheck(self._model, self._trace, block), None
        for choice in islice(product(*ways.values()), _MOST_TRIES):
            sections = _chosen(ways, choice)
            if not sections.keys().isdisjoint(columns):
                fault = check.fault(sections, min(2, sections[block.row][0]["units"]))
                if fault is None:
                    return sections, first_fault
                first_fault = first_fault or fault
        return {}, first_fault or f"no linear layer ahead of {block.row} has outputs that line up with its inputs"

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


def _cuts(model: nn.Module, block: ParallelBlock, parameters: set[str]) -> dict[str, Cut]:
    cuts = {name: Cut(in_block=True) for name in parameters}
    for name, sections in block.sections.items():
        if name in parameters:
            cuts[name] = Cut(dim=0, sections=sections)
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


def _is_sealed(trace: Trace, entry: str, row: str, home: str) -> bool:
    """Whether all comes in by `entry`'s first argument, and all goes out through `row`."""
    if len(trace.calls.get(entry, ())) != 1:
        return False
    start, end, graph = trace.calls[entry][0], trace.calls[row][0].output, trace.graph
    others = [one for one in start.args if isinstance(one, Tensor)][1:]
    if start.input is None or start.input.grad_fn is None:
        return False
    fence = [start.input, trace.calls[home][0].input]
    fence_nodes = {one.grad_fn for one in fence if one is not None}
    inside = graph.nodes(end, fence)
    if is_inside(row, entry):
        bypassed = start.input.grad_fn in graph.edge(start.output, {start.input.grad_fn}, [end, *others])
    else:
        bypassed = bool(graph.edge(end, fence_nodes, [start.output]))
    return (
        not bypassed
        and graph.edge(end, fence_nodes) == {start.input.grad_fn}
        and all(is_inside(name, home) for name in graph.parameters(inside))
        and not any(one is start.input or one.grad_fn in inside for one in others)
        and graph.exits(inside) == {end.grad_fn}
    )
