"""Parameters that a plugin holds, sums and updates itself, apart from the engine and the optimizer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Custody(NamedTuple):
    """What a plugin saves with one such parameter."""

    slots: dict[str, tuple[int, ...]]
    """The unsplit shape of each tensor of its optimizer's state."""
    buffers: dict[str, Tensor]
    """The first values of tensors that belong to the weights, by their full names. The model itself has none such."""


class PlainCustody(ABC):
    """What the plugin does with those parameters, for the one process of `launch verify`."""

    buffers: dict[str, Tensor]

    @abstractmethod
    def before_row(self, row: Mapping[str, Any]) -> None:
        """The model is about to run on this row of keyword arguments."""

    @abstractmethod
    def update(self, rates: Mapping[str, float]) -> None:
        """End the step: update each parameter of `rates` from its dense `grad`, at that learning rate."""
