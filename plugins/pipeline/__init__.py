"""Pipeline parallelism: each rank runs some of the layers, and microbatches pass through them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING

from launcher import Plugin, Problem, Shard
from launcher.toolkit import Case, Costs, ModelPlan, Options, Overrides, RankLayout, choose_from, microbatch_count

from .costs import PipelineCosts
from .cuts import cut_by_pp, stage_layers
from .schedules import SCHEDULES, Schedule, schedule_of

if TYPE_CHECKING:
    from launcher import Blueprint, Job


_MOST_BUBBLE = 0.2


class PipelinePlugin(Plugin):
    order = 40
    keeps_dropout_exact = True
    takes_joined_rows = True
    serves = ("pp",)
    searched = ("parallel.schedule", "parallel.stages_per_rank")
    preload = (f"{__name__}.executor",)

    @property
    def schedule(self) -> Schedule:
        return schedule_of(self.config, self.degrees.pp)

    def wanted(self) -> bool:
        return self.degrees.pp > 1 and self.config.engine.name == "torch"

    def check_settings(self) -> Iterator[Problem]:
        if (name := self.config.parallel.schedule) not in SCHEDULES:
            yield Problem("parallel.schedule", f"cannot be {name!r}", choose_from(name, list(SCHEDULES)))

    def check_layout(self, plan: ModelPlan) -> Iterator[Problem]:
        pp, counts = self.degrees.pp, self.config.parallel.stage_layers
        stages, layers = len(self.schedule.stage_ranks()), len(plan.layer_costs)
        what = f"pp={pp} with schedule={self.config.parallel.schedule} makes {stages} stages"
        if stages > layers:
            fix = f"use parallel.pp={max(1, layers // (stages // pp))} or less"
            if pp <= layers:
                fix += ", or parallel.schedule=1f1b"
            yield Problem("parallel.pp", f"{what}, and the model has {layers} layers", fix)
        elif counts and (len(counts) != stages or sum(counts) != layers or min(counts) < 1):
            balanced = [len(span) for span in stage_layers(plan, stages)]
            fix = f"give {stages} counts above 0 that add up to {layers}, such as {balanced}"
            yield Problem("parallel.stage_layers", f"{what} of the model's {layers} layers, not {counts}", fix)

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        if blueprint.plan.no_stages:
            cause = f"the model cannot be cut into stages: {blueprint.plan.no_stages}"
            yield Problem("parallel.pp", cause, "use parallel.sharding instead")
        else:
            yield from self.check_layout(blueprint.plan)
        train, schedule, microbatches = self.config.train, self.schedule, microbatch_count(self.config, self.degrees)
        if microbatches * self._rows == train.global_batch and not schedule.fits(microbatches):
            enough = next(n for n in count(microbatches) if schedule.fits(n))
            need = f"a number that fills whole rounds, such as {enough}"
            if microbatches < len(schedule.stage_ranks()):
                need = f"at least {enough}"
            yield Problem(
                "train.global_batch",
                f"{train.global_batch} sequences make {microbatches} microbatches of {train.micro_batch} for each "
                f"pipeline, and schedule={self.config.parallel.schedule} at pp={self.degrees.pp} needs {need}",
                f"use train.global_batch={enough * self._rows}, or parallel.schedule=gpipe, which takes any number",
            )

    def warnings(self) -> Iterator[str]:
        pp, microbatches = self.degrees.pp, microbatch_count(self.config, self.degrees)

        def bubble(microbatches: int) -> float:
            return round(1 - microbatches / self.schedule.seconds([1.0] * pp, microbatches), 6)

        if bubble(microbatches) > _MOST_BUBBLE:
            # Every schedule takes a multiple of pp from 2 pp on.
            enough = next(n for n in count(2 * pp, pp) if bubble(n) <= _MOST_BUBBLE)
            yield (
                f"with {microbatches} microbatches a step, the pipeline's bubble is {bubble(microbatches):.0%} of the "
                f"time; train.global_batch={enough * self._rows} makes it {bubble(enough):.0%}"
            )

    def arrange(self, layout: RankLayout) -> None:
        layout.stage_ranks = self.schedule.stage_ranks()
        layout.stage_layers = stage_layers(layout.plan, len(layout.stage_ranks), self.config.parallel.stage_layers)

    def cut(self, shard: Shard, layout: RankLayout) -> Shard | None:
        return cut_by_pp(shard, layout)

    def group_kinds(self) -> list[str]:
        return ["pp"]

    def apply(self, job: Job) -> None:
        from .executor import Pipeline

        pipeline = Pipeline(job, self.schedule)
        job.run_microbatches, job.run_forward = pipeline.run, pipeline.run_forward

    def costs(self, case: Case) -> Costs:
        return PipelineCosts(case, self.schedule)

    def variants(self, options: Options) -> list[Overrides]:
        variants: list[Overrides] = []
        for name in options("parallel.schedule", list(SCHEDULES)):
            if SCHEDULES[name].stage_counts:
                counts = options("parallel.stages_per_rank", SCHEDULES[name].stage_counts)
                variants += [{"parallel.schedule": name, "parallel.stages_per_rank": stages} for stages in counts]
            else:
                variants.append({"parallel.schedule": name})
        return variants

    def remedies(self) -> Iterator[Overrides]:
        if self.wanted() and self.config.parallel.schedule != "1f1b":
            yield {"parallel.schedule": "1f1b"}

    def growth(self, ranks_per_node: int) -> Iterator[Overrides]:
        yield {"parallel.pp": 2 * self.degrees.pp}

    @property
    def _rows(self) -> int:
        """What one more microbatch for each pipeline adds to the global batch."""
        return self.config.train.micro_batch * self.degrees.data_parallel_size
