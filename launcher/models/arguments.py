"""Finding and replacing the tensors in a module's arguments and results, however they are nested."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

Key = int | str
Path = tuple[Key, ...]
Arguments = dict[Key, Any]
"""A call's arguments, by their place or by their name."""


def by_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    return dict([*enumerate(args), *kwargs.items()])


def call_with(function: Callable[..., Any], arguments: Arguments) -> Any:
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return function(*args, **{key: value for key, value in arguments.items() if isinstance(key, str)})


def entries(value: Any) -> dict[Key, Any]:
    """What a tuple, a list or a mapping holds. Anything else holds nothing."""
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, tuple | list) else {}


def tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    for key, entry in entries(value).items():
        yield from tensors_in(entry, (*path, key))


def value_at(value: Any, path: Sequence[Key]) -> Any:
    """None where the path ends early."""
    for key in path:
        value = entries(value).get(key)
    return value


def with_value(value: Any, path: Sequence[Key], new: Any) -> Any:
    """A copy that has `new` at `path`. Only the containers on the way there are copied."""
    if not path:
        return new
    changed: Any = list(value) if isinstance(value, tuple) else copy.copy(value)
    changed[path[0]] = with_value(entries(value).get(path[0]), path[1:], new)
    return tuple(changed) if isinstance(value, tuple) else changed
