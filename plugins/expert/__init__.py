"""Expert parallelism: each ep rank holds some of the experts, and tokens travel to theirs and back."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from launcher.errors import Problem
from launcher.models.blueprint import Blueprint
from launcher.models.layout import cut_by_ep
from launcher.plugin import Plugin
from launcher.shards import even_ranges
from launcher.training.job import Job
from launcher.training.layers import for_any_count

from .exchange import Compute, compute, dispatch, dispatch_own_tokens
from .grouped import by_grouped_matmuls, by_own_forward


class ExpertPlugin(Plugin):
    order = 30
    serves = ("ep",)

    def wanted(self) -> bool:
        return self.degrees.ep > 1 and self.config.engine.name == "torch"

    def group_kinds(self) -> list[str]:
        return ["ep", "dp"]

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        ep, modules = self.degrees.ep, [blueprint.model.get_submodule(name) for name in blueprint.parts.experts]
        if not modules:
            cause = f"ep={ep} splits experts, and this {blueprint.hf_config.model_type} model has none that it can"
            yield Problem("parallel.ep", cause, "use parallel.ep=1, or a mixture-of-experts model such as tiny_moe")
        elif ep > (count := min(module.num_experts for module in modules)):
            yield Problem(
                "parallel.ep", f"ep={ep} is more than the {count} experts", f"use parallel.ep={count} or less"
            )
        elif any(len(weight) != module.num_experts for module in modules for weight in module.parameters()):
            yield Problem("parallel.ep", "the model's experts share parameters", "use parallel.sharding instead")

    def apply(self, job: Job) -> None:
        group, cuts = job.groups["ep"], job.blueprint.cuts()["tensors"]
        for name, shard in list(job.shards.items()):
            if cuts[name].get("expert"):
                job.keep(name, cut_by_ep(shard, group.size(), group.rank()))
        tokens_are_shared = self.degrees.mp > 1 and not self.config.parallel.sequence_parallel
        if tokens_are_shared:
            job.tokens = replace(job.tokens, multiple=job.tokens.multiple * self.degrees.mp)
        for name in job.blueprint.parts.experts:
            experts = job.model.get_submodule(name)
            shares = even_ranges(experts.num_experts, group.size())
            experts.num_experts = len(shares[group.rank()])
            forward = partial(dispatch, self._local_compute(experts), shares, group)
            experts.forward = partial(dispatch_own_tokens, job.groups["mp"], forward) if tokens_are_shared else forward

    def _local_compute(self, experts: Any) -> Compute:
        if experts.config._experts_implementation not in ("grouped_mm", "auto") or "forward" in vars(experts):
            return partial(compute, partial(by_own_forward, experts.forward))
        local, train = partial(by_grouped_matmuls, experts), self.config.train
        if not train.compile:
            return partial(compute, local)
        return for_any_count(partial(torch.compile(compute, backend=train.compile_backend), local), counted=1)
