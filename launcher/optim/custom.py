"""The optimizer that `optim._target_` names, where it updates each element on its own and so can run on pieces."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.config.schema.train import OptimConfig
from launcher.config.targets import find_target
from launcher.optim.rule import Masters, UpdateRule
from launcher.shards import ShardedTensor

TARGET_KEY = "optim._target_"


def build_target(optim: OptimConfig, parameters: Iterable[Tensor]) -> Optimizer:
    """The user's optimizer, as they would make it in one process."""
    defaults = OptimConfig()
    given = {key: getattr(optim, key) for key in ("weight_decay", "betas", "eps", "momentum")}
    options = {key: value for key, value in given.items() if value != getattr(defaults, key)}
    return find_target(TARGET_KEY, str(optim._target_))(list(parameters), **options | optim.args | {"lr": optim.lr})


class CustomOptimizer:
    """Stands between an engine and the user's optimizer, whose state has to exist before its first step.

    A step on a stand-in parameter shows what that state is. `state` holds its tensors, and `scalars` the rest,
    which is alike for all parameters. The user's optimizer is made at the first step, on the weights as they are by
    then, so it starts as it would alone.
    """

    def __init__(self, optim: OptimConfig, weights: list[Tensor]) -> None:
        self._optim = optim
        self._inner: Optimizer | None = None
        self._stand_in = nn.Parameter(torch.ones(3, device=weights[0].device if weights else "cpu"))
        self._stand_in.grad = torch.ones_like(self._stand_in)
        # Some optimizers change the tensors that they are given.
        self._aliases = {weight: nn.Parameter(weight.detach()) for weight in weights if weight.numel()}
        sample = build_target(self._optim, [self._stand_in])
        self._settings = _plain(sample.param_groups[0])
        with torch.no_grad():
            sample.step()
        self._sample = sample.state[self._stand_in]
        self.slots = [slot for slot, value in self._sample.items() if getattr(value, "shape", None) == (3,)]
        self.state = {
            weight: {slot: torch.zeros_like(weight, dtype=self._sample[slot].dtype) for slot in self.slots}
            for weight in weights
        }

    @torch.no_grad()
    def step(self, lr: float) -> None:
        inner = self._inner = self._inner or self._build()
        for group in inner.param_groups:
            group["lr"] = lr
        self._stand_in.fill_(1)
        self._stand_in.grad = torch.ones_like(self._stand_in)
        for weight, alias in self._aliases.items():
            alias.grad = weight.grad
        inner.step()
        for weight, alias in self._aliases.items():
            alias.grad = None
            if alias.data_ptr() != weight.data_ptr():  # It assigned to `.data`.
                alias.data = weight.copy_(alias).detach()
            self.state[weight] = {slot: inner.state[alias][slot] for slot in self.slots}

    def scalars(self) -> dict[str, Any] | None:
        """The numbers that the optimizer keeps beside its tensors, as JSON. None before its first step."""
        if self._inner is None:
            return None
        group = _plain(self._inner.param_groups[0])
        moved = {key: value for key, value in group.items() if key != "lr" and value != self._settings.get(key)}
        return {"state": _plain(self._inner.state[self._stand_in]), "group": moved}

    def restore(self, scalars: dict[str, Any] | None) -> None:
        """Continue from `scalars` and from the values that the tensors of `state` now have; with None, start anew."""
        self._inner = None
        if scalars is None:
            return
        inner = self._inner = self._build()
        for group in inner.param_groups:
            group.update({key: _like(group.get(key), value) for key, value in scalars["group"].items()})
        tensors = {alias: self.state[weight] for weight, alias in self._aliases.items()}
        tensors[self._stand_in] = {slot: self._sample[slot].clone() for slot in self.slots}
        for alias, slots in tensors.items():
            numbers = {key: _like(self._sample.get(key), value) for key, value in scalars["state"].items()}
            inner.state[alias] = slots | numbers

    def _build(self) -> Optimizer:
        return build_target(self._optim, [*self._aliases.values(), self._stand_in])


class CustomRule(UpdateRule):
    def __init__(self, optim: OptimConfig, lr_scale: float, masters: Masters) -> None:
        self._lr_scale, self._masters = lr_scale, masters
        self._optimizer = CustomOptimizer(optim, [weight for _, weight in masters.values()])

    def step(self, lr: float) -> None:
        self._optimizer.step(lr * self._lr_scale)

    def state(self) -> list[ShardedTensor]:
        return [
            ShardedTensor(slot, shard, tensor)
            for shard, weight in self._masters.values()
            for slot, tensor in self._optimizer.state[weight].items()
        ]

    def scalars(self) -> dict[str, Any] | None:
        return self._optimizer.scalars()

    def restore(self, steps: int, scalars: dict[str, Any] | None) -> None:
        self._optimizer.restore(scalars)


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Those of `values` that are one number, or None."""
    numbers = {key: value.item() for key, value in values.items() if isinstance(value, Tensor) and value.numel() == 1}
    return numbers | {key: value for key, value in values.items() if value is None or isinstance(value, int | float)}


def _like(sample: Any, number: Any) -> Any:
    return torch.full_like(sample, number) if isinstance(sample, Tensor) else number
