"""DeepSpeed ZeRO as the engine, on our process groups."""

from __future__ import annotations

import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

from launcher import Plugin, Problem
from launcher.toolkit import Case, Costs, Options, Overrides, RankLayout

from .checks import INSTALL, degree_problems, diagnoses, model_problems
from .costs import ZeroCosts
from .settings import override_problems, zero_axis

if TYPE_CHECKING:
    from launcher import Blueprint, Job


class DeepSpeedPlugin(Plugin):
    order = 60
    keeps_dropout_exact = True
    takes_joined_rows = True
    serves = ("deepspeed", "sharding", "pp", "ep")
    searched = ("parallel.sharding_stage",)

    def wanted(self) -> bool:
        return self.config.engine.name == "deepspeed"

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        if find_spec("deepspeed") is None:
            yield Problem("engine", "DeepSpeed is not installed", f"run: {INSTALL}")
        yield from degree_problems(self.degrees, self.config.parallel.sharding_stage)
        yield from model_problems(blueprint, self.config, self.degrees)
        yield from override_problems(self.config)

    def diagnose(self) -> Iterator[tuple[str, str, str]]:
        return diagnoses(self.config, self.wanted())

    def arrange(self, layout: RankLayout) -> None:
        # DeepSpeed's hooks must see each module return, and each backward pass start at the loss.
        layout.leaves_forward_early = False

    def group_kinds(self) -> list[str]:
        return [zero_axis(self.degrees), "dp", "sep", "mp"]

    def apply(self, job: Job) -> None:
        # DeepSpeed reads these as it is imported, and would otherwise choose a device of its own.
        os.environ["DS_ACCELERATOR"] = job.groups.device.type
        if job.groups.device.type == "cuda":
            os.environ["LOCAL_RANK"] = str(job.groups.device.index)
        from .engine import DeepSpeedEngine

        job.make_engine = DeepSpeedEngine

    def costs(self, case: Case) -> Costs:
        return ZeroCosts(case)

    def savings(self, options: Options) -> list[Overrides]:
        stages = options("parallel.sharding_stage", (1, 2, 3))
        return [{"parallel.sharding_stage": stage} for stage in stages if not any(degree_problems(self.degrees, stage))]
