"""Split convolutions: inside a module of the style `spatial`, each sep rank computes a strip of the last dim."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from launcher import Plugin, Problem
from launcher.toolkit import RankLayout

if TYPE_CHECKING:
    from launcher import Blueprint, Job


class SpatialPlugin(Plugin):
    order = 5
    keeps_dropout_exact = True
    serves = ("sep",)

    def wanted(self) -> bool:
        # What a plan in Python says is known only once the model is built.
        plan = self.config.model.plan
        return self.degrees.sep > 1 and ("spatial" in plan.styles.values() or bool(plan._target_))

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        if blueprint.plan.spatial:
            from .checks import spatial_problems

            yield from spatial_problems(self.config, self.degrees, blueprint)

    def arrange(self, layout: RankLayout) -> None:
        if layout.plan.spatial:
            layout.whole_row_axes += ("sep",)

    def group_kinds(self) -> list[str]:
        return ["sep"]

    def apply(self, job: Job) -> None:
        if job.blueprint.plan.spatial:
            from .apply import split_modules

            split_modules(job)
