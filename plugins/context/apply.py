"""Making attention work on a part of each sequence."""

from functools import partial

import torch

from launcher import Job
from launcher.toolkit.runtime import wrap_attention

from .ring import ring_attention
from .ulysses import ulysses_attention


def split_attention(job: Job) -> None:
    for name, call in job.blueprint.trace.attention.items():
        module = job.model.get_submodule(name)
        if job.groups.degrees.cp > 1:
            ring = partial(ring_attention, job.task, call.window, job.groups["cp"])
            # Its blocks depend on the microbatch's documents, which compiled code would take as constants.
            wrap_attention(module, torch.compiler.disable(ring))
        if job.groups.degrees.sep > 1:
            wrap_attention(module, partial(ulysses_attention, job.groups["sep"]))
