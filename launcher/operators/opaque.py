"""Functions that a compiled graph calls as they are, so that a layer with collectives in it is still one graph."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.distributed import ProcessGroup

from launcher.compat.torch import ORDERED, group_named

Function = TypeVar("Function", bound=Callable[..., Any])


def opaque(schema: str, shapes: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make the function one operator under `torch.compile`, and leave it a plain call elsewhere.

    In `schema` a process group has the type `str`. `shapes` takes the same arguments and returns empty results.
    The results must be contiguous, and share no memory with the arguments.
    """

    def decorate(function: Function) -> Function:
        name = f"launcher::{function.__name__.lstrip('_')}"
        operator = torch.library.custom_op(name, _with_groups(function), mutates_args=(), schema=schema)
        operator.register_fake(_with_groups(shapes))
        # Ranks with unequal shares compile different graphs. None may move, merge or drop a collective.
        operator.register_effect(ORDERED)

        @wraps(function)
        def call(*args: Any) -> Any:
            if not torch.compiler.is_compiling():
                return function(*args)
            return operator(*[arg.group_name if isinstance(arg, ProcessGroup) else arg for arg in args])

        return cast(Function, call)

    return decorate


def _with_groups(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return function(*(group_named(arg) if isinstance(arg, str) else arg for arg in args))

    return call
