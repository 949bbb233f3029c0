"""`parallel=auto`: a launch on the layout that the search ranks first."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from math import lcm
from typing import TYPE_CHECKING

from launcher.cluster.launch import Learnt
from launcher.config import Config
from launcher.config.changes import as_overrides, changed
from launcher.errors import Problem, RequestError
from launcher.topology import resolve_degrees

if TYPE_CHECKING:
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

    cluster, hardware = config.cluster, find_hardware(config)
    if cluster.gpus_per_node or cluster.ranks_per_node != "auto":
        nodes = requested_nodes(config, hardware)
    else:
        unit = 1 if hardware.device == "cuda" else lcm(resolve_degrees(config.parallel).world, cluster.nodes)
        world = max(1, cluster.nodes * hardware.devices_per_node // unit) * unit
        nodes = Nodes(hardware, world, world // cluster.nodes)
    return Search(config, nodes, Model(config), fixed_keys(config, argv)).run()


def choose_layout(config: Config, argv: Sequence[str]) -> Learnt:
    """The keys that take the place of `parallel=auto`."""
    from launcher.planning.text import nothing_fits

    search = search_layouts(changed(config, {"tune.top": _COMPARED}), argv)
    if not search.candidates:
        cause, *fixes = nothing_fits(search)
        raise RequestError(Problem("parallel=auto", cause, "; ".join(fixes)))
    best = search.candidates[0].values
    _log.info("parallel=auto chose %s", " ".join(as_overrides(best)))
    return best | {"parallel.auto": False}
