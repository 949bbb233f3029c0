"""Hooks that run each block on this rank's slices: one collective where it starts, and one after its row linear."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from launcher.comm.collectives import all_gather
from launcher.comm.differentiable import copy_to, gather, join, own_part, scatter_sum, split, sum_from
from launcher.models.hooks import map_input, map_output
from launcher.training.job import Job

from .randomness import own_randomness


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
        if block.attention and block.heads:
            block.heads.keep_share(model.get_submodule(block.attention), group.rank(), group.size())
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
