"""Making the model work on an mp rank's shards."""

from functools import partial

import torch
from torch import Tensor

from launcher import Job, Shard
from launcher.compat.torch import foreach_copy_
from launcher.toolkit.runtime import collectives

from .blocks import split_layers
from .cuts import copies_are_made_equal, may_drift
from .vocabulary import split_vocabulary


def split_model(job: Job) -> None:
    split_layers(job)
    if job.blueprint.plan.splits_vocabulary:
        split_vocabulary(job)
    if job.groups.at["mp"] > 0:
        job.task.reports_loss = False
    if copies_are_made_equal(job.config, job.groups.device.type):
        job.gradient_hooks.append(partial(make_copies_equal, job))


def make_copies_equal(job: Job, shards: list[Shard], grads: list[Tensor]) -> None:
    """Give all mp ranks the first one's gradient of each tensor that they all hold, and all compute in full.

    A GPU's atomic sums and autotuned kernels round differently on each rank, and the copies would drift apart.
    """
    pairs = [(held, grad) for held, grad in zip(shards, grads, strict=True) if held.name in job.shards]
    copies = [grad.view(-1) for held, grad in pairs if held.pieces and may_drift(job.shards[held.name], job.layout)]
    if copies:
        flat = torch.cat(copies)
        collectives.broadcast(flat, job.groups["mp"])
        foreach_copy_(copies, flat.split([len(copy) for copy in copies]))
