"""Muon (https://kellerjordan.github.io/posts/muon/), at the rate of AdamW (https://arxiv.org/abs/2502.16982).

It is `torch.optim.Muon` taken apart. Momentum and decay treat each element alone, so they stay with the shards. Only
the orthogonalisation needs a whole matrix, and since that computes in bf16, so few bits are all that travels.
"""

import math
from collections.abc import Sequence

import torch

from launcher.comm.groups import Groups
from launcher.compat.torch import MUON_STEPS, orthogonalise
from launcher.config.schema.train import OptimConfig
from launcher.models.blueprint import Blueprint
from launcher.optim.gathering import Gathering
from launcher.optim.groups import GroupSettings, trained_names
from launcher.optim.rule import Masters, UpdateRule
from launcher.shards import ShardedTensor
from launcher.shards.model_plan import parents

MUON_SLOT = "momentum_buffer"
_DEFAULT_DECAY = 0.1
_ROUTER_NAMES = ("gate", "router")


def muon_matrices(optim: OptimConfig, blueprint: Blueprint) -> list[str]:
    """The trained tensors that Muon updates. Those with three dims are stacks of experts."""
    if optim.name != "muon" or optim._target_:
        return []
    parts = blueprint.parts
    # The trace finds only the routers whose balance loss can be computed. The others go by their usual names.
    beside = (next(parents(experts), "") for experts in (*parts.experts, *parts.routed))
    routers = {*parts.routers, *(f"{block}.{name}" for block in beside for name in _ROUTER_NAMES)}
    layers, stacks = set(parts.layers), set(parts.experts)

    def is_matrix(name: str) -> bool:
        holders = list(parents(name))
        # What has two dims in a stack of experts is their biases or their norms.
        dims = 2 if stacks.isdisjoint(holders) else 3
        return len(blueprint.shapes[name]) == dims and not layers.isdisjoint(holders) and routers.isdisjoint(holders)

    return list(filter(is_matrix, trained_names(blueprint)))


def orthogonalising_flops(shape: Sequence[int]) -> int:
    """Of a matrix, or of a stack of them."""
    short, long = sorted(shape[-2:])
    return math.prod(shape[:-2]) * MUON_STEPS * (4 * short**2 * long + 2 * short**3)


class MuonRule(UpdateRule):
    def __init__(
        self,
        optim: OptimConfig,
        settings: dict[str, GroupSettings],
        masters: Masters,
        shapes: dict[str, tuple[int, ...]],
        groups: Groups,
    ) -> None:
        self._momentum, self._settings, self._shapes, self._device = optim.momentum, settings, shapes, groups.device
        self._shards = {name: shard for name, (shard, _) in masters.items()}
        self._weights = {name: weight for name, (_, weight) in masters.items()}
        self._buffers = {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
        decays = {name: settings[name].applied_to(optim).weight_decay for name in masters}
        self._decays = {name: _DEFAULT_DECAY if decay is None else decay for name, decay in decays.items()}
        stacked = {name for name in settings if len(shapes[name]) == 3}
        self._gathering = Gathering(
            self._shards, shapes, stacked, lambda whole: orthogonalising_flops(whole.box.size), groups
        )

    def step(self, lr: float) -> None:
        directions = {}
        for name, weight in self._weights.items():
            assert weight.grad is not None
            buffer = self._buffers[name].lerp_(weight.grad, 1 - self._momentum)
            directions[name] = weight.grad.lerp_(buffer, self._momentum)  # Nesterov's.
            weight.mul_(1 - lr * self._settings[name].lr_scale * self._decays[name])
        for turn in self._gathering.rounds:
            wholes = self._gathering.gather(turn, directions, torch.bfloat16, self._device)
            for whole, values in wholes.items():
                wholes[whole] = orthogonalise(values.view(values.shape[-2:])).expand(values.shape)
            for name, piece, update in self._gathering.hand_back(turn, wholes, self._weights, torch.bfloat16):
                # This gives the update the root mean square that AdamW's usually has.
                matching_adamw = 0.2 * math.sqrt(max(self._shapes[name][-2:]))
                piece.add_(update.to(piece.device), alpha=-lr * self._settings[name].lr_scale * matching_adamw)

    def state(self) -> list[ShardedTensor]:
        return [ShardedTensor(MUON_SLOT, self._shards[name], buffer) for name, buffer in self._buffers.items()]
