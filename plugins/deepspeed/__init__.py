"""DeepSpeed ZeRO as the engine, on our process groups."""

import os
from collections.abc import Iterator
from importlib.util import find_spec

from launcher.comm.device import device_type
from launcher.errors import Problem
from launcher.models.blueprint import Blueprint
from launcher.models.layout import stays_fp32
from launcher.plugin import Plugin
from launcher.training.job import Job, compute_dtype

from .settings import override_problems, zero_axis


class DeepSpeedPlugin(Plugin):
    order = 60
    serves = ("deepspeed", "sharding", "pp", "ep")

    def wanted(self) -> bool:
        return self.config.engine.name == "deepspeed"

    def group_kinds(self) -> list[str]:
        return [zero_axis(self.degrees), "dp", "sep", "mp"]

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        degrees, stage = self.degrees, self.config.parallel.sharding_stage
        if find_spec("deepspeed") is None:
            yield Problem("engine", "DeepSpeed is not installed", "run: pip install 'parallel-launcher[deepspeed]'")
        hybrid = degrees.dp > 1 and degrees.sharding > 1 and stage < 3
        nearest = (
            f"parallel.dp=1 parallel.pp=1 parallel.ep=1 parallel.sharding={degrees.dp * degrees.pp * degrees.sharding}"
        )
        for axis, what in (("pp", "pipelines"), ("ep", "expert parallelism")):
            if getattr(degrees, axis) > 1:
                yield Problem(f"parallel.{axis}", f"engine=deepspeed has no {what}", f"use engine=torch, or {nearest}")
        if hybrid:
            cause = f"DeepSpeed has no hybrid of dp={degrees.dp} and sharding={degrees.sharding} at ZeRO stage {stage}"
            yield Problem("parallel.dp", cause, f"use engine=torch, or parallel.sharding_stage=3, or {nearest}")
        on_cpu = self.config.cluster.name == "local" and device_type(self.config.cluster) == "cpu"
        if on_cpu and self.config.train.precision == "fp16":
            yield Problem("train.precision", "DeepSpeed runs fp16 on GPUs only", "use bf16, or engine=torch")
        dtype = compute_dtype(self.config.train.precision, "cpu" if on_cpu else "cuda")
        cuts = blueprint.cuts()["tensors"]
        if kept := [name for name, cut in cuts.items() if stays_fp32(cut, dtype) and not cut.get("buffer")]:
            cause = f"the model's class keeps {kept[0]} in fp32, and DeepSpeed gives all parameters one type"
            yield Problem("engine", cause, "use engine=torch, or train.precision=fp32")
        yield from override_problems(self.config)

    def apply(self, job: Job) -> None:
        # DeepSpeed reads these as it is imported, and would otherwise choose a device of its own.
        device = job.groups.device
        os.environ |= {"DS_ACCELERATOR": device.type} | (
            {"LOCAL_RANK": str(device.index)} if device.type == "cuda" else {}
        )
        from .engine import DeepSpeedEngine

        job.make_engine = DeepSpeedEngine
