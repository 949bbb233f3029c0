"""Changing the hidden state on its way into and out of a module, however the model passes it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


def map_input(module: nn.Module, change: Callable[[Tensor], Tensor], first: bool = False) -> RemovableHandle:
    """Apply `change` to the module's first tensor argument; with `first`, ahead of all earlier changes."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(args[0], Tensor):
            return (change(args[0]), *args[1:]), kwargs
        name = next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        return args, kwargs | {name: change(kwargs[name])}

    return module.register_forward_pre_hook(hook, with_kwargs=True, prepend=first)


def map_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Apply `change` to the module's result, or to the first of its results."""

    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return change(output)
        changed = [change(output[0]), *output[1:]]
        return changed if isinstance(output, list) else tuple(changed)

    return module.register_forward_hook(hook)
