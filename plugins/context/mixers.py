"""Layers that mix tokens in a way of their own, on rows that sep and cp have split.

The ranks gather the mixer's input, and each runs some of its heads on whole rows. A reduce-scatter adds their results
up and leaves each its own tokens. Where the heads cannot be shared out, each rank runs all of them, and does so again
in the backward pass, so that it keeps nothing of the whole row.

Unlike passing a state from rank to rank, this needs no knowledge of the recurrence, and suits cp, which gives each rank
an early and a late part of the row.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher import Job
from launcher.toolkit import Mixer
from launcher.toolkit.runtime import Groups, Tape, by_key, call_with, recomputed, regions, value_at, with_value

from .cuts import shares_heads
from .heads import MixerShare


def give_whole_rows(job: Job, mixer: Mixer) -> None:
    module = job.model.get_submodule(mixer.name)
    degrees, at = job.groups.degrees, job.groups.at
    share = None
    if shares_heads(mixer, job.blueprint.plan, degrees):
        share = MixerShare(job, mixer, at["cp"] * degrees.sep + at["sep"], degrees.cp * degrees.sep)
    forward = partial(_on_whole_rows, WholeRowExchange(job.groups), share, mixer, module.forward)
    is_recomputed = mixer.layer in job.recomputed and job.config.train.recompute != "selective"
    if share is None and not is_recomputed:
        forward = partial(recomputed, job.task, partial(Tape, selective=False, compiled=False), forward)
    module.forward = torch.compiler.disable(forward)


class WholeRowExchange:
    """Between a rank's tokens and whole rows. sep splits what cp's zigzag has left a rank."""

    def __init__(self, groups: Groups) -> None:
        self._groups = [groups[axis] for axis in ("sep", "cp") if groups.degrees.size(axis) > 1]
        cp = groups.degrees.cp
        self._gathered = [chunk for rank in range(cp) for chunk in (rank, 2 * cp - 1 - rank)] if cp > 1 else [0]
        """The chunks of a row, in the order in which a gather brings them."""

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        for group in self._groups:
            tensor = regions.gather_from_sequence_region(tensor, group, dim)
        return _reordered(tensor, dim, [self._gathered.index(chunk) for chunk in sorted(self._gathered)])

    def reduce_scatter(self, tensor: Tensor, dim: int) -> Tensor:
        tensor = _reordered(tensor, dim, self._gathered)
        for group in reversed(self._groups):
            tensor = regions.reduce_scatter_to_sequence_region(tensor, group, dim)
        return tensor

    def own_tokens(self, tensor: Tensor, dim: int) -> Tensor:
        tensor = _reordered(tensor, dim, self._gathered)
        for group in reversed(self._groups):
            tensor = regions.local_chunk(tensor, group, dim)
        # A view would keep the whole row alive.
        return tensor.clone(memory_format=torch.contiguous_format)


def _on_whole_rows(
    exchange: WholeRowExchange,
    share: MixerShare | None,
    mixer: Mixer,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    arguments = by_key(args, kwargs)
    for path, dim in mixer.by_token:
        arguments = with_value(arguments, path, exchange.gather(value_at(arguments, path), dim))
    with share.sliced() if share else nullcontext():
        result = call_with(forward, arguments)
    for index, (path, dim) in enumerate(mixer.results):
        if (tensor := value_at(result, path)) is not None:
            # The hidden state comes first. What follows, such as a choice of tokens, is the same on all ranks.
            take = exchange.reduce_scatter if share and index == 0 else exchange.own_tokens
            result = with_value(result, path, take(tensor, dim))
    return result


def _reordered(tensor: Tensor, dim: int, order: list[int]) -> Tensor:
    chunks = tensor.chunk(len(order), dim)
    return torch.cat([chunks[index] for index in order], dim) if len(order) > 1 else tensor
