"""The optimizer, and fp16's loss scale."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.config.schema.train import OptimConfig
from launcher.optim.custom import CustomOptimizer


def make_optimizer(optim: OptimConfig, weights: list[Tensor]) -> Optimizer:
    if optim._target_:
        return CustomOptimizer(optim, weights)
    options: dict[str, Any] = {"lr": optim.lr, "fused": True}
    if optim.weight_decay is not None:
        options["weight_decay"] = optim.weight_decay
    groups = [{"params": weights}]
    if optim.name == "sgd":
        return torch.optim.SGD(groups, momentum=optim.momentum, **options)
    return torch.optim.AdamW(groups, betas=(optim.betas[0], optim.betas[1]), eps=optim.eps, **options)


def create_state(optimizer: Optimizer, weights: list[Tensor]) -> None:
    """Allocate the state that a first step would, so that a checkpoint can be loaded into it."""
    if isinstance(optimizer, CustomOptimizer):
        optimizer.create_state(weights)
        return
    for weight in weights:
        if isinstance(optimizer, torch.optim.AdamW):
            moments = {slot: torch.zeros_like(weight) for slot in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
        elif optimizer.defaults["momentum"]:
            optimizer.state[weight] = {"momentum_buffer": torch.zeros_like(weight)}


def state_slots(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """A master weight, and each tensor of its shape that the optimizer keeps for it."""
    state = optimizer.state.get(weight, {})
    return {"weight": weight.detach()} | {slot: tensor for slot, tensor in state.items() if slot != "step"}


def optimizer_counters(optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's state beside its slots and its count of steps, as JSON."""
    return {"optimizer_scalars": optimizer.scalars()} if isinstance(optimizer, CustomOptimizer) else {}


def restore_optimizer(optimizer: Optimizer, steps: int, counters: dict[str, Any]) -> None:
    if isinstance(optimizer, CustomOptimizer):
        optimizer.restore(counters.get("optimizer_scalars"))
        return
    for state in optimizer.state.values():
        if "step" in state:
            state["step"].fill_(steps)


@dataclass
class LossScale:
    """Halved when a step overflows, doubled after `PATIENCE` that did not. All ranks see one norm, so they agree."""

    PATIENCE = 2000
    value: float = 2.0**16
    clean_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if overflowed:
            self.value /= 2
        elif self.clean_steps == self.PATIENCE:
            self.value, self.clean_steps = self.value * 2, 0
