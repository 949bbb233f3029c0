"""The optimizers of the one process: torch's own or the user's, on the unsplit parameters."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.config import Config
from launcher.config.schema.train import OptimConfig
from launcher.models.analysis.trace import one_thread
from launcher.models.blueprint import Blueprint
from launcher.optim.custom import build_target
from launcher.optim.groups import by_settings, group_settings
from launcher.optim.muon import muon_matrices


class PlainOptimizers:
    def __init__(self, config: Config, blueprint: Blueprint, parameters: dict[str, Tensor]) -> None:
        self._scaled: list[tuple[float, Optimizer]] = []
        matrices = set(muon_matrices(config.optim, blueprint))
        chosen = group_settings(config.optim, blueprint)
        self.scales_apart = {name: chosen.pop(name).lr_scale for name in blueprint.custody if name in chosen}
        """The `lr_scale` of each parameter that a plugin updates."""
        for settings, names in by_settings(chosen).items():
            optim = settings.applied_to(config.optim)
            if others := [parameters[name] for name in names if name not in matrices]:
                self._scaled.append((settings.lr_scale, _plain(optim, others)))
            if stacks := [parameters[name] for name in names if name in matrices]:
                self._scaled.append((settings.lr_scale, _MuonByMatrix(optim, stacks, config.cluster.device)))

    def step(self, lr: float) -> None:
        for scale, optimizer in self._scaled:
            for group in optimizer.param_groups:
                group["lr"] = lr * scale
            optimizer.step()


class _MuonByMatrix(torch.optim.Muon):
    """It rounds to bf16 and magnifies that, so it must run as on the ranks: on their kind of device, in one thread."""

    def __init__(self, optim: OptimConfig, stacks: list[Tensor], device: str) -> None:
        self._stacks = stacks
        matrices = [matrix.to(device, copy=True) for stack in stacks for matrix in _matrices(stack)]
        super().__init__(matrices, momentum=optim.momentum, adjust_lr_fn="match_rms_adamw", **_decay(optim))

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        weights = [matrix for stack in self._stacks for matrix in _matrices(stack)]
        grads = [matrix for stack in self._stacks for matrix in _matrices(stack.grad)]
        copies = self.param_groups[0]["params"]
        for copy, weight, grad in zip(copies, weights, grads, strict=True):
            copy.copy_(weight).grad = grad.to(copy.device)
        with one_thread():
            super().step()
        for copy, weight in zip(copies, weights, strict=True):
            weight.copy_(copy)


def _matrices(stack: Any) -> tuple[Tensor, ...]:
    return stack.detach().view(-1, *stack.shape[-2:]).unbind()


def _plain(optim: OptimConfig, weights: list[Tensor]) -> Optimizer:
    if optim._target_:
        return build_target(optim, weights)
    if optim.name == "sgd":
        return torch.optim.SGD(weights, momentum=optim.momentum, **_decay(optim))
    return torch.optim.AdamW(weights, betas=(optim.betas[0], optim.betas[1]), eps=optim.eps, **_decay(optim))


def _decay(optim: OptimConfig) -> dict[str, Any]:
    return {} if optim.weight_decay is None else {"weight_decay": optim.weight_decay}
