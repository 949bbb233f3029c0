"""The optimizer, and fp16's loss scale."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.comm.groups import Groups
from launcher.config import Config
from launcher.models.blueprint import Blueprint
from launcher.optim.assignment import Assignment
from launcher.optim.custom import CustomRule
from launcher.optim.muon import MuonRule
from launcher.optim.rule import BuiltInRule, Masters, UpdateRule
from launcher.optim.whole import WholeTensorRule
from launcher.shards import Shard, ShardedTensor


class RankOptimizer(Optimizer):
    """Updates a rank's fp32 weights, whichever engine holds them. All ranks make it, and step it, together.

    Its one parameter group takes the schedule's rate, which each of `optim.groups` then scales.
    """

    def __init__(self, config: Config, blueprint: Blueprint, groups: Groups, held: list[tuple[Shard, Tensor]]) -> None:
        optim, shapes = config.optim, blueprint.shapes
        super().__init__([{"params": [weight for _, weight in held]}], {"lr": optim.lr})
        masters = {shard.name: (shard, weight) for shard, weight in held}

        def among(names: Iterable[str]) -> Masters:
            return {name: masters[name] for name in names if name in masters}

        # A rank also has the rules of the groups that it holds nothing of, since the first rank saves their numbers.
        assignment, rule = Assignment(optim, blueprint), CustomRule if optim._target_ else BuiltInRule
        self._apart = assignment.apart
        self._rules: dict[str, UpdateRule] = {
            f"lr_scale={own.lr_scale} weight_decay={own.weight_decay}": rule(
                own.applied_to(optim), own.lr_scale, among(names)
            )
            for own, names in assignment.in_pieces.items()
        }
        if assignment.muon:
            self._rules["muon"] = MuonRule(optim, assignment.muon, among(assignment.muon), shapes, groups)
        if assignment.whole:
            device = torch.device("cpu") if config.parallel.offload else groups.device
            self._rules["whole"] = WholeTensorRule(
                optim, assignment.whole, among(assignment.whole), shapes, groups, device
            )

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for rule in self._rules.values():
            rule.step(self.param_groups[0]["lr"])

    def rate_of(self, name: str) -> float:
        """This step's learning rate for a parameter that a plugin updates."""
        return self.param_groups[0]["lr"] * self._apart[name].lr_scale

    def slots(self) -> list[ShardedTensor]:
        """Live views of the state."""
        return [held for rule in self._rules.values() for held in rule.state()]

    def scalars(self) -> dict[str, Any] | None:
        """The first group's, and where there are several, each one's under `by_group`."""
        found = {key: scalars for key, rule in self._rules.items() if (scalars := rule.scalars()) is not None}
        first = next(iter(found.values()), None)
        return {**first, "by_group": found} if first and len(found) > 1 else first

    def restore(self, steps: int, scalars: dict[str, Any] | None) -> None:
        by_group = (scalars or {}).get("by_group", {})
        for key, rule in self._rules.items():
            # A group that is new since the checkpoint has taken as many steps as the others.
            rule.restore(steps, by_group.get(key, scalars))


def optimizer_counters(optimizer: RankOptimizer) -> dict[str, Any]:
    """The optimizer's state beside its slots and its count of steps, as JSON."""
    scalars = optimizer.scalars()
    return {} if scalars is None else {"optimizer_scalars": scalars}


def restore_optimizer(optimizer: RankOptimizer, steps: int, counters: dict[str, Any]) -> None:
    optimizer.restore(steps, counters.get("optimizer_scalars"))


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
