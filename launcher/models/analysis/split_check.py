"""Trying a way to split a block: each rank's slices, run alone, must give that rank's part of what the whole gives."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from launcher.compat.torch import copy_model
from launcher.models.analysis.low_rank_probe import agree, made_up_weights, noise, probing
from launcher.models.analysis.shared_keys import lent_and_borrowed, map_tensors
from launcher.models.analysis.trace import Trace
from launcher.models.heads import keep_share
from launcher.models.hooks import map_input, map_output
from launcher.models.patterns import LINEAR
from launcher.models.split_norms import split_norm, sum_of_squares
from launcher.shards.heads import Section, share_of_sections
from launcher.shards.model_plan import ParallelBlock

Sections = list[Section]


class SplitCheck:
    def __init__(self, model: nn.Module, trace: Trace, block: ParallelBlock) -> None:
        self._block, self._home = block, model.get_submodule(block.home)
        self._call, self._row_call = trace.calls[block.home][0], trace.calls[block.row][0]
        self._weights = made_up_weights(self._home)
        for name, weight in self._home.named_parameters():
            # A slice of a convolution's channels must differ from the next one.
            if self._is_sliced_itself(name) and self._weights[name].stride(0) == 0:
                column = noise(len(weight), *[1] * (weight.ndim - 1), key=name) / weight.shape[-1] ** 0.5
                self._weights[name] = (1 + column / 4 if weight.ndim == 1 else column).expand(weight.shape)
        self._whole: tuple[Tensor, Tensor] | None = None
        _, self._borrowed = lent_and_borrowed(trace, block.attention)

    def fault(self, block: ParallelBlock, ranks: int) -> str | None:
        """What goes wrong on `ranks` ranks, if anything, when the block is sliced as `block` says."""
        try:
            self._whole = whole_input, whole_output = self._whole or self._run(self._copy(), self._weights)
            for rank in range(ranks):
                row_input, output = self._run_share(block, rank, ranks)
                expected = _part(block.sections[block.row], rank, ranks, -1, whole_input)
                if not (agree(row_input, expected) and agree(output, whole_output)):
                    return "on a rank's slices its code gives other values than that rank's part of the whole"
        except Exception as error:  # Most code that cannot work on a slice fails on its shape.
            where = "on a rank's slices" if self._whole else "with made-up weights on a CPU"
            return f"{where} its code raises {type(error).__name__}: {' '.join(str(error).split())}"
        return None

    def with_gradients(self, columns: list[str], parameters: set[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """The row's input, and what it can be differentiated by: the columns' outputs and the other weights."""
        home, weights, tensors = self._copy(), dict(self._weights), {}

        def start_at(name: str, output: Tensor) -> Tensor:
            tensors[name] = output.detach().requires_grad_()
            return tensors[name].clone()

        for name in columns:
            map_output(home.get_submodule(self._local(name)), partial(start_at, name))
        for name in sorted(parameters):
            if self._is_sliced_itself(local := self._local(name)):
                tensors[name] = weights[local] = weights[local].detach().requires_grad_()
        return self._run(home, weights, with_gradients=True)[0], tensors

    def _is_sliced_itself(self, weight: str) -> bool:
        """Of a plain linear layer, the check slices the output instead."""
        module = self._home.get_submodule(weight.rpartition(".")[0])
        is_linear = type(module) in LINEAR or f"{self._block.home}.{weight}".startswith(f"{self._block.row}.")
        return not is_linear and self._weights[weight].ndim > 0

    def _local(self, name: str) -> str:
        return name.removeprefix(self._block.home).removeprefix(".")

    def _copy(self) -> nn.Module:
        # Configs and meta tensors are shared with the original: neither is changed in place.
        shared = [*self._home.parameters(), *(getattr(part, "config", None) for part in self._home.modules())]
        return copy_model(self._home, {id(thing): thing for thing in shared})

    def _run_share(self, block: ParallelBlock, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
        home, weights = self._copy(), dict(self._weights)
        for name, sections in block.sections.items():
            if (local := self._local(name)) in weights:
                weights[local] = _part(sections, rank, ranks, sliced_dim(weights[local]), weights[local])
            elif name != block.row:
                map_output(home.get_submodule(local), partial(_part, sections, rank, ranks, -1))
        keep_share(home, block, rank, ranks)
        for norm in block.norms:
            split_norm(home, norm, rank, ranks, partial(lambda whole, _: whole, self._squares_into(norm.name)))
        if not (self._borrowed and block.heads):
            return self._run(home, weights)
        keys = [Section(units=block.heads.keys, width=1, queries=block.heads.queries)]
        return self._run(home, weights, share_of_keys=partial(_part, keys, rank, ranks, 1))

    def _squares_into(self, norm: str) -> Tensor:
        """The sum of the squares of each token's input to a norm, in the whole block."""
        home, sums = self._copy(), []
        home.get_submodule(norm).register_forward_pre_hook(lambda _, args: sums.append(sum_of_squares(*args)))
        self._run(home, self._weights)
        return sums[0]

    def _run(
        self,
        home: nn.Module,
        weights: dict[str, Tensor],
        with_gradients: bool = False,
        share_of_keys: Callable[[Tensor], Tensor] = torch.clone,
    ) -> tuple[Tensor, Tensor]:
        call, seen = self._call, []

        def row(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return noise(*self._row_call.output.shape)

        home.get_submodule(self._local(self._block.row)).forward = row
        map_input(home, lambda hidden: noise(*hidden.shape, key="input"))
        made_up = {id(one): share_of_keys(noise(*one.shape, key=at)) for at, one in enumerate(self._borrowed)}
        given = call.args[: len(call.args) - len(call.kwargs)], call.kwargs
        args, kwargs = map_tensors(lambda tensor: made_up.get(id(tensor), tensor), given)
        with probing(home), torch.set_grad_enabled(with_gradients):
            result = torch.func.functional_call(home, weights, args, kwargs)
        return seen[0], result if isinstance(result, Tensor) else result[0]


def sliced_dim(weight: Tensor) -> int:
    """For a weight that is not a linear layer's. Dims of one ahead of it are only there to be broadcast."""
    return next((dim for dim, length in enumerate(weight.shape) if length > 1), 0)


def _part(sections: Sections, rank: int, ranks: int, dim: int, tensor: Tensor) -> Tensor:
    spans = share_of_sections(sections, ranks, rank).spans
    return torch.cat([tensor.narrow(dim, span.start, len(span)) for span in spans], dim)
