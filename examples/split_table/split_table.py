"""A strategy of your own that cuts a tensor: a table of positions, which mp leaves whole, is split by column.

Training, `verify`, `plan` and `reshard` all follow from `cut`. From this folder:

pip install .
launch model=gpt2 plugins.split_table.module=transformer.wpe parallel.mp=2
"""

from __future__ import annotations

from collections.abc import Iterator

import launcher
from launcher.toolkit import ModelPlan, RankLayout, even_ranges


class SplitTable(launcher.Plugin):
    order = 15  # Ahead of the tensor plugin, which would take the table for a copy on every mp rank.

    @property
    def module(self) -> str:
        return self.config.plugins["split_table"].get("module", "")

    def wanted(self) -> bool:
        return self.config.plugins.get("split_table") is not None and self.degrees.mp > 1

    def check_layout(self, plan: ModelPlan) -> Iterator[launcher.Problem]:
        shape = plan.shapes.get(f"{self.module}.weight", ())
        if len(shape) != 2 or shape[1] % self.degrees.mp:
            fix = "name an embedding whose width mp divides"
            yield launcher.Problem("plugins.split_table.module", f"cannot split {self.module!r}", fix)

    def cut(self, shard: launcher.Shard, layout: RankLayout) -> launcher.Shard:
        if shard.name != f"{self.module}.weight":
            return shard
        columns = even_ranges(shard.shape[1], self.degrees.mp)[layout.at["mp"]]
        return shard.select(1, [columns]).split("mp")

    def group_kinds(self) -> list[str]:
        return ["mp"]

    def apply(self, job: launcher.Job) -> None:
        # Imported here, since `launch reshard` needs no torch.
        from launcher.toolkit.runtime import map_output, regions

        # [rows, tokens, width / mp] -> [rows, tokens, width]
        table, group = job.model.get_submodule(self.module), job.groups["mp"]
        map_output(table, lambda part: regions.gather_from_region(part, group, part.ndim - 1))
