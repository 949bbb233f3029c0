"""Dropless dispatch: every choice of every token reaches its expert, however uneven the load."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.comm import collectives
from launcher.comm.differentiable import all_to_all, join, own_part, split

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(tokens [T, width], chosen experts [T, k], their weights [T, k]) -> [T, width]"""


def dispatch(
    local_experts: Experts,
    shares: Sequence[range],
    group: ProcessGroup,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    ranks, mine, choices = group.size(), len(shares[group.rank()]), top_k_index.flatten()
    order = choices.argsort(stable=True)
    leaving = choices.new_zeros(shares[-1].stop).scatter_add_(0, choices, torch.ones_like(choices))
    arriving = collectives.all_to_all(leaving, group, [len(share) for share in shares], [mine] * ranks)
    # The layer's one wait for the device: an all-to-all takes its sizes from the host.
    counts = torch.cat([leaving, arriving]).cpu()
    send = [int(counts[share.start : share.stop].sum()) for share in shares]
    receive = counts[len(leaving) :].view(ranks, mine).sum(dim=1).tolist()

    tokens = all_to_all(hidden_states[order // top_k_index.shape[-1]], group, send, receive)
    experts = (
        torch.arange(mine, device=tokens.device).repeat(ranks).repeat_interleave(arriving, output_size=len(tokens))
    )
    if not len(tokens):
        # A rank with no tokens must still take part in the backward pass, and make gradients of zero.
        tokens, experts = torch.nn.functional.pad(tokens, (0, 0, 0, 1)), experts.new_zeros(1)
    results = local_experts(tokens, experts[:, None], tokens.new_ones(len(tokens), 1))[: sum(receive)]

    returned = all_to_all(results, group, receive, send)[order.argsort()].unflatten(0, top_k_index.shape)
    return (returned * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)


def once_among(
    group: ProcessGroup, experts: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """For tokens that all ranks of the group hold: each dispatches its part, and all get the whole result."""
    part = experts(split(hidden_states, group, 0), own_part(top_k_index, group, 0), split(top_k_weights, group, 0))
    return join(part, group, 0)
