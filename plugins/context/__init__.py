"""Context parallelism: each sep and cp rank runs a part of every sequence."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from launcher import Plugin, Problem
from launcher.toolkit import Overrides, RankLayout, lay_out

from .checks import mixer_problems, unsupported
from .cuts import my_tokens

if TYPE_CHECKING:
    from launcher import Blueprint, Job


class ContextPlugin(Plugin):
    order = 10
    keeps_dropout_exact = True
    takes_joined_rows = True
    serves = ("sep", "cp")
    preload = (f"{__name__}.apply",)

    def wanted(self) -> bool:
        return self.degrees.sep * self.degrees.cp > 1

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        if blueprint.plan.spatial and lay_out(blueprint.plan, self.config, self.degrees).whole_row_axes:
            return
        axes = self.group_kinds()
        found = [(axis, *one) for axis in axes for one in unsupported(blueprint, axis, self.config)]
        found = found or [(axes[0], *one) for one in mixer_problems(blueprint, self.degrees)]
        # A cause that holds for both axes is given once.
        for axis, cause, fix in {cause: (axis, cause, fix) for axis, cause, fix in found}.values():
            yield Problem(f"parallel.{axis}", f"{axis} cannot compute this model exactly: {cause}", fix)

    def arrange(self, layout: RankLayout) -> None:
        if layout.whole_row_axes:
            return
        sep, cp = self.degrees.sep, self.degrees.cp
        select = partial(my_tokens, cp, layout.at["cp"], sep, layout.at["sep"])
        chunks = sep * 2 * cp if cp > 1 else sep
        layout.tokens = replace(layout.tokens, multiple=chunks, axes=tuple(self.group_kinds()), select=select)

    def group_kinds(self) -> list[str]:
        return [axis for axis in self.serves if self.degrees.size(axis) > 1]

    def apply(self, job: Job) -> None:
        from .apply import split_sequences

        if job.layout.tokens.axes:
            split_sequences(job)

    def remedies(self) -> Iterator[Overrides]:
        if self.degrees.cp_sharding % 2 == 0:
            yield {"parallel.cp": 2 * self.degrees.cp}

    def growth(self, ranks_per_node: int) -> Iterator[Overrides]:
        yield {"parallel.sharding": 2 * self.degrees.sharding, "parallel.cp": 2 * self.degrees.cp}
