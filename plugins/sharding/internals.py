"""What FSDP2 has no public call for. The one module that uses its private names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import fully_shard


def end_backward(root: Any) -> None:
    """Do what follows a backward pass, for gradients that came outside one. torch's own pipelining does the same."""
    _state(root)._root_post_backward_final_callback()


def accumulate_in_fp32(unit: Any) -> None:
    """Move a gathered unit's 16-bit gradients to its fp32 sums, which FSDP itself does only after a backward pass."""
    for parameter in _trained(unit):
        parameter.accumulate_unsharded_grad_if_needed()
        parameter.to_accumulated_grad_if_needed()


def match_gradient_dtypes(unit: Any) -> None:
    """A unit is reduced in one dtype. If some of its gradients have an fp32 sum, give the others one too."""
    parameters = _trained(unit)
    sums = [one.unsharded_accumulated_grad for one in parameters if one.unsharded_accumulated_grad is not None]
    for parameter in parameters if sums else ():
        if parameter.unsharded_accumulated_grad is None:
            parameter.unsharded_accumulated_grad = torch.zeros(parameter.sharded_param.shape, device=sums[0].device)


def reduce_unused_too(unit: Any) -> None:
    """Which parameters a microbatch uses may depend on its samples, and all ranks must reduce the same ones."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # From torch 2.13 on.
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in _groups(unit):
        group.post_backward = partial(_after_zero_gradients, unit, group, group.post_backward)


def _after_zero_gradients(unit: Any, group: Any, post_backward: Callable[..., None], *args: Any) -> None:
    for parameter in _trained(unit) if group.reduce_grads else ():
        whole = getattr(parameter, "_unsharded_param", None)
        if whole is not None and whole.grad is None and parameter.unsharded_accumulated_grad is None:
            whole.grad = torch.zeros_like(whole)
    post_backward(*args)


def _trained(unit: Any) -> list[Any]:
    return [one for group in _groups(unit) for one in group.fsdp_params if one.sharded_param.requires_grad]


def _groups(unit: Any) -> list[Any]:
    state = _state(unit)
    if hasattr(state, "_fsdp_param_groups"):  # From torch 2.12 on.
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _state(unit: Any) -> Any:
    return fully_shard.state(unit)  # type: ignore[attr-defined]
