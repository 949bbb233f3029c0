"""`parallel=auto`: a launch on the layout that the search ranks first."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from math import lcm
from typing import TYPE_CHECKING

from launcher.cluster.slurm.allocation import current_allocation, current_step
from launcher.config import Config
from launcher.errors import Problem, RequestError, collect

if TYPE_CHECKING:
    from launcher.jobs.attend import Request
    from launcher.planning.search import Search

_log = logging.getLogger(__name__)
# The search finds layouts only nearly in order, so a few are traced before the first is taken.
_COMPARED = 5


def search_layouts(config: Config, argv: Sequence[str]) -> Search:
    """On `cluster.nodes` nodes. Each has a rank a GPU, or a rank a core, unless the config says how many."""
    from launcher.hardware import find_hardware
    from launcher.planning.model import Model
    from launcher.planning.plan import Nodes, requested_nodes
    from launcher.planning.search import Search
    from launcher.planning.space import fixed_keys
    from launcher.topology import resolve_degrees

    cluster, hardware = config.cluster, find_hardware(config)
    if cluster.gpus_per_node or cluster.ranks_per_node != "auto":
        nodes = requested_nodes(config, hardware)
    else:
        unit = 1 if hardware.device == "cuda" else lcm(resolve_degrees(config.parallel).world, cluster.nodes)
        world = max(1, cluster.nodes * hardware.devices_per_node // unit) * unit
        nodes = Nodes(hardware, world, world // cluster.nodes)
    return Search(config, nodes, Model(config), fixed_keys(config, argv)).run()


def choose_layout(config: Config, argv: Sequence[str]) -> None:
    """Carry out `parallel=auto` on `config`, which is then frozen as the layout that was chosen."""
    from launcher.config.changes import as_overrides, changed
    from launcher.planning.text import nothing_fits

    search = search_layouts(replace(config, tune=replace(config.tune, top=_COMPARED)), argv)
    if not search.candidates:
        cause, *fixes = nothing_fits(search)
        raise RequestError(Problem("parallel=auto", cause, "; ".join(fixes)))
    best = search.candidates[0].values
    chosen = changed(config, best | {"parallel.auto": False})
    config.parallel, config.train = chosen.parallel, chosen.train
    _log.info("parallel=auto chose %s", " ".join(as_overrides(best)))


def choose_for_launch(request: Request) -> None:
    """`choose_layout`, for the ranks that torchrun, srun or an allocation has settled already."""
    config = request.config
    if not config.parallel.auto or request.problems:
        return
    cluster, allocation, step = config.cluster, current_allocation(), current_step()
    if "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ:
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        cluster = replace(cluster, nodes=int(os.environ["WORLD_SIZE"]) // per_node, ranks_per_node=per_node)
    elif step:
        per_node = step.tasks // step.nodes
        cluster = replace(
            cluster, nodes=step.nodes, ranks_per_node=per_node if per_node > 1 else cluster.ranks_per_node
        )
    elif allocation and cluster.nodes == 1 and not request.names("cluster.nodes"):
        cluster = replace(cluster, nodes=allocation.nodes)
    placed = replace(config, cluster=cluster)
    with collect(request.problems):
        choose_layout(placed, request.argv)
    config.parallel, config.train = placed.parallel, placed.train
