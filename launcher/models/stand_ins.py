"""Modules that take another's place while the model's own forward pass runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.transformers import collect_like


class Reached(Exception):
    """Leaves the model's forward pass early, with a value from inside it."""

    def __init__(self, value: Any) -> None:
        self.value = value


class StandIn(nn.Module):
    """Returns `result`, and answers for the attributes of the original, which the model's code may read."""

    def __init__(self, original: nn.Module, result: Any) -> None:
        super().__init__()
        # In a list, so that it is no submodule.
        self._original, self._result = [original], [result]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original[0], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._result[0]


class SkippedLayer(StandIn):
    """Hands its input on. `result` is what the original returned in the trace."""

    def __init__(self, original: nn.Module, result: Any, like: Tensor | None = None) -> None:
        """`like` has the type and the device that the original's weights would have."""
        super().__init__(original, result)
        self._like = like
        collect_like(original, self)  # A model may take its image features from the last layer but one.

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if isinstance(value, Tensor) and self._like is not None and (value.is_meta or isinstance(value, nn.Parameter)):
            # Models ask a weight for its device and type. Its values may be on another rank.
            return self._like.new_full((), torch.nan).expand(value.shape)
        return value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.like_original(first_tensor(args, kwargs))

    def like_original(self, hidden: Tensor) -> Any:
        traced = self._result[0]
        return hidden if isinstance(traced, Tensor) else (hidden, *[None] * (len(traced) - 1))


class Zeros(SkippedLayer):
    """For a module ahead of the layers, such as an embedding, where the shape of its result is all that is used."""

    shared_dims = 2
    """How many of its result's first dims are those of its input: the rows and the tokens, unless this is set."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (result,), given = self._result, first_tensor(args, kwargs)
        traced = result if isinstance(result, Tensor) else result[0]
        shared = min(self.shared_dims, traced.ndim - 1)
        assert self._like is not None
        return self.like_original(self._like.new_zeros(*given.shape[:shared], *traced.shape[shared:]))


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))


def put_modules(model: nn.Module, modules: Mapping[str, nn.Module]) -> None:
    for name, module in modules.items():
        model.set_submodule(name, module)


@contextmanager
def replacing(model: nn.Module, stand_ins: Mapping[str, nn.Module]) -> Iterator[None]:
    """The originals keep their hooks and their wrapped `forward`, none of which runs meanwhile."""
    originals = {name: model.get_submodule(name) for name in stand_ins}
    put_modules(model, stand_ins)
    try:
        yield
    finally:
        put_modules(model, originals)
