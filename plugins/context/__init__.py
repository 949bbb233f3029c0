"""Context parallelism: each sep and cp rank runs a part of every sequence."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from launcher.errors import Problem
from launcher.models.attention import configs_of, wrap_attention
from launcher.models.behaviour import window_of
from launcher.models.blueprint import Blueprint
from launcher.training.batch import TokenShare
from launcher.training.job import Job
from launcher.training.plugin import Plugin

from .features import unsupported
from .ring import ring_attention
from .spans import zigzag
from .ulysses import ulysses_attention, with_whole_mask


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

        job.tokens = TokenShare(sep * (2 * cp if cp > 1 else 1), my_tokens)
        for name, call in job.blueprint.trace.attention.items():
            module, window = job.model.get_submodule(name), window_of(call)
            if cp > 1:
                innermost = partial(ring_attention, job.task, window, job.groups["cp"])
            else:
                innermost = partial(with_whole_mask, job.task, window, module.config._attn_implementation)
            # What these do depends on the microbatch's documents, which compiled code would take as constants.
            wrap_attention(module, torch.compiler.disable(innermost))
            if sep > 1:
                wrap_attention(module, partial(ulysses_attention, job.groups["sep"]))
        # No mask is registered under this name, so the model makes none: it would be for the wrong tokens.
        for config in configs_of(job.model):
            config._attn_implementation = "launcher"
