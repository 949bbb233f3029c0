"""Finding groups of heads that share nothing, in a block whose make is not known: a gated delta net, a Mamba mixer.

A backward pass from the first group's part of the row's input reaches just that group's slices of every tensor. Where
those lie says how the tensor is sectioned, however its code has fused or interleaved it.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, groupby, islice

import torch
from torch import Tensor, nn

from launcher.models.analysis.low_rank_probe import noise
from launcher.models.analysis.split_check import Sections, SplitCheck, sliced_dim
from launcher.models.patterns import LINEAR
from launcher.shards.heads import Section
from launcher.shards.model_plan import HeadGroups, ParallelBlock, is_inside

# Only the order of the tries depends on these names.
_LIKELY_TO_FOLLOW = re.compile(
    r"(^|[._])(n_?head|heads|groups|channels)$|(^|\.)((key|value|conv|qkv|inner)_dim|(intermediate|projection)_size|d_inner)$"
)
_MOST_TRIES = 48


def grouped_blocks(
    home: nn.Module, check: SplitCheck, block: ParallelBlock, columns: list[str], parameters: set[str]
) -> Iterator[ParallelBlock]:
    """The ways to split `block` by groups, the finest first. `columns` are those that may be split."""
    try:
        row_input, tensors = check.with_gradients(columns, parameters)
        # What no group reaches in a few tokens, such as the weights for later ones, is shared as well.
        by_any = _reached(row_input, tensors, columns)
    except Exception:  # The check reports code that does not run on made-up weights.
        return
    most = width = row_input.shape[-1]
    for count in sorted({n for n in (width, *_numbers(home).values()) if n > 1 and width % n == 0}, reverse=True):
        if count > most:
            continue
        by_first = _reached(row_input[..., : width // count], tensors, columns)
        own = {name: reached for name, reached in by_first.items() if reached != by_any[name]}
        # A larger group reaches at least as much.
        most = min((len(reached) // sum(reached) for reached in own.values() if any(reached)), default=most)
        if not (sections := _sections(own, count)).keys().isdisjoint(columns):
            sections = {block.row: [Section(units=count, width=width // count)], **sections}
            sliced = [name.removeprefix(f"{block.home}.") for name in sections]
            for attributes in islice(_attributes(home, sliced, count), _MOST_TRIES):
                yield replace(block, heads=None, sections=sections, groups=HeadGroups(count, attributes))


def _reached(result: Tensor, tensors: dict[str, Tensor], columns: list[str]) -> dict[str, list[bool]]:
    """For each slice of each tensor, whether `result` depends on it."""
    grads = torch.autograd.grad(result, list(tensors.values()), noise(*result.shape), True, materialize_grads=True)
    along = (
        grad.movedim(-1 if name in columns else sliced_dim(grad), 0) for name, grad in zip(tensors, grads, strict=True)
    )
    return {name: grad.reshape(len(grad), -1).any(dim=1).tolist() for name, grad in zip(tensors, along, strict=True)}


def _sections(by_first: dict[str, list[bool]], count: int) -> dict[str, Sections]:
    """From the first group's slices of each tensor. Nothing, if one is not laid out in `count` such groups."""
    found = {}
    for name, reached in by_first.items():
        widths = [len(list(run)) for is_reached, run in groupby(reached) if is_reached]
        if reached != [index < width for width in widths for index in range(count * width)]:
            return {}
        found[name] = [Section(units=count, width=width) for width in widths]
    return found


def _attributes(home: nn.Module, sliced: list[str], count: int) -> Iterator[dict[str, int]]:
    """Sets of attributes that might follow the number of groups: the likeliest, then those that differ least."""
    each = {name: value // count for name, value in _numbers(home).items() if value and value % count == 0}
    for path, module in home.named_modules():
        # A part whose weights all stay whole, such as an indexer, keeps its own heads.
        if path and list(module.parameters()) and not any(is_inside(name, path) for name in sliced):
            each = {name: value for name, value in each.items() if not is_inside(name, path)}
    named = {name for name in each if _LIKELY_TO_FOLLOW.search(name)}
    likely = {name for name in named if not name.startswith("config.")}
    doubtful = [name for name in each if name in named or not name.startswith("config.")]
    for changes in range(3):
        for changed in combinations(sorted(doubtful, key=lambda name: name not in named - likely), changes):
            yield {name: each[name] for name in sorted(likely.symmetric_difference(changed))}


def _numbers(home: nn.Module) -> dict[str, int]:
    """The whole numbers that the block's code can read, by their path from `home`."""
    holders: dict[str, object] = {name: part for name, part in home.named_modules() if type(part) not in LINEAR}
    if hasattr(home, "config"):
        holders["config"] = home.config
    return {
        f"{path}.{key}".lstrip("."): value
        for path, holder in holders.items()
        for key, value in getattr(holder, "__dict__", {}).items()
        if type(value) is int and key != "layer_idx"
    }
