"""Pipeline parallelism: each rank runs some of the layers, and microbatches pass through them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from launcher.errors import Problem
from launcher.models.blueprint import Blueprint
from launcher.models.layout import cut_by_pp, stage_layers, stage_ranks
from launcher.plugin import Plugin
from launcher.training.job import Job

from .order import fits
from .schedule import Pipeline
from .stages import cut_into_stages


class PipelinePlugin(Plugin):
    order = 40
    serves = ("pp",)

    def wanted(self) -> bool:
        return self.degrees.pp > 1 and self.config.engine.name == "torch"

    def group_kinds(self) -> list[str]:
        return ["pp"]

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        parallel = self.config.parallel
        stages, layers = len(stage_ranks(parallel)), len(blueprint.parts.layers)
        what = f"pp={parallel.pp} with schedule={parallel.schedule} makes {stages} stages"
        if blueprint.parts.not_a_chain:
            cause = f"the model cannot be cut into stages: {blueprint.parts.side_channel}"
            yield Problem("parallel.pp", cause, "use parallel.sharding instead")
        elif stages > layers:
            most = layers // (stages // parallel.pp)
            fix = f"use parallel.pp={max(most, 1)} or less"
            fix += ", or parallel.schedule=1f1b" if parallel.pp <= layers else ""
            yield Problem("parallel.pp", f"{what}, and the model has {layers} layers", fix)
        elif (counts := parallel.stage_layers) and (len(counts) != stages or sum(counts) != layers or min(counts) < 1):
            balanced = [len(span) for span in stage_layers(blueprint.cuts(), replace(parallel, stage_layers=None))]
            fix = f"give {stages} counts above 0 that add up to {layers}, such as {balanced}"
            yield Problem("parallel.stage_layers", f"{what} of the model's {layers} layers, not {counts}", fix)
        yield from self._batch_problems(stages)

    def _batch_problems(self, stages: int) -> Iterator[Problem]:
        parallel, train = self.config.parallel, self.config.train
        unit = train.micro_batch * self.degrees.data_parallel_size
        microbatches = train.global_batch // unit
        if train.global_batch % unit == 0 and not fits(parallel, microbatches):
            enough = next(n for n in count(microbatches) if fits(parallel, n))
            need = (
                f"at least {enough}" if microbatches < stages else f"a number that fills whole rounds, such as {enough}"
            )
            yield Problem(
                "train.global_batch",
                f"{train.global_batch} sequences make {microbatches} microbatches of {train.micro_batch} for each "
                f"pipeline, and schedule={parallel.schedule} at pp={parallel.pp} needs {need}",
                f"use train.global_batch={enough * unit}, or parallel.schedule=gpipe, which takes any number",
            )

    def apply(self, job: Job) -> None:
        cuts, index = job.blueprint.cuts(), job.groups.at["pp"]
        layers, ranks = stage_layers(cuts, self.config.parallel), stage_ranks(self.config.parallel)
        stages = cut_into_stages(job, layers, [stage for stage, rank in enumerate(ranks) if rank == index])
        for name, shard in list(job.shards.items()):
            job.keep(name, cut_by_pp(shard, cuts["tensors"][name], layers, ranks, index))
        pipeline = Pipeline(job, stages, ranks)
        job.run_microbatches, job.run_forward = pipeline.run, pipeline.run_forward
