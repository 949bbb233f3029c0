"""Trying a way to split a block: each rank's slices, run alone, must give that rank's part of what the whole gives."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.models.analysis.low_rank_probe import agree, made_up_weights, noise, probing
from launcher.models.analysis.trace import Trace
from launcher.models.heads import Heads
from launcher.models.hooks import map_input, map_output
from launcher.models.layout import Cut, Section, cut_by_mp
from launcher.shards import Shard
from launcher.topology import Degrees

Sections = list[Section]


@dataclass(frozen=True)
class ParallelBlock:
    """From the first argument of the module `name` to the result of `row`, which sums over heads or over a width."""

    name: str
    row: str
    home: str
    """The smallest module that holds both."""
    attention: str | None = None
    heads: Heads | None = None


class SplitCheck:
    def __init__(self, model: nn.Module, trace: Trace, block: ParallelBlock) -> None:
        self._block, self._home = block, model.get_submodule(block.home)
        self._call, self._row_call = trace.calls[block.home][0], trace.calls[block.row][0]
        self._weights = made_up_weights(self._home)
        self._whole: tuple[Tensor, Tensor] | None = None

    def passes(self, sections: dict[str, Sections], ranks: int) -> bool:
        """`sections` has the row's input, the outputs of the split columns, and per-head weights."""
        try:
            self._whole = whole_input, whole_output = self._whole or self._run({}, 0, 1)
            for rank in range(ranks):
                row_input, output = self._run(sections, rank, ranks)
                expected = _part(sections[self._block.row], rank, ranks, -1, whole_input)
                if not (agree(row_input, expected) and agree(output, whole_output)):
                    return False
        except Exception:  # Most code that cannot work on a slice fails on its shape.
            return False
        return True

    def _run(self, sections: dict[str, Sections], rank: int, ranks: int) -> tuple[Tensor, Tensor]:
        block, call, weights = self._block, self._call, dict(self._weights)
        # Configs and meta tensors are shared with the original: neither is changed in place.
        shared = [*self._home.parameters(), *(getattr(part, "config", None) for part in self._home.modules())]
        home = copy.deepcopy(self._home, {id(thing): thing for thing in shared})

        def local(name: str) -> str:
            return name.removeprefix(block.home).removeprefix(".")

        for name, its_sections in sections.items():
            if local(name) in weights:
                weights[local(name)] = _part(its_sections, rank, ranks, 0, weights[local(name)])
            elif name != block.row:
                map_output(home.get_submodule(local(name)), partial(_part, its_sections, rank, ranks, -1))
        if block.attention and block.heads and sections:
            block.heads.keep_share(home.get_submodule(local(block.attention)), rank, ranks)
        seen: list[Tensor] = []

        def row(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return noise(*self._row_call.output.shape)

        home.get_submodule(local(block.row)).forward = row
        map_input(home, lambda hidden: noise(*hidden.shape, key="input"))
        kwargs: dict[str, Any] = {key: copy.copy(one) if type(one) is dict else one for key, one in call.kwargs.items()}
        with probing(home):
            result = torch.func.functional_call(home, weights, call.args[: len(call.args) - len(kwargs)], kwargs)
        return seen[0], result if isinstance(result, Tensor) else result[0]


def _part(sections: Sections, rank: int, ranks: int, dim: int, tensor: Tensor) -> Tensor:
    whole = Shard.whole("", [tensor.shape[dim]])
    shard = cut_by_mp(whole, Cut(dim=0, sections=sections), Degrees(mp=ranks), rank, False)
    assert shard
    return torch.cat([tensor.narrow(dim, piece.box.offset[0], piece.box.size[0]) for piece in shard.pieces], dim)
