"""The interface of an objective, and making the one that a config names. Neither needs torch."""

from __future__ import annotations

import pkgutil
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.config.keys import choose_from
from launcher.config.schema.objective import ObjectiveConfig
from launcher.config.targets import blaming, find_target
from launcher.errors import Problem, RequestError, refuse

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.objectives.outputs import Outputs, Rows

_TARGET = "objective._target_"


class Objective:
    """A step's loss is the sum of `loss` over the global batch, divided by the sum of `weight`.

    It knows no layout. It is shown some whole examples at a time, so both must add up over examples.
    """

    rows_per_example: int = 1
    """An example's rows follow each other, and stay in one microbatch. With 2, the data holds preference pairs."""
    columns: tuple[str, ...] = ()
    """The numbers that it reads from each row of `data=tokens`, beside the tokens: one a row, or one a token."""
    metrics: tuple[str, ...] = ()
    """The sums that `loss` gives to `outputs.log`. They are divided as the loss is, and logged."""
    needs_reference: bool = False
    """Whether `batch["reference"]` is to hold each row's summed log-probability under the run's starting weights."""
    teacher: str | None = None
    """The hub id or folder of a frozen model, whose logits `outputs.token_loss` shows too."""
    settings: tuple[str, ...] = ()
    """The keys of `objective`, such as `beta`, that it is made with, as keyword arguments."""

    def weight(self, batch: Rows) -> float:
        """By default, the tokens that have a label. The batch's tensors are on the host."""
        return int(batch["loss_mask"].sum())

    def loss(self, outputs: Outputs, batch: Rows) -> Tensor:
        raise NotImplementedError


def objective_class(config: ObjectiveConfig) -> type[Objective]:
    """A built-in one is the `OBJECTIVE` of this package's module of that name."""
    if config._target_:
        found = find_target(_TARGET, config._target_)
        if not isinstance(found, type) or not issubclass(found, Objective):
            fix = "name a class that is derived from launcher.Objective"
            raise RequestError(Problem(_TARGET, f"{config._target_} is no objective", fix))
        return found
    names = sorted({module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])} - {"base", "outputs"})
    if config.name not in names:
        raise RequestError(Problem("objective.name", f"cannot be {config.name!r}", choose_from(config.name, names)))
    return import_module(f"{__package__}.{config.name}").OBJECTIVE


def make_objective(config: ObjectiveConfig) -> Objective:
    kind, defaults = objective_class(config), ObjectiveConfig()
    read = {*kind.settings, *(("_target_", "args") if config._target_ else ("name",))}
    refuse(
        Problem(f"objective.{key}", f"{config._target_ or config.name} does not use it", "leave it out")
        for key in (field.name for field in fields(config))
        if key not in read and getattr(config, key) != getattr(defaults, key)
    )
    options: dict[str, Any] = {key: getattr(config, key) for key in kind.settings} | config.args
    with blaming(_TARGET, f"check {config._target_}, and the arguments for it in objective.args"):
        return kind(**options)
