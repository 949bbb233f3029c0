"""Attention that uses the keys and values of an earlier layer, as Gemma 4's does."""

from collections.abc import Callable, MutableMapping
from copy import copy
from typing import Any

from torch import Tensor

from launcher.models.analysis.trace import Trace


def sharing(trace: Trace, attention: str | None) -> list[str]:
    """The modules that attend to the same keys and values as this one, their maker first. None, if it is alone."""
    own = trace.attention.get(attention or "")
    names = [name for name, call in trace.attention.items() if own and call.key is own.key and call.value is own.value]
    return names if len(names) > 1 else []


def lent_and_borrowed(trace: Trace, attention: str | None) -> tuple[list[Tensor], list[Tensor]]:
    """The keys and values that it makes for others, and those that it gets from another."""
    if not (names := sharing(trace, attention)):
        return [], []
    tensors = [trace.attention[names[0]].key, trace.attention[names[0]].value]
    return (tensors, []) if attention == names[0] else ([], tensors)


def map_tensors(change: Callable[[Tensor], Tensor], argument: Any) -> Any:
    """Lists and mappings are copied, so that what a module notes in them stays out of the trace."""
    if isinstance(argument, Tensor):
        return change(argument)
    if type(argument) in (tuple, list):
        return type(argument)(map_tensors(change, one) for one in argument)
    if isinstance(argument, MutableMapping):
        argument = copy(argument)
        for key in list(argument):
            argument[key] = map_tensors(change, argument[key])
    return argument
