"""Making each module of experts send its tokens to their ranks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher import Job
from launcher.toolkit import even_ranges
from launcher.toolkit.runtime import by_grouped_matmuls, for_any_count, runs_grouped

from .exchange import Compute, compute, dispatch, dispatch_own_tokens


def split_experts(job: Job, mp_shares_tokens: bool) -> None:
    group = job.groups["ep"]
    for name in job.blueprint.parts.experts:
        experts = job.model.get_submodule(name)
        shares = even_ranges(experts.num_experts, group.size())
        experts.num_experts = len(shares[group.rank()])
        forward = partial(dispatch, _local_compute(job, experts), shares, group)
        experts.forward = partial(dispatch_own_tokens, job.groups["mp"], forward) if mp_shares_tokens else forward


def _local_compute(job: Job, experts: Any) -> Compute:
    if not runs_grouped(experts) or "forward" in vars(experts):
        return partial(compute, partial(_by_own_forward, experts.forward))
    local, train = partial(by_grouped_matmuls, experts), job.config.train
    if not train.compile:
        return partial(compute, local)
    return for_any_count(partial(torch.compile(compute, backend=train.compile_backend), local), counted=1)


def _by_own_forward(forward: Any, tokens: Tensor, ids: Tensor, counts: Tensor) -> Tensor:
    """For experts whose sizes no grouped matmul takes."""
    return forward(tokens, ids[:, None], tokens.new_ones(tokens.shape[0], 1))
