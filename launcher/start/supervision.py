"""A training rank reports its steps to its agent, and agrees with the other ranks on when to stop."""

import time
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from launcher.cluster.rank import stop_requested, stop_signal, tell
from launcher.config.schema.cluster import ClusterConfig
from launcher.training.callback import Callback, Metrics
from launcher.training.trainer import Trainer

_SLACK_SECONDS = 2.0


class Supervision(Callback):
    """The groups begin with the start-up's limit, which also holds for the first step and for the last save.

    A collective's own timeout misses a hang of all ranks alike, so each step also gives the agent a deadline.
    """

    def __init__(self, cluster: ClusterConfig) -> None:
        self.patience = max(cluster.startup_timeout, cluster.timeout)
        self.stopped_early = False
        self._timeout = cluster.timeout
        self._groups_timeout = self.patience
        self._last_step_ended = time.monotonic()

    def on_start(self, trainer: Trainer) -> None:
        self._last_step_ended = time.monotonic()
        trainer.interrupted = partial(self._interrupted, trainer)
        trainer.flags["stop"] = stop_requested
        tell("progress", (trainer.step, self.patience))

    def _interrupted(self, trainer: Trainer) -> bool:
        tell("progress", (trainer.step, self.patience))
        stop = torch.tensor([int(stop_requested())], device="cpu")
        dist.all_reduce(stop, dist.ReduceOp.MAX, trainer.groups.control)
        if stop:
            trainer.raised.add("stop")
        return bool(stop)

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        last = trainer.step >= trainer.config.train.steps
        if "stop" in trainer.raised and not last:
            trainer.stopping = self.stopped_early = True
            tell("stopping", stop_signal())
        limit = self.patience if last or trainer.stopping else self._timeout
        if limit != self._groups_timeout:
            trainer.groups.set_timeout(timedelta(seconds=limit))
            self._groups_timeout = limit
        now = time.monotonic()
        took, self._last_step_ended = now - self._last_step_ended, now
        tell("progress", (trainer.step, limit + 2 * took + _SLACK_SECONDS))
