"""Sparse tables: an embedding's rows are spread over the ranks, and ids and rows travel by all-to-all, as in DLRM
(https://arxiv.org/abs/1906.00091). Only the rows that a step touches get a gradient and an update.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from launcher import Plugin, Problem, Shard
from launcher.toolkit import Case, Costs, Custody, ModelPlan, Overrides, PlainCustody, RankLayout

from .costs import TableCosts
from .cuts import STYLE, cut_rows, table_names
from .settings import KEY, TableSettings, read_settings, settings_problems

if TYPE_CHECKING:
    from torch import nn

    from launcher import Blueprint, Job


_TRIAL_SAMPLES = 256


class TablePlugin(Plugin):
    order = 55  # Behind the pipeline, which says what stage holds a table.
    keeps_dropout_exact = True

    @cached_property
    def settings(self) -> TableSettings:
        return read_settings(self.config)

    def wanted(self) -> bool:
        # A plan in Python shows its styles only once the model is built.
        plan = self.config.model.plan
        return STYLE in plan.styles.values() or bool(plan._target_) or STYLE in self.config.plugins

    def check_settings(self) -> Iterator[Problem]:
        return settings_problems(self.config)

    def take_custody(self, model: nn.Module, styles: Mapping[str, str]) -> dict[str, Custody]:
        from .custody import take_tables

        return take_tables(model, [name for name, style in styles.items() if style == STYLE], self.config)

    def plain_custody(self, blueprint: Blueprint, model: nn.Module) -> PlainCustody:
        from .plain import PlainTables

        return PlainTables(self.config, self.settings, blueprint, model)

    def trial_settings(self) -> Overrides:
        """An id must come often enough to be admitted, come again to be trained, and then be evicted."""
        settings, batch = self.settings, self.config.train.global_batch
        if not settings.any_ids:
            return {}
        most = {"admit_after": 2, "evict_every": 2 if settings.sweeps else settings.evict_every, "max_age": 1}
        lowered = {f"{KEY}.{key}": value for key, value in most.items() if (getattr(settings, key) or 0) > value}
        return {"train.global_batch": -(-_TRIAL_SAMPLES // batch) * batch, **lowered}

    def check_layout(self, plan: ModelPlan) -> Iterator[Problem]:
        from .checks import layout_problems

        return layout_problems(plan, self.config, self.degrees)

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        from .checks import model_problems

        yield from model_problems(blueprint, self.config, self.settings)
        yield from self.check_layout(blueprint.plan)

    def warnings(self) -> Iterator[str]:
        optim = self.config.optim
        decays = optim.weight_decay or any(group.get("weight_decay") for group in optim.groups)
        given = {"weight_decay": decays, "momentum": optim.momentum, "_target_": optim._target_}
        unused = [f"optim.{key}" for key, value in given.items() if value]
        if unused and STYLE in self.config.model.plan.styles.values():
            yield f"tables are updated by {KEY}.optimizer={self.settings.optimizer}, with no {', '.join(unused)}"

    def arrange(self, layout: RankLayout) -> None:
        tables = set(table_names(layout.plan))
        apart = (name for name, cut in layout.plan.tensors.items() if cut.get("apart"))
        layout.placed |= {name for name in apart if name.rpartition(".")[0] in tables}

    def cut(self, shard: Shard, layout: RankLayout) -> Shard:
        return cut_rows(shard, layout) if shard.name in layout.placed else shard

    def apply(self, job: Job) -> None:
        from .engine import spread_tables

        spread_tables(job, self.settings)

    def costs(self, case: Case) -> Costs:
        return TableCosts(case, self.settings)
