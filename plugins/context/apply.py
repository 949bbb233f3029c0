"""Making attention, and all else that mixes tokens, work on a part of each sequence."""

from functools import partial

import torch

from launcher import Job
from launcher.toolkit.runtime import wrap_attention

from .mixers import give_whole_rows
from .ring import ring_attention
from .ulysses import ulysses_attention


def split_sequences(job: Job) -> None:
    plan, kinds = job.blueprint.plan, job.blueprint.plain_attention
    for name in job.blueprint.trace.attention:
        if plan.mixer_of(name):
            continue
        module = job.model.get_submodule(name)
        if job.groups.degrees.cp > 1:
            ring = partial(ring_attention, job.task, kinds[name], job.groups["cp"])
            # Its blocks depend on the microbatch's documents, which compiled code would take as constants.
            wrap_attention(module, torch.compiler.disable(ring))
        if job.groups.degrees.sep > 1:
            wrap_attention(module, partial(ulysses_attention, job.groups["sep"]))
    for mixer in plan.mixers:
        give_whole_rows(job, mixer)
