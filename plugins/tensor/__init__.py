"""Tensor parallelism (https://arxiv.org/abs/1909.08053): each mp rank holds some heads, some of each width, and some
of the vocabulary. With `sequence_parallel` (https://arxiv.org/abs/2205.05198) it keeps only some tokens between blocks.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from launcher import Plugin, Problem, Shard
from launcher.toolkit import Case, Costs, ModelPlan, Options, Overrides, RankLayout

from .checks import layout_problems, model_problems
from .costs import TensorCosts
from .cuts import cut_by_mp

if TYPE_CHECKING:
    from launcher import Blueprint, Job


class TensorPlugin(Plugin):
    order = 20
    keeps_dropout_exact = True
    takes_joined_rows = True
    serves = ("mp",)
    searched = ("parallel.sequence_parallel",)
    preload = (f"{__name__}.apply",)

    def wanted(self) -> bool:
        return self.degrees.mp > 1

    def check_layout(self, plan: ModelPlan) -> Iterator[Problem]:
        return layout_problems(plan, self.degrees)

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        return model_problems(blueprint, self.config, self.degrees)

    def arrange(self, layout: RankLayout) -> None:
        if self.config.parallel.sequence_parallel:
            tokens = layout.tokens
            layout.tokens = replace(tokens, multiple=tokens.multiple * self.degrees.mp, between_blocks=("mp",))

    def cut(self, shard: Shard, layout: RankLayout) -> Shard | None:
        return cut_by_mp(shard, layout)

    def group_kinds(self) -> list[str]:
        return ["mp"]

    def apply(self, job: Job) -> None:
        from .apply import split_model

        split_model(job)

    def costs(self, case: Case) -> Costs:
        return TensorCosts(case)

    def variants(self, options: Options) -> list[Overrides]:
        return [{"parallel.sequence_parallel": on} for on in options("parallel.sequence_parallel", (True, False))]

    def remedies(self) -> Iterator[Overrides]:
        if self.wanted() and not self.config.parallel.sequence_parallel:
            yield {"parallel.sequence_parallel": True}

    def growth(self, ranks_per_node: int) -> Iterator[Overrides]:
        if 2 * self.degrees.mp <= ranks_per_node:
            yield {"parallel.mp": 2 * self.degrees.mp}
