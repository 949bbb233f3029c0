"""Context parallelism: each sep and cp rank runs a part of every sequence."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from launcher.errors import Problem
from launcher.models.analysis.behaviour import window_of
from launcher.models.attention import wrap_attention
from launcher.models.blueprint import Blueprint
from launcher.plugin import Plugin
from launcher.training.job import Job

from .features import unsupported
from .ring import ring_attention, zigzag
from .ulysses import ulysses_attention


class ContextPlugin(Plugin):
    order = 10
    serves = ("sep", "cp")

    def wanted(self) -> bool:
        return self.degrees.sep * self.degrees.cp > 1

    def group_kinds(self) -> list[str]:
        return [axis for axis in ("sep", "cp") if getattr(self.degrees, axis) > 1]

    def check(self, blueprint: Blueprint) -> Iterator[Problem]:
        for axis in self.group_kinds():
            for cause, fix in unsupported(blueprint, axis, self.config.data.seq_len):
                yield Problem(f"parallel.{axis}", f"{axis} cannot compute this model exactly: {cause}", fix)

    def apply(self, job: Job) -> None:
        sep, cp, at = self.degrees.sep, self.degrees.cp, job.groups.at

        def my_tokens(length: int) -> np.ndarray:
            spans = zigzag(length, cp, at["cp"])
            return np.split(np.concatenate([np.arange(span.start, span.stop) for span in spans]), sep)[at["sep"]]

        job.tokens = replace(job.tokens, multiple=sep * (2 * cp if cp > 1 else 1), select=my_tokens)
        for name, call in job.blueprint.trace.attention.items():
            module = job.model.get_submodule(name)
            if cp > 1:
                ring = partial(ring_attention, job.task, window_of(call), job.groups["cp"])
                # Its blocks depend on the microbatch's documents, which compiled code would take as constants.
                wrap_attention(module, torch.compiler.disable(ring))
            if sep > 1:
                wrap_attention(module, partial(ulysses_attention, job.groups["sep"]))
