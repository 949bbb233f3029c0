"""Dropless dispatch: every choice of every token reaches its expert, however uneven the load.

Tokens are sorted by expert once on their way out, and put back once on their way home. No backward pass sorts or
scatters: each permutation comes with its inverse, and is undone by a gather.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.toolkit.runtime import choice, collectives, first_choice, regions

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(tokens [T, width], chosen experts [T, k], their weights [T, k]) -> [T, width]"""
LocalExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(tokens in the order of their experts [T, width], each one's expert [T], each expert's count) -> [T, width]"""
Compute = Callable[[Tensor, Tensor], Tensor]
"""`compute`, with its experts given."""

# Compiled code that is to take any number of tokens must not meet 0 or 1.
_FEWEST_TOKENS = 2


def dispatch(
    run: Compute,
    shares: Sequence[range],
    group: ProcessGroup,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    choices = first_choice(top_k_index).flatten()
    order = choices.argsort(stable=True)
    inverse = _inverse(order)
    leaving = choices.new_zeros(shares[-1].stop).scatter_add_(0, choices, torch.ones_like(choices))
    # [T, width] -> [T * k, width]
    outgoing = _Permute.apply(hidden_states, order, inverse, top_k_index.shape[-1])
    returned = _Permute.apply(_visit(run, shares, group, outgoing, leaving), inverse, order, 1)
    weighted = returned.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(dim=1).to(hidden_states.dtype)


def compute(experts: LocalExperts, tokens: Tensor, counts: Tensor) -> Tensor:
    """Run tokens that came in runs of `counts` [ranks, local experts]. A grouped matmul needs one run an expert."""
    ranks, mine = counts.shape
    ids = torch.arange(mine, device=tokens.device).repeat(ranks)
    ids = ids.repeat_interleave(counts.flatten(), output_size=tokens.shape[0])
    if mine == 1:
        return experts(tokens, ids, counts.sum(dim=0))
    # An all-to-all delivers tokens by sender. Regrouping them costs less than one all-to-all for each expert would.
    ids, order = ids.sort(stable=True)
    inverse = _inverse(order)
    return _Permute.apply(experts(_Permute.apply(tokens, order, inverse, 1), ids, counts.sum(dim=0)), inverse, order, 1)


# The number of tokens that arrive changes with every call. `run` is compiled on its own, for any number.
@torch.compiler.disable
def _visit(run: Compute, shares: Sequence[range], group: ProcessGroup, outgoing: Tensor, leaving: Tensor) -> Tensor:
    ranks, mine = group.size(), len(shares[group.rank()])

    def trade_counts() -> list[Tensor]:
        arriving = collectives.all_to_all(leaving, group, [len(share) for share in shares], [mine] * ranks)
        # The layer's one wait for the device: an all-to-all takes its sizes from the host.
        return [arriving.view(ranks, mine), torch.cat([leaving, arriving]).cpu()]

    arriving, on_host = choice(trade_counts)
    counts = on_host.numpy()
    send = [int(counts[share.start : share.stop].sum()) for share in shares]
    receive = counts[len(leaving) :].reshape(ranks, mine).sum(axis=1).tolist()

    # [T * k, width] -> [the choices of this rank's experts, width], and back.
    tokens = regions.all_to_all(outgoing, group, send, receive)
    if len(tokens) >= _FEWEST_TOKENS:
        return regions.all_to_all(run(tokens, arriving), group, receive, send)
    # A rank with no tokens must still take part in the backward pass, and make gradients of zero.
    missing = _FEWEST_TOKENS - len(tokens)
    arriving = arriving.clone()
    arriving[-1, -1] += missing
    results = run(torch.nn.functional.pad(tokens, (0, 0, 0, missing)), arriving)
    return regions.all_to_all(results[: len(tokens)], group, receive, send)


def dispatch_own_tokens(
    group: ProcessGroup, experts: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """For tokens that all ranks of the group hold: each dispatches its part, and all get the whole result."""
    part = experts(
        regions.scatter_to_region(hidden_states, group, 0),
        regions.local_chunk(top_k_index, group, 0),
        regions.scatter_to_region(top_k_weights, group, 0),
    )
    return regions.gather_from_region(part, group, 0)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))


class _Permute(torch.autograd.Function):
    """Each row `copies` times, in the given order."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return rows.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(dim=1), None, None, None
