"""Applying the plugins in turn, so that none undoes another's work in silence."""

import weakref
from functools import partial
from types import FunctionType
from typing import Any

from launcher.errors import Problem, RequestError
from launcher.plugin import Plugin
from launcher.training.job import Job
from launcher.training.linear import Linear

_STEPS = ("run_microbatches", "run_forward", "make_sync", "make_engine")


def apply_plugins(job: Job) -> None:
    """A plugin may wrap what an earlier one has put in a `forward` or in a step of the job. It may not drop it.

    A wrapper holds on to what it wraps, so what nobody holds any more has been dropped.
    """
    authors = dict.fromkeys(_replaced_forwards(job), "train.compile or train.recompute")
    for plugin in job.layout.plugins:
        before = {place: weakref.ref(getattr(*slot)) for place, slot in _slots(job).items()}
        _cut(job, plugin)
        plugin.apply(job)
        job.drop_unheld()
        for place, (owner, attribute) in _slots(job).items():
            if place in before and before[place]() is getattr(owner, attribute):
                continue
            if place in authors and place in before and before[place]() is None:
                cause = f"{type(plugin).__name__} replaces {place}, and so would undo the work of {authors[place]}"
                raise RequestError(Problem("plugins", cause, "make it call what was there before, or leave one out"))
            authors[place] = type(plugin).__name__
            if isinstance(getattr(owner, attribute), type | FunctionType):
                # Its module holds a class or a function too, so we watch a wrapper that nobody else has.
                setattr(owner, attribute, partial(getattr(owner, attribute)))


def _cut(job: Job, plugin: Plugin) -> None:
    """The same cuts as `RankLayout.shard`, a plugin at a time, since each applies itself to what the earlier left."""
    for name, shard in list(job.shards.items()):
        kept = plugin.cut(shard, job.layout)
        if kept is None:
            # It stays in its module until `apply` has run, which may put a stand-in there that reads its shape.
            del job.shards[name]
        else:
            job.keep(name, kept)


def _replaced_forwards(job: Job) -> dict[str, tuple[Any, str]]:
    """Without those of `Linear`, which gives way to anyone."""
    return {
        f"the forward of {name}": (module, "forward")
        for name, module in job.model.named_modules()
        if name and "forward" in vars(module) and not isinstance(getattr(module.forward, "__self__", None), Linear)
    }


def _slots(job: Job) -> dict[str, tuple[Any, str]]:
    steps = {f"job.{step}": (job, step) for step in _STEPS}
    return _replaced_forwards(job) | steps | {"the loss": (job.task, "cross_entropy")}
