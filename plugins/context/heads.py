"""A sep and cp rank's share of a mixer's heads. The rank holds all its weights, and slices them for each call."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from launcher import Job
from launcher.toolkit import Cut, Mixer, Section, even_ranges, partition_section, share_of_sections
from launcher.toolkit.runtime import keep_groups, keep_heads

_SHARED_OUT = {"sections", "first_rank_only"}


class MixerShare:
    def __init__(self, job: Job, mixer: Mixer, rank: int, ranks: int) -> None:
        plan = job.blueprint.plan
        self._module, self._block = job.model.get_submodule(mixer.name), plan.block_of(mixer)
        self._cuts = {name: cut for name, cut in plan.cuts_in(mixer.name).items() if cut.keys() & _SHARED_OUT}
        self._rank, self._ranks, self._mp, self._mp_rank = rank, ranks, job.groups.degrees.mp, job.groups.at["mp"]
        self._exact_draws, self._knows_its_heads = job.exact_draws, False

    @contextmanager
    def sliced(self) -> Iterator[None]:
        """Inside, the mixer gives this rank's term of its result."""
        if not self._knows_its_heads:
            # Only now, since mp sets its own share after this plugin has run.
            self._keep_heads()
            self._knows_its_heads = True
        places: list[tuple[Any, str]] = []
        try:
            for name, cut in self._cuts.items():
                holder, _, attribute = name.rpartition(".")
                module = self._module.get_submodule(holder)
                if (weight := getattr(module, attribute)) is not None:
                    # Python looks here first, so the parameter itself stays in its place for the engine.
                    vars(module)[attribute] = self._slice(weight, cut)
                    places.append((module, attribute))
            yield
        finally:
            for module, attribute in places:
                del vars(module)[attribute]

    def _slice(self, weight: Tensor, cut: Cut) -> Tensor:
        if cut.get("first_rank_only"):
            # The other ranks keep it in their graph, so that all have a gradient to add up.
            return weight if self._rank == 0 else 0 * weight
        spans = share_of_sections(list(map(self._left_by_mp, cut["sections"])), self._ranks, self._rank).spans
        parts = [weight.narrow(cut["dim"], span.start, len(span)) for span in spans]
        return torch.cat(parts, cut["dim"]) if len(parts) > 1 else parts[0]

    def _left_by_mp(self, section: Section) -> Section:
        left = Section(units=len(partition_section(section, self._mp)[self._mp_rank]), width=section["width"])
        if "queries" in section:
            left["queries"] = section["queries"] // self._mp
        return left

    def _keep_heads(self) -> None:
        block = self._block
        assert block is not None
        if self._exact_draws:
            sections = list(map(self._left_by_mp, block.sections[block.row]))
            width = sum(section["units"] * section["width"] for section in sections)
            self._exact_draws.keep(block, share_of_sections(sections, self._ranks, self._rank).spans, width)
        if block.groups:
            left = len(even_ranges(block.groups.count, self._mp)[self._mp_rank])
            keep_groups(self._module, block.groups, len(even_ranges(left, self._ranks)[self._rank]))
        elif block.attention and block.heads:
            queries, keys = block.heads.queries // self._mp, max(1, block.heads.keys // self._mp)
            attention = self._module.get_submodule(block.attention.removeprefix(block.name).removeprefix("."))
            keep_heads(attention, replace(block.heads, queries=queries, keys=keys), self._rank, self._ranks)
