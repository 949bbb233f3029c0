"""Stepping in between a module and its attention function, through transformers' attention interface."""

import copy
from collections.abc import Callable, Iterable, Iterator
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


def make_no_masks(model: nn.Module, keeping: Iterable[nn.Module] = ()) -> None:
    """No mask is registered under our name, so the model makes none. Wrap every attention module first.

    The modules in `keeping` go on attending in their own way, with masks that come from elsewhere.
    """
    kept = {part: copy.copy(part.config) for module in keeping for part in module.modules() if _has_config(part)}
    for config in configs_of(model):
        compat.set_attention_implementation(config, _IMPLEMENTATION)
    for part, config in kept.items():
        part.config = config


def configs_of(model: nn.Module) -> list[Any]:
    """The transformers configs that the model's modules read. A composite model has several."""
    return list({id(module.config): module.config for module in model.modules() if _has_config(module)}.values())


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


def scale_of(query: Tensor, options: dict[str, Any]) -> float:
    return query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]


def as_bias(seen: Tensor, like: Tensor) -> Tensor:
    """A mask in the form that is added to the scores."""
    return like.new_zeros(1, 1, *seen.shape).masked_fill(~seen, torch.finfo(like.dtype).min)


def _has_config(module: nn.Module) -> bool:
    return isinstance(vars(module).get("config"), PreTrainedConfig)


def _with_local_groups(own: Attend, module: Any, query: Tensor, key: Tensor, *args: Any, **options: Any) -> Any:
    # To give the attribute to a module that needs none would compile its layer again.
    if (groups := query.shape[1] // key.shape[1]) > 1 or hasattr(module, "num_key_value_groups"):
        module.num_key_value_groups = groups
    return own(module, query, key, *args, **options)


def _dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    return module.launcher_attend(module, query, key, value, attention_mask, **options)


AttentionInterface.register(_IMPLEMENTATION, _dispatch)
