"""All that mp splits: blocks, experts and the vocabulary."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from launcher.errors import Problem
from launcher.models.analysis.blocks import FoundBlock, find_blocks
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.split_check import ParallelBlock
from launcher.models.analysis.trace import Trace
from launcher.models.hooks import is_hooked
from launcher.models.layout import Cut, Section
from launcher.models.patterns import SPLIT_STYLES, PlanPatterns

# Grouped matmuls need rows that start at multiples of 16 bytes.
EXPERT_ALIGNMENT = 8
_ELEMENTWISE = ("Mul", "Div", "Add", "Tanh", "ToCopy", "Clone", "Alias", "View", "UnsafeView", "Slice", "Clamp")


@dataclass
class Splits:
    blocks: list[ParallelBlock] = field(default_factory=list)
    kinds: list[FoundBlock] = field(default_factory=list)
    """One block of each kind."""
    experts: list[str] = field(default_factory=list)
    vocabulary: bool = False
    cuts: dict[str, Cut] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    """What the plan asks for, and cannot have."""


def find_splits(model: Any, parts: Parts, trace: Trace, plan: PlanPatterns) -> Splits:
    splits, found = Splits(), find_blocks(model, parts, trace, plan)
    for one in found:
        splits.blocks.append(one.block)
        splits.kinds += [one] * one.is_first
        splits.cuts |= one.cuts(model)
    for name in parts.experts:
        experts = model.get_submodule(name)
        if (
            not plan.keeps_whole(name)
            and not any(map(is_hooked, experts.modules()))
            and (cuts := _expert_cuts(name, experts))
        ):
            splits.experts.append(name)
            splits.cuts |= cuts
    if cuts := _vocabulary_cuts(model, parts, trace, plan):
        splits.vocabulary = True
        splits.cuts |= cuts
    splits.problems = list(_unmet(plan, splits))[:3]
    return splits


def _unmet(plan: PlanPatterns, splits: Splits) -> Iterator[Problem]:
    rows = {block.row for block in splits.blocks}
    for name, style in plan.styles.items():
        is_split = "sections" in splits.cuts.get(f"{name}.weight", ())
        if style in SPLIT_STYLES and not (is_split and (style == "row") == (name in rows)):
            cause = f"{name} cannot be split as {style}: the code around it would not compute the same on slices"
            fix = "make it replicated; or, in attention, name model.plan.head_counts and head_widths"
            yield Problem("model.plan.styles", cause, fix)


def _expert_cuts(name: str, experts: Any) -> dict[str, Cut] | None:
    shapes = {key: parameter.shape for key, parameter in experts.named_parameters()}
    if set(shapes) != {"gate_up_proj", "down_proj"} or not experts.is_concatenated or experts.has_post_expert_norm:
        return None
    out_dim, in_dim = (2, 1) if experts.is_transposed else (1, 2)
    inner = shapes["down_proj"][in_dim]
    width = 1 if inner % EXPERT_ALIGNMENT else EXPERT_ALIGNMENT
    section = Section(units=inner // width, width=width)
    return {
        f"{name}.gate_up_proj": Cut(dim=out_dim, sections=[section, section]),
        f"{name}.down_proj": Cut(dim=in_dim, sections=[section]),
    }


def _vocabulary_cuts(model: Any, parts: Parts, trace: Trace, plan: PlanPatterns) -> dict[str, Cut] | None:
    names = (parts.embedding or "?", parts.head or "?")
    if any(len(trace.calls.get(name, ())) != 1 or plan.keeps_whole(name) for name in names):
        return None
    (embedding, head), graph = map(model.get_submodule, names), trace.graph
    calls = [trace.calls[name][0] for name in names]
    own = graph.nodes(calls[0].output) | graph.nodes(calls[1].output, [calls[1].input])
    afterwards = graph.nodes(trace.logits, [calls[1].output])
    if (
        not isinstance(embedding, nn.Embedding)
        or len(list(embedding.parameters())) != 1
        or embedding.max_norm is not None
        or type(head) is not nn.Linear
        or is_hooked(head)
        or calls[1].output.shape != trace.logits.shape
        # Nothing else uses their weights, and every word's logit is treated alike.
        or graph.exits(own) - {call.output.grad_fn for call in calls}
        or not all(node.name().startswith(_ELEMENTWISE) for node in afterwards)
        or (trace.logits != trace.logits.flatten()[0]).any()
    ):
        return None
    return {
        name: Cut(dim=0, sections=[Section(units=len(parameter), width=1)])
        for prefix, module in zip(names, (embedding, head), strict=True)
        for name, parameter in module.named_parameters(prefix)
    }
