"""Hooks that run each block on this rank's slices: one collective where it starts, and one after its row linear."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from launcher.comm.collectives import all_gather
from launcher.comm.differentiable import copy_to, gather, join, own_part, scatter_sum, split, sum_from
from launcher.models.attention import follow_queries, wrap_attention
from launcher.models.hooks import map_input, map_output
from launcher.models.layout import HeadShare, deal_heads
from launcher.training.job import Job

from .randomness import own_randomness

_QUERY_COUNTS = ("num_heads", "num_attention_heads", "n_head", "n_heads")
_KEY_COUNTS = ("num_key_value_heads", "num_kv_heads")


def split_layers(job: Job) -> None:
    model, splits, group = job.model, job.blueprint.splits, job.groups["mp"]
    by_sequence = job.config.parallel.sequence_parallel

    # The tokens are dim 1 of [batch, tokens, width], and dim 0 where a mixture of experts has flattened that.
    def enter(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return all_gather(tensor, group) if by_sequence else tensor
        return gather(tensor, group, tensor.ndim - 2) if by_sequence else copy_to(tensor, group)

    def leave(tensor: Tensor) -> Tensor:
        return scatter_sum(tensor, group, tensor.ndim - 2) if by_sequence else sum_from(tensor, group)

    for block in splits.blocks:
        module, row = model.get_submodule(block.name), model.get_submodule(block.row)
        map_input(module, enter)
        map_output(row, leave)
        if block.attention:
            call = job.blueprint.trace.attention[block.attention]
            share = deal_heads(call.query.shape[1], call.key.shape[1], group.size())[group.rank()]
            _use_heads(model.get_submodule(block.attention), share)
        if job.blueprint.randomness and not by_sequence:
            own_randomness(module, row, job.groups)
    for name in splits.experts if job.groups.degrees.ep == 1 else ():
        experts = model.get_submodule(name)
        experts.register_forward_pre_hook(partial(_map_all, enter), with_kwargs=True)
        map_output(experts, leave)
    for module in model.modules():
        _update_sizes(module)

    if by_sequence:
        map_input(job.layers[0], lambda hidden: split(hidden, group, 1))
        map_output(job.layers[-1], lambda hidden: join(hidden, group, 1))
        # Attention that is not split still needs all tokens. Each rank keeps its own part of the result.
        for name in job.blueprint.trace.attention.keys() - {block.attention for block in splits.blocks}:
            map_input(model.get_submodule(name), enter)
            map_output(model.get_submodule(name), lambda hidden: own_part(hidden, group, 1))
        for layer in job.layers if job.blueprint.randomness else ():
            own_randomness(layer, layer, job.groups)


def _use_heads(attention: Any, share: HeadShare) -> None:
    """Tell the model's own code how many heads it now has."""
    attention.config = copy.copy(attention.config)
    if hasattr(attention, "split_size"):
        attention.split_size = len(share.queries) * attention.head_dim
    for names, heads in ((_QUERY_COUNTS, share.queries), (_KEY_COUNTS, share.keys)):
        for holder in (attention, attention.config):
            for name in names:
                if name in vars(holder):
                    vars(holder)[name] = len(heads)
    wrap_attention(attention, partial(_attend, share.key_of_query))


def _attend(key_of_query: list[int] | None, inner: Any, module: Any, query: Tensor, *rest: Any, **options: Any) -> Any:
    key, value, mask = rest
    key, value = follow_queries(key, key_of_query), follow_queries(value, key_of_query)
    return inner(module, query, key, value, mask, **options)


def _update_sizes(module: Any) -> None:
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif hasattr(module, "nf") and hasattr(module, "nx"):
        module.nx, module.nf = module.weight.shape
        if module.bias is None:
            # transformers' Conv1D has no path without a bias.
            module.forward = lambda hidden: hidden @ module.weight


def _map_all(change: Callable[[Tensor], Tensor], module: nn.Module, args: Any, kwargs: Any) -> Any:
    return tuple(map(change, args)), {name: change(value) for name, value in kwargs.items()}
