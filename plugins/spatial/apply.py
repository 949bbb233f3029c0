"""Splitting a module's input as it starts, and gathering its result."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from launcher import Job
from launcher.compat.torch import tree_map_only
from launcher.toolkit.runtime import SkippedLayer, by_key, call_with, regions

from . import pointwise, reductions, resizing, windows  # noqa: F401 (they hold the rules)
from .halos import gather
from .strips import Strip, StripRanks


def split_modules(job: Job) -> None:
    present = dict(job.model.named_modules())
    for name in job.blueprint.plan.spatial:
        # `launch plan` runs only one layer of each kind.
        if name in present and not isinstance(module := present[name], SkippedLayer):
            module.forward = partial(in_strips, partial(_ranks_of, job.groups["sep"]), module.forward)


def split_arguments(arguments: dict[Any, Any]) -> list[Any]:
    """The keys of the first that is floats of [rows, channels, ..., width], and of the others as wide."""
    images = {
        key: value
        for key, value in arguments.items()
        if isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 2
    }
    return [key for key, value in images.items() if value.shape[-1] == next(iter(images.values())).shape[-1]]


def in_strips(make_ranks: Callable[[], StripRanks], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments = by_key(args, kwargs)
    if any(isinstance(value, Strip) for value in arguments.values()):  # Another such module has called this one.
        return forward(*args, **kwargs)
    ranks = make_ranks()
    for key in split_arguments(arguments):
        if (width := arguments[key].shape[-1]) >= ranks.count:
            # A view would keep the whole alive until the backward pass.
            local = ranks.part(arguments[key], -1).clone()
            ranks.copied.add(local.untyped_storage())
            arguments[key] = Strip(local, -1, width, ranks)
    return tree_map_only(Strip, gather, call_with(forward, arguments))


def _ranks_of(group: ProcessGroup) -> StripRanks:
    return StripRanks(
        group.size(),
        group.rank(),
        all_to_all=lambda tensor, send, receive: regions.all_to_all(tensor, group, send, receive),
        total=lambda tensor: regions.copy_to_region(regions.reduce_from_region(tensor, group), group),
    )
