"""An RMS norm over a width that ranks have split, such as OLMo 2's over all heads.

The model's own module norms a rank's slice, and its result is rescaled from the slice's mean square to that of the
whole. One number a token travels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from launcher.shards.heads import share_of_sections, total_width
from launcher.shards.model_plan import SplitNorm


def split_norm(home: nn.Module, norm: SplitNorm, rank: int, ranks: int, add_up: Callable[[Tensor], Tensor]) -> None:
    """`add_up` gives the sum over the ranks of a tensor with a number for each token."""
    share = share_of_sections(norm.sections, ranks, rank)
    width = total_width(norm.sections)
    # A key/value head that several ranks hold counts once.
    borrowed, start = [], 0
    for span in share.spans:
        if span in share.borrowed:
            borrowed.append((start, len(span)))
        start += len(span)

    def rescale(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        (hidden,) = args
        own = local = sum_of_squares(hidden)
        for first, length in borrowed:
            own = own - sum_of_squares(hidden.narrow(-1, first, length))
        ratio = (local / hidden.shape[-1] + norm.eps) / (add_up(own) / width + norm.eps)
        return (output * ratio.sqrt()).to(output.dtype)

    home.get_submodule(norm.name).register_forward_hook(rescale)


def sum_of_squares(hidden: Tensor) -> Tensor:
    """[..., width] -> [..., 1], in fp32 with no fp32 copy kept for the backward pass."""
    return torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32).square()
