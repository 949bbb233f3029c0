"""Tensor parallelism: each mp rank holds some heads, some of each width, and some of the vocabulary."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace

from launcher.errors import Problem
from launcher.models.blueprint import Blueprint
from launcher.models.layout import cut_by_mp, stage_layers, stage_ranks
from launcher.models.lora import is_adapter
from launcher.plugin import Plugin
from launcher.training.job import Job

from .blocks import split_layers
from .vocabulary import split_vocabulary

log = logging.getLogger(__name__)


class TensorPlugin(Plugin):
    order = 20
    serves = ("mp",)

    def wanted(self) -> bool:
        return self.degrees.mp > 1

    def group_kinds(self) -> list[str]:
        return ["mp"]

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        mp, splits, cuts = self.degrees.mp, blueprint.splits, blueprint.cuts()["tensors"]
        yield from splits.problems
        if not splits.blocks and not splits.experts:
            cause = f"no part of a {blueprint.hf_config.model_type} layer is known to be safe to split"
            yield Problem("parallel.mp", cause, "use parallel.sharding or parallel.pp instead")
            return
        limits = [(block.heads.queries, "query heads") for block in splits.blocks if block.heads] + [
            (section.get("queries", section["units"]), f"slices of {name}")
            for name, cut in cuts.items()
            if not (cut.get("expert") and self.degrees.ep > 1)
            for section in cut.get("sections", ())
        ]
        limit, what = min(limits, key=lambda pair: pair[0], default=(mp, ""))
        if mp > limit:
            fix = f"use parallel.mp={limit} or less, and give the other ranks to parallel.sharding or parallel.pp"
            yield Problem("parallel.mp", f"mp={mp} is more than the model's {limit} {what}", fix)
        elif block := blueprint.unsplittable_by(mp):
            fix = f"use an mp that divides its heads, or give {block} the style replicated in model.plan.styles"
            yield Problem("parallel.mp", f"the code of {block} does not compute the same on {mp} ranks' slices", fix)
        if self.config.parallel.sequence_parallel:
            yield from self._sequence_problems(blueprint)
        whole = {
            re.sub(r"\.\d+\.", ".*.", name)
            for name, cut in cuts.items()
            if not cut.keys() & {"sections", "buffer", "in_block"}
            and not (cut.get("expert") and self.degrees.ep > 1)
            and len(blueprint.shapes[name]) > 1
            and not is_adapter(name)
            and not any(name.startswith(f"{tower}.") for tower in blueprint.idle)
            and min(blueprint.shapes[name]) > 1
            and name.rpartition(".")[0] not in blueprint.parts.routers
            and not (splits.vocabulary and name.rpartition(".")[0] in blueprint.parts.before)
        }
        if whole:
            log.warning("mp cannot safely split these, so every mp rank holds them whole: %s", ", ".join(sorted(whole)))

    def _sequence_problems(self, blueprint: Blueprint) -> Iterator[Problem]:
        region, layers, parallel = blueprint.region, blueprint.parts.layers, self.config.parallel
        if (reason := blueprint.needs_whole_sequences) or not region:
            where = f"from {region.begin} to {region.end}" if region else "between the layers"
            cause = f"the sequence cannot be split {where}: {reason}"
            yield Problem("parallel.sequence_parallel", cause, "use parallel.sequence_parallel=false")
        elif region.layers != layers and len(stage_ranks(parallel)) <= len(layers):
            # All stages pass on a tensor of one shape.
            for stage in stage_layers(blueprint.cuts(), parallel)[1:]:
                if outside := set(layers[stage.start - 1 : stage.start + 1]) - set(region.layers):
                    cause = f"a pipeline cut beside {min(outside)} is not between {region.begin} and {region.end}"
                    fix = (
                        "put sequence_begin on the first stage and sequence_end on the last: see parallel.stage_layers"
                    )
                    yield Problem("model.plan.styles", cause, fix)
                    return

    def apply(self, job: Job) -> None:
        cuts, sequence_parallel = job.blueprint.cuts()["tensors"], self.config.parallel.sequence_parallel
        for name, shard in list(job.shards.items()):
            job.keep(name, cut_by_mp(shard, cuts[name], self.degrees, job.groups.at["mp"], sequence_parallel))
        split_layers(job)
        if job.blueprint.splits.vocabulary:
            split_vocabulary(job)
        if sequence_parallel:
            job.tokens = replace(job.tokens, multiple=job.tokens.multiple * self.degrees.mp)
        job.task.reports_loss &= job.groups.at["mp"] == 0
