"""A training rank under supervision: it reports its steps, and agrees with the others on when to stop."""

import time
from dataclasses import replace
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from launcher.checkpoint import folders
from launcher.cluster.rank import stop_requested, tell
from launcher.config.schema.cluster import ClusterConfig
from launcher.jobs.checked_data import check_unchanged
from launcher.jobs.folder import folder_of
from launcher.jobs.layout import Layout
from launcher.placement import Placement
from launcher.training.callback import Callback, Metrics
from launcher.training.loop import train
from launcher.training.trainer import Trainer

_SLACK_SECONDS = 2.0


def train_rank(placement: Placement, layout: Layout) -> bool:
    """Train on the ranks that came, and return whether they stopped early."""
    config = layout.config_on(placement.world)
    if config.bench.enabled:
        from launcher.diagnostics.bench import bench_rank

        bench_rank(config, placement, lambda: tell("progress", (0, config.cluster.timeout)))
        return False
    cluster = config.cluster
    if placement.rank == 0 and layout.least_nodes < layout.config.cluster.nodes:
        # A lost node's lock lasts until the file server gives up on it, which can be long after the other nodes have.
        folders.lock(folder_of(config), cluster.startup_timeout / 2).close()
    if placement.rank == 0:
        check_unchanged(config, folder_of(config))
    supervision = Supervision(cluster)
    config = replace(
        config,
        cluster=replace(config.cluster, timeout=supervision.patience),
        # A used folder was refused before the first start, so a checkpoint there now is this run's own.
        checkpoint=replace(config.checkpoint, resume=config.checkpoint.resume or "auto"),
    )
    if config.script:
        from launcher.jobs.script import script_rank

        return script_rank(config, placement, cluster)
    train(config, placement, [supervision])
    return supervision.stopped_early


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
            tell("stopping")
        limit = self.patience if last or trainer.stopping else self._timeout
        if limit != self._groups_timeout:
            trainer.groups.set_timeout(timedelta(seconds=limit))
            self._groups_timeout = limit
        now = time.monotonic()
        took, self._last_step_ended = now - self._last_step_ended, now
        tell("progress", (trainer.step, limit + 2 * took + _SLACK_SECONDS))
