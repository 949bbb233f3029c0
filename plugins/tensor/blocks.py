"""Hooks that run each block on this rank's slices: one collective where it starts, and one after its row linear."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from launcher import Job
from launcher.toolkit import Region, is_inside, share_of_sections
from launcher.toolkit.runtime import Linear, keep_share, map_input, map_output, regions, split_norm

from .columns import ColumnParallelLinears
from .cuts import is_left_to_ep
from .randomness import own_randomness


def split_layers(job: Job) -> None:
    model, plan, group = job.model, job.blueprint.plan, job.groups["mp"]
    region = plan.region if job.config.parallel.sequence_parallel else None

    for block in plan.blocks:
        module, end = model.get_submodule(block.name), model.get_submodule(block.end)
        by_sequence = region is not None and region.in_its_layers(block.name)
        if job.layout.cuts_documents and (mixer := plan.mixer_of(block.name)) and mixer.is_block:
            # Its `forward` runs once for each document, and one sum serves them all.
            end = module
        if block.is_mixer:
            map_input(module, partial(_enter, group, by_sequence))
        else:
            enter_block(job, block.name, by_sequence)
        map_output(end, partial(_leave, group, by_sequence))
        if isinstance(taped := getattr(end.forward, "__self__", None), Linear):
            taped.is_summed = True
        home = model.get_submodule(block.home)
        keep_share(home, block, group.rank(), group.size())
        for norm in block.norms:
            split_norm(home, norm, group.rank(), group.size(), partial(_add_up, group))
        if job.exact_draws:
            sections = block.sections[block.row]
            width = sum(section["units"] * section["width"] for section in sections)
            job.exact_draws.keep(block, share_of_sections(sections, group.size(), group.rank()).spans, width)
        elif job.blueprint.randomness and not by_sequence:
            own_randomness(module, end, job.groups)
    for name in plan.experts:
        if is_left_to_ep(plan.tensors[f"{name}.down_proj"], job.groups.degrees):
            continue
        experts, enter = model.get_submodule(name), partial(_enter, group, region is not None)
        experts.register_forward_pre_hook(partial(_map_all, enter), with_kwargs=True)
        map_output(experts, partial(_leave, group, region is not None))
        if experts.has_bias and f"{name}.down_proj_bias" not in job.shards:
            experts.register_forward_pre_hook(_give_zero_bias)
    for name, module in model.named_modules():
        _update_sizes(module, has_bias=f"{name}.bias" in job.shards)
    if region:
        _split_tokens(job, region)


def enter_block(job: Job, name: str, by_sequence: bool) -> None:
    """Give the module all tokens, and sum the ranks' terms of their gradient."""
    module, group = job.model.get_submodule(name), job.groups["mp"]
    if linears := _column_linears(job, name):
        # A recomputed layer keeps nothing for long, so it need not gather twice.
        keeps_slice = by_sequence and not any(is_inside(name, layer) for layer in job.recomputed)
        map_input(module, ColumnParallelLinears(linears, group, by_sequence, keeps_slice).enter)
    else:
        map_input(module, partial(_enter, group, by_sequence))


def _column_linears(job: Job, name: str) -> list[Linear]:
    """The linear layers that take the module's input as it is, and whose weights are there when the module starts."""
    blueprint, calls = job.blueprint, job.blueprint.trace.calls
    module, hidden = job.model.get_submodule(name), calls[name][0].input
    gathers_late = job.config.engine.name == "deepspeed" and job.config.parallel.sharding_stage == 3
    gathers_late |= any(unit != name and is_inside(unit, name) for unit in blueprint.plan.units)
    # Another plugin may have given the module a `forward` of its own, which calls the layers on other tensors.
    if gathers_late or ("forward" in vars(module) and not Linear.of(module)):
        return []
    columns = []
    for inner, child in module.named_modules(prefix=name):
        if len(calls.get(inner, ())) != 1 or calls[inner][0].input is not hidden:
            continue
        if calls[inner][0].came_from is not calls[name][0].came_from:  # The module changes its input in place first.
            return []
        columns.append(child.base_layer if inner in blueprint.adapted else child)
        # With dropout, an adapter gets another tensor than the block does.
        if inner in blueprint.adapted and not job.config.model.lora.dropout:
            columns += child.lora_A.values()
    return [linear for column in columns if (linear := Linear.of(column))]


def _split_tokens(job: Job, region: Region) -> None:
    model, group = job.model, job.groups["mp"]
    map_input(model.get_submodule(region.begin), lambda hidden: regions.scatter_to_region(hidden, group, 1))
    map_output(model.get_submodule(region.end), lambda hidden: regions.gather_from_region(hidden, group, 1))
    if job.blueprint.parts.head in (region.end, *region.modules):
        job.task.head = None  # It gets only this rank's tokens, so none can be picked out ahead of it.
    # Attention that is not split still needs all tokens. Each rank keeps its own part of the result.
    whole = job.blueprint.trace.attention.keys() - {block.attention for block in job.blueprint.plan.blocks}
    for name in filter(region.in_its_layers, whole):
        enter_block(job, name, by_sequence=True)
        map_output(model.get_submodule(name), lambda hidden: regions.local_chunk(hidden, group, 1))
    if job.blueprint.randomness and not job.exact_draws:
        for module in map(model.get_submodule, (*region.layers, *region.modules)):
            own_randomness(module, module, job.groups)


# Under sequence parallelism: [rows, tokens / mp, width] <-> [rows, tokens, width]. A mixture of experts has
# flattened the first two dims.
def _enter(group: ProcessGroup, by_sequence: bool, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return regions.all_gather(tensor, group, 0) if by_sequence else tensor
    return (
        regions.gather_from_sequence_region(tensor, group, tensor.ndim - 2)
        if by_sequence
        else regions.copy_to_region(tensor, group)
    )


def _leave(group: ProcessGroup, by_sequence: bool, tensor: Tensor) -> Tensor:
    return (
        regions.reduce_scatter_to_sequence_region(tensor, group, tensor.ndim - 2)
        if by_sequence
        else regions.reduce_from_region(tensor, group)
    )


def _add_up(group: ProcessGroup, tensor: Tensor) -> Tensor:
    """For a sum that each rank goes on to use for its own part."""
    return regions.copy_to_region(regions.reduce_from_region(tensor, group), group)


def _give_zero_bias(experts: Any, args: Any) -> None:
    """The first rank adds the bias of the experts' results, and their code has no path without one."""
    weight = experts.down_proj
    vars(experts)["down_proj_bias"] = weight.new_zeros(len(weight), weight.shape[2 if experts.is_transposed else 1])


def _update_sizes(module: Any, has_bias: bool) -> None:
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif hasattr(module, "nf") and hasattr(module, "nx"):
        module.nx, module.nf = module.weight.shape
        if not has_bias:
            # transformers' Conv1D has no path without a bias, and ours has.
            Linear.of(module)


def _map_all(change: Callable[[Tensor], Tensor], module: nn.Module, args: Any, kwargs: Any) -> Any:
    return tuple(map(change, args)), {name: change(value) for name, value in kwargs.items()}
