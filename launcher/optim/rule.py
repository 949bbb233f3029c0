"""How some of a rank's weights are updated, and torch's AdamW and SGD as such rules."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from launcher.config.schema.train import OptimConfig
from launcher.shards import Shard, ShardedTensor

Masters = dict[str, tuple[Shard, Tensor]]
"""A rank's fp32 weights by name, each with its record."""


class UpdateRule(ABC):
    @abstractmethod
    def step(self, lr: float) -> None:
        """Update the weights from their `grad`, which may be overwritten. `lr` is the schedule's rate."""

    @abstractmethod
    def state(self) -> list[ShardedTensor]:
        """Live views of the state. It exists from the start, so that a checkpoint can be loaded into it."""

    def scalars(self) -> dict[str, Any] | None:
        """The rest of the state, as JSON that is alike on all ranks."""
        return None

    def restore(self, steps: int, scalars: dict[str, Any] | None) -> None:  # noqa: B027
        """Continue from the values that the tensors of `state` now have."""


def built_in_slots(optim: OptimConfig) -> tuple[str, ...]:
    if optim.name == "sgd":
        return ("momentum_buffer",) if optim.momentum else ()
    return "exp_avg", "exp_avg_sq"


class BuiltInRule(UpdateRule):
    """SGD or AdamW, which is also what Muon leaves the other parameters to."""

    def __init__(self, optim: OptimConfig, lr_scale: float, masters: Masters) -> None:
        self._lr_scale, self._masters, self._slots = lr_scale, masters, built_in_slots(optim)
        options: dict[str, Any] = {"lr": optim.lr, "fused": True}
        if optim.weight_decay is not None:
            options["weight_decay"] = optim.weight_decay
        groups = [{"params": [weight for _, weight in masters.values()]}]
        self._inner: torch.optim.Optimizer
        if optim.name == "sgd":
            self._inner = torch.optim.SGD(groups, momentum=optim.momentum, **options)
        else:
            self._inner = torch.optim.AdamW(groups, betas=(optim.betas[0], optim.betas[1]), eps=optim.eps, **options)
        for _, weight in masters.values():
            self._inner.state[weight] = {slot: torch.zeros_like(weight) for slot in self._slots}
            if optim.name != "sgd":
                self._inner.state[weight]["step"] = torch.zeros((), device=weight.device)

    def step(self, lr: float) -> None:
        self._inner.param_groups[0]["lr"] = lr * self._lr_scale
        self._inner.step()

    def state(self) -> list[ShardedTensor]:
        return [
            ShardedTensor(slot, shard, self._inner.state[weight][slot])
            for shard, weight in self._masters.values()
            for slot in self._slots
        ]

    def restore(self, steps: int, scalars: dict[str, Any] | None) -> None:
        for state in self._inner.state.values():
            if "step" in state:
                state["step"].fill_(steps)
