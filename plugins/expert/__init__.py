"""Expert parallelism (https://arxiv.org/abs/2006.16668): each ep rank holds some of the experts, and tokens travel
to theirs and back.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from launcher import Plugin, Problem, Shard
from launcher.toolkit import DataGroups, ModelPlan, Overrides, RankLayout, even_ranges

if TYPE_CHECKING:
    from launcher import Blueprint, Job


# Ranks with the same experts differ only in these. sep's and mp's ranks are among those that ep is carved out of.
_EXPERT_GROUPS = DataGroups("moe_sharding", ("dp",))


class ExpertPlugin(Plugin):
    order = 30
    keeps_dropout_exact = True
    serves = ("ep",)
    preload = (f"{__name__}.apply",)

    def wanted(self) -> bool:
        return self.degrees.ep > 1 and self.config.engine.name == "torch"

    def check_layout(self, plan: ModelPlan) -> Iterator[Problem]:
        ep = self.degrees.ep
        count = min((plan.shapes[name][0] for name, cut in plan.tensors.items() if cut.get("expert")), default=0)
        if ep > count:
            fix = f"use parallel.ep={max(1, count)} or less"
            yield Problem("parallel.ep", f"ep={ep} is more than the {count} experts", fix)

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        ep, modules = self.degrees.ep, [blueprint.model.get_submodule(name) for name in blueprint.parts.experts]
        if not modules:
            cause = f"ep={ep} splits experts, and this {blueprint.hf_config.model_type} model has none that it can"
            yield Problem("parallel.ep", cause, "use parallel.ep=1, or a mixture-of-experts model such as tiny_moe")
        elif uneven := blueprint.parts.uneven_experts:
            cause = f"{uneven[0]} does not get each row's tokens, so a rank may skip it while others wait"
            yield Problem("parallel.ep", cause, "use parallel.sharding instead")
        elif any(_shares_parameters(blueprint, name) for name in blueprint.parts.experts):
            yield Problem("parallel.ep", "the model's experts share parameters", "use parallel.sharding instead")
        else:
            yield from self.check_layout(blueprint.plan)

    def arrange(self, layout: RankLayout) -> None:
        others = layout.data_groups
        layout.data_groups = lambda cut: _EXPERT_GROUPS if cut.get("expert") else others(cut)
        if self._mp_shares_tokens:
            layout.tokens = replace(layout.tokens, multiple=layout.tokens.multiple * self.degrees.mp)

    def cut(self, shard: Shard, layout: RankLayout) -> Shard:
        if not layout.plan.tensors[shard.name].get("expert"):
            return shard
        return shard.select(0, [even_ranges(shard.shape[0], self.degrees.ep)[layout.at["ep"]]]).split("ep")

    def group_kinds(self) -> list[str]:
        return ["ep", "dp"]

    def apply(self, job: Job) -> None:
        from .apply import split_experts

        split_experts(job, self._mp_shares_tokens)

    def fallbacks(self) -> Iterator[Overrides]:
        """`sharding=auto` takes the fewest of dp's ranks with which the experts' state fits."""
        if self.config.parallel.sharding == self.config.parallel.dp == "auto":
            for factor in range(2, self.degrees.dp + 1):
                if self.degrees.dp % factor == 0:
                    yield {"parallel.sharding": factor * self.degrees.sharding}

    @property
    def _mp_shares_tokens(self) -> bool:
        return self.degrees.mp > 1 and not self.config.parallel.sequence_parallel


def _shares_parameters(blueprint: Blueprint, experts: str) -> bool:
    module, cuts = blueprint.model.get_submodule(experts), blueprint.plan.tensors
    return any(
        not cuts[blueprint.aliases.get(name, name)].get("expert") or len(weight) != module.num_experts
        for name, weight in module.named_parameters(experts)
    )
