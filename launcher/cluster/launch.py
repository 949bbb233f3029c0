"""The record of a checked start, which is all that a site and its ranks are given."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from launcher.config import Config, thaw
from launcher.config.changes import changed
from launcher.config.checks import batch_problems
from launcher.config.limits import check_ranks_here
from launcher.errors import Problem, RequestError
from launcher.run.checked_data import CheckedData
from launcher.run.folder import CONFIG, MODEL_PLAN, folder_of
from launcher.topology import Topology, requested_ranks, resolve_degrees, resolve_topology
from launcher.topology.nodes import WHAT_SHRINKS, is_elastic, least_nodes, shrink_to

Learnt = dict[str, Any]
"""Config keys whose values a start found out, such as `cluster.nodes` or `model.revision`. Plain JSON."""


@dataclass(frozen=True)
class Launch:
    """A run on all of `cluster.nodes`, which also knows how to run on fewer."""

    asked: Config
    """The config as it was composed."""
    learnt: Learnt
    ranks_per_node: int
    resume: str | None = None
    """The command that continues the run. This and `data` are for the run folder, so only the leader has them."""
    data: CheckedData | None = None
    model_plan: dict[str, Any] | None = None
    """Plain JSON that reaches every rank."""
    left_open: dict[str, Any] = field(default_factory=dict)
    """The request's own values of the keys that the model and the memory have settled."""

    @cached_property
    def config(self) -> Config:
        return changed(self.asked, self.learnt)

    @property
    def folder(self) -> Path:
        return folder_of(self.config)

    @property
    def least_nodes(self) -> int:
        return least_nodes(self.config.cluster)

    @property
    def is_elastic(self) -> bool:
        return is_elastic(self.config.cluster)

    def learning(self, keys: Learnt) -> Self:
        return replace(self, learnt=self.learnt | keys)

    def topology(self, world: int | None = None) -> Topology:
        world = world or self.ranks_per_node * self.config.cluster.nodes
        return resolve_topology(self.config_on(world).parallel, world)

    def config_on(self, world: int) -> Config:
        if world == self.ranks_per_node * self.config.cluster.nodes:
            return self.config
        smaller = shrink_to(self.config, self.ranks_per_node, world // self.ranks_per_node)
        assert smaller is not None
        return smaller

    def usable(self, nodes: int) -> int:
        """The most nodes, up to `nodes`, that the degrees and the global batch fit. The rest stay spare."""
        return next((count for count in range(nodes, 0, -1) if shrink_to(self.config, self.ranks_per_node, count)), 0)

    def problems(self) -> Iterator[Problem]:
        """Why the global batch does not fit these ranks, or the run cannot shrink to `cluster.min_nodes`."""
        degrees, nodes = self.topology().degrees, self.config.cluster.nodes
        misfits = list(batch_problems(self.config, degrees.data_parallel_size))
        yield from misfits
        if self.least_nodes > nodes:
            cause = f"{self.least_nodes} is above cluster.nodes, {nodes}"
            yield Problem("cluster.min_nodes", cause, "make cluster.nodes the most that the run may use")
        elif not misfits and not self.usable(self.least_nodes):
            least = next(count for count in range(1, nodes + 1) if self.usable(count))
            cause = f"{degrees} with its global batch cannot shrink to {self.least_nodes} node(s)"
            yield Problem("cluster.min_nodes", cause, f"use cluster.min_nodes={least}; {WHAT_SHRINKS}")


def read_launch(folder: Path, has_devices: bool) -> Launch:
    """The launch that a start froze in `folder`."""
    config, plan = thaw(folder / CONFIG), folder / MODEL_PLAN
    model_plan = json.loads(plan.read_text()) if plan.exists() else None
    return Launch(config, {"run.dir": str(folder)}, ranks_per_node(config, has_devices), model_plan=model_plan)


def ranks_per_node(config: Config, has_devices: bool, gpus_asked: int | None = None) -> int:
    """From this machine's devices if it `has_devices` like the run's nodes, and otherwise from the config alone."""
    cluster = config.cluster
    if has_devices:
        from launcher.comm.device import count_ranks

        ranks = (count_ranks(config) or resolve_degrees(config.parallel).world) // cluster.nodes
        check_ranks_here(ranks)
        return ranks
    ranks = (requested_ranks(config) or resolve_degrees(config.parallel).world) // cluster.nodes
    gpus = 0 if cluster.device == "cpu" else cluster.gpus_per_node or gpus_asked or 0
    if 0 < gpus < ranks and cluster.backend != "gloo":
        cause = f"{ranks} ranks on a node need as many GPUs under NCCL, and it asks for {gpus}"
        fix = "ask for more, or use cluster.device=cpu, or cluster.backend=gloo to let ranks share a GPU"
        raise RequestError(Problem("cluster.gpus_per_node", cause, fix))
    return ranks
