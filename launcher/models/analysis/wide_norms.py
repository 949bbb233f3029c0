"""Finding the RMS norms in a block that reach over all its heads, or all its width."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from launcher.models.analysis.low_rank_probe import agree, made_up_weights, noise, probing
from launcher.models.analysis.trace import Trace
from launcher.models.patterns import LINEAR
from launcher.shards.model_plan import ParallelBlock, SplitNorm


class WideNorms:
    def __init__(self, model: nn.Module, trace: Trace, block: ParallelBlock, columns: list[str]) -> None:
        self._home, self._found = model.get_submodule(block.home), []
        calls, row_input = trace.calls, trace.calls[block.row][0].input
        ahead_of_row = trace.graph.nodes(row_input, [calls[name][0].output for name in columns])  # type: ignore[arg-type]
        column_ends = {calls[name][0].output.grad_fn for name in columns}
        for name, module in self._home.named_modules():
            call, *again = calls.get(f"{block.home}.{name}", [None])
            if call is None or again or call.kwargs or len(call.args) != 1 or call.made_by not in ahead_of_row:
                continue
            if isinstance(module, LINEAR) or not trace.graph.edge(call.input, column_ends):
                continue
            width = call.args[0].shape[-1]
            # It is sliced as the column is whose output it gets, or else as the row's input is.
            source = next((one for one in columns if calls[one][0].handed_on(call.args[0])), block.row)
            if (source != block.row or width == row_input.shape[-1]) and (eps := _rms_epsilon(module, width)):  # type: ignore[union-attr]
                self._found.append((name, eps, source))

    def added_to(self, block: ParallelBlock) -> ParallelBlock | None:
        """None if the block's slicing reaches none of them."""
        norms = [SplitNorm(name, eps, block.sections[to]) for name, eps, to in self._found if to in block.sections]
        sections = {
            f"{block.home}.{name}": norm.sections
            for norm in norms
            for name, _ in self._home.get_submodule(norm.name).named_parameters(norm.name)
        }
        return replace(block, norms=norms, sections=block.sections | sections) if norms else None


def _rms_epsilon(module: Any, width: int) -> float | None:
    """The attribute that the module adds to the mean square, if it is such a norm."""
    weights, hidden = made_up_weights(module), noise(1, 3, width)
    mean_square = hidden.square().mean(dim=-1, keepdim=True)
    for eps in (value for value in vars(module).values() if isinstance(value, float) and 0 < value < 1):
        try:
            with probing(module):
                large, small = (torch.func.functional_call(module, weights, hidden * size) for size in (1, eps**0.5))
            if agree(small, large * ((mean_square + eps) / (mean_square + 1)).sqrt()):
                return eps
        except Exception:  # It is no norm of one tensor.
            break
    return None
