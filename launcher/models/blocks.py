"""Where mp can cut a model: from a plan of name patterns and styles, checked against the model's trace."""

from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any

import yaml
from torch import nn
from transformers.pytorch_utils import Conv1D

from launcher.errors import Problem
from launcher.models.layout import Cut, Section
from launcher.models.parts import Parts, is_inside
from launcher.models.trace import AttentionCall, Trace

_COLUMN_STYLES = ("column", "qkv", "gate_up")
_STYLES = (*_COLUMN_STYLES, "row", "replicated")
_HF_STYLES = {
    "colwise": "column",
    "rowwise": "row",
    # These make a whole tensor again, which says that the code around them cannot work on a slice.
    "colwise_gather_output": "replicated",
    "rowwise_split_input": "replicated",
    "replicate": "replicated",
    "replicated_with_grad_allreduce": "replicated",
    "mla_kv_a_proj": "replicated",
    "embedding_rowwise": "replicated",
    "embedding_colwise": "replicated",
}
# Grouped matmuls need rows that start at multiples of 16 bytes.
EXPERT_ALIGNMENT = 8


@dataclass(frozen=True)
class Block:
    """A module whose output is a sum over its heads or its width, which `row` takes."""

    name: str
    row: str
    attention: str | None = None


@dataclass
class Splits:
    """All that mp splits."""

    blocks: list[Block] = field(default_factory=list)
    experts: list[str] = field(default_factory=list)
    vocabulary: bool = False
    cuts: dict[str, Cut] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def find_splits(model: Any, parts: Parts, trace: Trace) -> Splits:
    splits = Splits()
    members: dict[str, dict[str, str]] = defaultdict(dict)
    for name, style in _styles(model, parts, splits.problems).items():
        members[name.rpartition(".")[0]][name] = style
    for name, styles in members.items():
        rows = [member for member, style in styles.items() if style == "row"]
        attention = [module for module in trace.attention if is_inside(module, name)]
        if len(rows) == 1 and len(attention) <= 1 and len(styles) > 1:
            block = Block(name, rows[0], *attention)
            if _is_a_sum(block, styles, trace) and (cuts := _block_cuts(model, block, styles, trace)):
                splits.blocks.append(block)
                splits.cuts |= cuts
    for name in parts.experts:
        if cuts := _expert_cuts(name, model.get_submodule(name)):
            splits.experts.append(name)
            splits.cuts |= cuts
    if cuts := _vocabulary_cuts(model, parts, trace):
        splits.vocabulary = True
        splits.cuts |= cuts
    return splits


def _styles(model: Any, parts: Parts, problems: list[Problem]) -> dict[str, str]:
    """The style of each linear layer that the family's plan, or else the model's own, splits."""
    plan = {pattern: _HF_STYLES.get(style, style) for pattern, style in (model.config.base_model_tp_plan or {}).items()}
    own_plan = files("launcher.conf") / "plans" / f"{model.config.model_type}.yaml"
    if own_plan.is_file():
        plan |= yaml.safe_load(own_plan.read_text())
    styles = {}
    for name, module in model.named_modules():
        if type(module) in (nn.Linear, Conv1D) and any(is_inside(name, layer) for layer in parts.layers):
            for pattern, style in plan.items():
                if fnmatchcase(name, "*." + pattern):
                    styles[name] = style
    for style in sorted(set(styles.values()) - set(_STYLES)):
        cause = f"the plan of {model.config.model_type} models uses the unknown style {style!r}"
        problems.append(Problem("parallel.mp", cause, "use parallel.sharding or parallel.pp instead"))
    return {name: style for name, style in styles.items() if style in _STYLES and style != "replicated"}


def _is_a_sum(block: Block, styles: dict[str, str], trace: Trace) -> bool:
    """Whether all that enters the block comes by its first argument, and all that leaves it through `row`."""
    if any(len(trace.calls.get(name, ())) != 1 for name in (block.name, *styles)):
        return False
    whole, row = trace.calls[block.name][0], trace.calls[block.row][0]
    columns = [trace.calls[name][0].output for name in styles if name != block.row]
    return (
        not trace.sources(whole.output, until=[row.output])
        and all(is_inside(name, block.name) for name in trace.sources(row.output, until=[whole.input]))
        # Without a known attention call, nothing but the columns may feed the row: there may be heads in there.
        and (block.attention is not None or not trace.sources(row.input, until=columns))  # type: ignore[arg-type]
    )


def _block_cuts(model: Any, block: Block, styles: dict[str, str], trace: Trace) -> dict[str, Cut] | None:
    module = model.get_submodule(block.name)
    if block.attention is None and any(hasattr(module, name) for name in ("head_dim", "num_heads", "head_size")):
        return None
    cuts = {name: Cut(in_block=True) for name, _ in module.named_parameters(block.name)}
    inner = trace.calls[block.row][0].input.shape[-1]  # type: ignore[union-attr]
    for name, style in styles.items():
        linear = model.get_submodule(name)
        out_dim = 1 if isinstance(linear, Conv1D) else 0
        dim = 1 - out_dim if style == "row" else out_dim
        length = linear.weight.shape[dim]
        if block.attention is None:
            sections = [Section(units=inner, width=1)] * (2 if style == "gate_up" else 1)
        else:
            sections = _head_sections(name, style, length, trace.attention[block.attention], block, trace)
        if sum(section["units"] * section["width"] for section in sections) != length:
            return None
        cuts[f"{name}.weight"] = Cut(dim=dim, sections=sections)
        if linear.bias is not None:
            cuts[f"{name}.bias"] = Cut(first_rank_only=True) if style == "row" else Cut(dim=0, sections=sections)
    return cuts


def _head_sections(
    name: str, style: str, length: int, call: AttentionCall, block: Block, trace: Trace
) -> list[Section]:
    queries, keys = call.query.shape[1], call.key.shape[1]
    if style == "qkv":
        shared = [Section(units=keys, width=tensor.shape[-1], queries=queries) for tensor in (call.key, call.value)]
        return [Section(units=queries, width=call.query.shape[-1]), *shared]
    entry = [trace.calls[block.name][0].input]
    feeds_query, *feeds_shared = (
        f"{name}.weight" in trace.sources(tensor, entry) for tensor in (call.query, call.key, call.value)
    )
    if not any(feeds_shared):
        return [Section(units=queries, width=length // queries)]
    return [] if feeds_query and keys != queries else [Section(units=keys, width=length // keys, queries=queries)]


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


def _vocabulary_cuts(model: Any, parts: Parts, trace: Trace) -> dict[str, Cut] | None:
    if any(len(trace.calls.get(name or "?", ())) != 1 for name in (parts.embedding, parts.head)):
        return None
    embedding, head = model.get_submodule(parts.embedding), model.get_submodule(parts.head)
    logits = trace.calls[parts.head or ""][0].output
    if (
        not isinstance(embedding, nn.Embedding)
        or len(list(embedding.parameters())) != 1
        or type(head) is not nn.Linear
        or logits.shape != trace.logits.shape
        or trace.sources(trace.logits, until=[logits])
    ):
        return None
    return {
        name: Cut(dim=0, sections=[Section(units=len(parameter), width=1)])
        for prefix, module in ((parts.embedding, embedding), (parts.head, head))
        for name, parameter in module.named_parameters(prefix or "")
    }
