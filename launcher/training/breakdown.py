"""Where a step's time goes on each rank, and what each sends: measured now and then, into `ranks.jsonl`."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch.distributed as dist

from launcher.cluster.network import host_name
from launcher.comm.collectives import all_gather
from launcher.comm.device import to_device
from launcher.comm.interception import intercepting
from launcher.comm.meter import Meter
from launcher.run.folder import RANKS, STARTS, writing
from launcher.topology import GROUP_KINDS
from launcher.topology.axes import LAYER_AXIS
from launcher.training.callback import Callback, Metrics
from launcher.training.stragglers import Stragglers
from launcher.training.trainer import Trainer

PARTS = ("data_seconds", "compute_seconds", "communication_seconds", "bubble_seconds")
_KINDS = (*GROUP_KINDS, "world", "other")
_WARM_UP_STEPS = 2


class Breakdown(Callback):
    """A measured step's metrics get the mean of each part over the ranks. Each start is noted in `starts.jsonl`."""

    def __init__(self, run_dir: Path, ranks_per_node: int) -> None:
        self._run_dir, self._ranks_per_node = run_dir, ranks_per_node
        self._first_step = 0
        self._meter: Meter | None = None
        self._is_due = False
        """Whether the step is one that is recorded. Others are measured only to follow a slow rank."""

    def on_start(self, trainer: Trainer) -> None:
        groups, steps = trainer.groups, trainer.config.train.steps
        self._started = time.time()
        self._first_step = min(trainer.step + _WARM_UP_STEPS + 1, steps)
        ranks: list[Any] = [None] * groups.topology.world
        dist.all_gather_object(ranks, (host_name(), _work(trainer)), group=groups.control)
        self._hosts, work = zip(*ranks, strict=True)
        names = [groups.topology.describe(rank) for rank in range(len(ranks))]
        self._stragglers = Stragglers(work, names, self._hosts, warns=groups.rank == 0)
        if groups.rank == 0 and trainer.step < steps:
            where = {"ranks_per_node": self._ranks_per_node, "device": groups.device.type}
            start = {"time": self._started, "step": trainer.step, "degrees": asdict(groups.degrees), **where}
            self._append(STARTS, start)

    @contextmanager
    def around_step(self, trainer: Trainer) -> Iterator[None]:
        groups, every, step = trainer.groups, trainer.config.profile.every, trainer.step + 1
        self._is_due = bool(every) and (step % every == 0 or step == self._first_step)
        if not self._is_due and not self._stragglers.wants_next_step:
            yield
            return
        self._meter = Meter({groups.saving: None, groups.control: None} | groups.kinds, groups.device)
        with self._meter.measuring(), intercepting(self._meter) if trainer.config.profile.intercept else nullcontext():
            yield

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        meter, self._meter = self._meter, None
        if meter is None:
            return
        groups, waited = trainer.groups, meter.waited()
        # A stage idles while it waits for its neighbours, and at the step's end, where all ranks meet.
        bubble = 0.0
        if groups.degrees.size(LAYER_AXIS) > 1:
            bubble = waited.get(LAYER_AXIS, 0.0) + waited.get("world", 0.0)
        busy = max(0.0, metrics["step_seconds"] - trainer.data_seconds - sum(waited.values()))
        seconds = (trainer.data_seconds, busy, max(0.0, sum(waited.values()) - bubble), bubble)
        by_kind = [figures.get(kind, 0.0) for figures in (waited, meter.sent) for kind in _KINDS]
        mine = to_device(np.array([[*seconds, *by_kind, trainer.tokens_read]]), groups.device)
        table = all_gather(mine, groups.world).cpu()
        table, tokens = table[:, :-1], table[:, -1]
        self._stragglers.observe((table[:, 0] + table[:, 1]).tolist(), tokens.tolist())
        if groups.rank == 0 and self._is_due:
            ranks = [_described(host, row) for host, row in zip(self._hosts, table.tolist(), strict=True)]
            metrics |= {part: fmean(rank[part] for rank in ranks) for part in PARTS}
            self._append(RANKS, {"step": trainer.step, "start": self._started, "ranks": ranks})

    def _append(self, name: str, line: dict[str, Any]) -> None:
        with writing(self._run_dir / name), (self._run_dir / name).open("a") as file:
            file.write(json.dumps(line) + "\n")


def _work(trainer: Trainer) -> tuple[int, int]:
    """Equal for ranks that should be equally fast: their stage, and their weights to within about a tenth."""
    elements = sum(shard.numel for shard in trainer.job.shards.values())
    return trainer.groups.at[LAYER_AXIS], round(10 * math.log1p(elements))


def _described(host: str, row: list[float]) -> dict[str, Any]:
    seconds, waited, sent = row[: len(PARTS)], row[len(PARTS) : -len(_KINDS)], row[-len(_KINDS) :]
    return {
        "host": host,
        **dict(zip(PARTS, seconds, strict=True)),
        "waited_seconds": {kind: took for kind, took in zip(_KINDS, waited, strict=True) if took},
        "sent_bytes": {kind: round(count) for kind, count in zip(_KINDS, sent, strict=True) if count},
    }
