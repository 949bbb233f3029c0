"""Padding, cropping and interpolation, after which the ranks share the new width evenly again."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .halos import columns, gather, on_window, overlap
from .strips import Strip, require, require_last, rule

# No mode reads further than half of this from the nearest column.
_TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 3, "bilinear": 3, "trilinear": 3, "bicubic": 5}
# Beyond this, fp32 cannot tell a column's position well enough.
_WIDEST = 2**22


@rule("pad", [nn.functional])
def _pad(func: Any, input: Strip, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    require_last(func, input)
    before, after, *others = pad
    ranks, width = input.ranks, input.width + before + after
    if width < ranks.count:
        return func(gather(input), pad, mode, value)
    spans = [range(span.start - before, span.stop - before) for span in ranks.spans(width)]
    if mode == "constant":
        local = on_window(input, spans, torch.clone, value or 0)
    else:
        require(min(before, after) >= 0, func, f"by a negative amount in the mode {mode}")
        first, last = (
            _beyond(input, spans, end, mode) for end in (range(-before, 0), range(input.width, width - before))
        )
        local = torch.cat([first, columns(input, spans), last], -1)
    return input.like(func(local, [0, 0, *others], mode, value) if any(others) else local, width=width)


def _beyond(input: Strip, spans: list[range], end: range, mode: str) -> Tensor:
    """This rank's part of the padding at one end, whose columns are numbered `end`."""
    parts, edge = [overlap(span, end) for span in spans], 0 if end.start < 0 else input.width - 1
    if mode == "circular":
        shift = input.width if end.start < 0 else -input.width
        return columns(input, [range(part.start + shift, part.stop + shift) for part in parts])
    if mode == "reflect":
        return columns(input, [range(2 * edge - part.stop + 1, 2 * edge - part.start + 1) for part in parts]).flip(-1)
    column = columns(input, [range(edge, edge + min(1, len(part))) for part in parts])
    return column.expand(*column.shape[:-1], len(parts[input.ranks.index]))


def crop(func: Any, input: Strip, kept: range) -> Strip:
    if kept == range(input.width):
        return input
    require(kept.step == 1, func, "with a step along the split dim")
    require(len(kept) >= input.ranks.count, func, "of fewer columns than there are ranks")
    wanted = [kept[span.start : span.stop] for span in input.ranks.spans(len(kept))]
    result = input.like(columns(input, wanted), width=len(kept))
    input.ranks.copied.update([input.untyped_storage(), result.untyped_storage()])
    return result


@rule("interpolate", [nn.functional])
def _interpolate(
    func: Any,
    input: Strip,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Along the cut first, and then along the other dims, which gives the same for all these modes."""
    require_last(func, input)
    require(mode in _TAPS and not antialias, func, "with antialias" if antialias else f"in the mode {mode}")
    require(input.width <= _WIDEST, func, f"of more than {_WIDEST:,} columns")
    dims, ranks = input.ndim - 2, input.ranks
    key, given = ("scale_factor", scale_factor) if size is None else ("size", size)
    *others, last = given if isinstance(given, list | tuple) else [given] * dims
    options = {"mode": mode, "align_corners": align_corners, "recompute_scale_factor": recompute_scale_factor}
    sources, weights = _taps(input.width, dims, **options, **{key: (*[1] * len(others), last)})
    if (width := sources.shape[1]) < ranks.count:
        return func(gather(input), **options, **{key: given})
    spans = [slice(span.start, span.stop) for span in ranks.spans(width)]
    wanted = [range(sources[:, span].min(), sources[:, span].max() + 1) for span in spans]
    window, mine = columns(input, wanted), spans[ranks.index]
    indices = torch.from_numpy(sources[:, mine] - wanted[ranks.index].start).to(input.device, non_blocking=True)
    if len(indices) == 1:
        local = window.index_select(-1, indices[0])
    else:
        shares = torch.from_numpy(weights[:, mine]).to(input.device, non_blocking=True)
        terms = (window.index_select(-1, index) * share for index, share in zip(indices, shares, strict=True))
        local = sum(terms, next(terms)).to(input.dtype)
    if others:
        local = func(local, **options, **{key: (*others, 1 if size is None else local.shape[-1])})
    return input.like(local, width=width)


@lru_cache(maxsize=64)
def _taps(width: int, dims: int, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    """[taps, new width] twice: the columns that each new one is made of, and their weights.

    torch's own kernel is asked, so that every position is rounded as it is in one process. The ramp tells which column
    is nearest. Of the columns near it, only one has each remainder, so a comb for each remainder tells their weights.
    """
    taps, ramp = _TAPS[options["mode"]], np.arange(width)
    probes = torch.from_numpy(np.stack([ramp, *(ramp % taps == tap for tap in range(taps))]).astype(np.float32))
    answers = nn.functional.interpolate(probes.view(1, -1, *[1] * (dims - 1), width), **options)
    positions, *weights = answers.view(1 + taps, -1).numpy()
    first = positions.round().astype(np.int64) - taps // 2
    sources = first + (np.arange(taps)[:, None] - first) % taps
    return sources.clip(0, width - 1), np.stack(weights)
