"""Stepping in between a module and its attention function, through transformers' attention interface."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from launcher.compat import transformers as compat

Attend = Callable[..., tuple[Tensor, Any]]
"""(module, query, key, value, mask, **options) with [batch, heads, tokens, dim] -> ([batch, tokens, heads, dim], _)"""

_IMPLEMENTATION = "launcher"


def wrap_attention(module: Any, wrapper: Attend) -> None:
    """Make `module` call `wrapper(inner, module, query, ...)`, where `inner` is what it called so far."""
    if compat.attention_implementation(module.config) != _IMPLEMENTATION:
        module.launcher_attend = own_attention(module)
        # The rest of the model keeps the shared config, and so goes on making its own masks.
        module.config = copy.copy(module.config)
        compat.set_attention_implementation(module.config, _IMPLEMENTATION)
    module.launcher_attend = partial(wrapper, module.launcher_attend)


def own_attention(module: Any) -> Attend:
    """What a module that is not yet wrapped calls, for any share of its heads."""
    return partial(_with_local_groups, compat.attention_function(module))


def make_no_masks(model: nn.Module) -> None:
    """No mask is registered under our name, so the model makes none. Wrap every attention module first."""
    for config in configs_of(model):
        compat.set_attention_implementation(config, _IMPLEMENTATION)


def configs_of(model: nn.Module) -> list[Any]:
    """The transformers configs that the model's modules read. A composite model has several."""
    configs = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values())


@contextmanager
def attending_with(model: nn.Module, implementation: str) -> Iterator[None]:
    with ExitStack() as stack:
        for config in configs_of(model):
            stack.enter_context(compat.attending_with(config, implementation))
        yield


def follow_queries(heads: Tensor, key_of_query: list[int] | None) -> Tensor:
    """Key or value heads, repeated so that each serves equally many query heads, as the kernels need."""
    # An index tensor would have to be copied to the device on every call.
    return heads if key_of_query is None else torch.stack([heads[:, index] for index in key_of_query], dim=1)


def _with_local_groups(own: Attend, module: Any, query: Tensor, key: Tensor, *args: Any, **options: Any) -> Any:
    module.num_key_value_groups = query.shape[1] // key.shape[1]
    return own(module, query, key, *args, **options)


def _dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    return module.launcher_attend(module, query, key, value, attention_mask, **options)


AttentionInterface.register(_IMPLEMENTATION, _dispatch)
