"""ZeRO (https://arxiv.org/abs/1910.02054): sharded optimizer state (stage 1), gradients (2) and parameters (3)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from launcher import Plugin
from launcher.toolkit import Case, Costs, DataGroups, Options, Overrides, RankLayout

from .costs import ShardedCosts
from .cuts import split_state

if TYPE_CHECKING:
    from launcher import Job


class ShardingPlugin(Plugin):
    order = 50
    keeps_dropout_exact = True
    takes_joined_rows = True
    serves = ("sharding",)
    searched = ("parallel.sharding_stage",)
    preload = (f"{__name__}.sync",)

    def wanted(self) -> bool:
        experts_sharded = self.degrees.ep > 1 and self.degrees.moe_sharding > 1
        return self.config.engine.name == "torch" and (self.degrees.sharding > 1 or experts_sharded)

    def arrange(self, layout: RankLayout) -> None:
        layout.split_state = split_state

    def group_kinds(self) -> list[str]:
        kinds = ["sharding", self.degrees.group_kind(DataGroups().replica_axes)]
        return [*kinds, "moe_sharding", "dp"] if self.degrees.ep > 1 else kinds

    def apply(self, job: Job) -> None:
        from .sync import ShardedSync

        job.make_sync = ShardedSync
        job.first_step_advice = (
            "If the model reads a layer's parameters outside it, sharding has freed them: use parallel.dp."
        )

    def costs(self, case: Case) -> Costs:
        return ShardedCosts(case)

    def savings(self, options: Options) -> list[Overrides]:
        return [{"parallel.sharding_stage": stage} for stage in options("parallel.sharding_stage", (1, 2, 3))]

    def remedies(self) -> Iterator[Overrides]:
        """DeepSpeed reads the same keys."""
        degrees, parallel = self.degrees, self.config.parallel
        if degrees.dp > 1:
            yield {"parallel.dp": 1, "parallel.sharding": degrees.dp * degrees.sharding}
        if self.wanted() or self.config.engine.name == "deepspeed":
            yield from ({"parallel.sharding_stage": stage} for stage in range(parallel.sharding_stage + 1, 4))

    def growth(self, ranks_per_node: int) -> Iterator[Overrides]:
        yield {"parallel.sharding": 2 * self.degrees.sharding}
