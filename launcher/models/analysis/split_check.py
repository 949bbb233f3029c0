"""Trying a way to split a block: each rank's slices, run alone, must give that rank's part of what the whole gives."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.models.analysis.low_rank_probe import agree, made_up_weights, noise, probing
from launcher.models.analysis.trace import Trace
from launcher.models.heads import keep_heads
from launcher.models.hooks import map_input, map_output
from launcher.shards.heads import Section, share_of_sections
from launcher.shards.model_plan import ParallelBlock

Sections = list[Section]


class SplitCheck:
    def __init__(self, model: nn.Module, trace: Trace, block: ParallelBlock) -> None:
        self._block, self._home = block, model.get_submodule(block.home)
        self._call, self._row_call = trace.calls[block.home][0], trace.calls[block.row][0]
        self._weights = made_up_weights(self._home)
        self._whole: tuple[Tensor, Tensor] | None = None

    def fault(self, sections: dict[str, Sections], ranks: int) -> str | None:
        """What goes wrong on `ranks` ranks, if anything. `sections` are as in a `ParallelBlock`."""
        try:
            self._whole = whole_input, whole_output = self._whole or self._run({}, 0, 1)
            for rank in range(ranks):
                row_input, output = self._run(sections, rank, ranks)
                expected = _part(sections[self._block.row], rank, ranks, -1, whole_input)
                if not (agree(row_input, expected) and agree(output, whole_output)):
                    return "on a rank's slices its code gives other values than that rank's part of the whole"
        except Exception as error:  # Most code that cannot work on a slice fails on its shape.
            where = "on a rank's slices" if self._whole else "with made-up weights on a CPU"
            return f"{where} its code raises {type(error).__name__}: {' '.join(str(error).split())}"
        return None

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
            keep_heads(home.get_submodule(local(block.attention)), block.heads, rank, ranks)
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
    spans = share_of_sections(sections, ranks, rank).spans
    return torch.cat([tensor.narrow(dim, span.start, len(span)) for span in spans], dim)
