"""`parallel=auto`: a launch on the layout that the search ranks first."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from math import lcm
from typing import TYPE_CHECKING

from launcher.cluster.launch import Learnt
from launcher.cluster.sites import find_site
from launcher.config import Config
from launcher.config.changes import as_overrides, changed
from launcher.errors import Problem, RequestError
from launcher.start.nodes import hardware_of
from launcher.topology import resolve_degrees

if TYPE_CHECKING:
    from launcher.planning.search import Search

_log = logging.getLogger(__name__)
# The search finds layouts only nearly in order, so a few are traced before the first is taken.
_COMPARED = 5


def search_layouts(config: Config, argv: Sequence[str]) -> Search:
    """On `cluster.nodes` nodes. Each has a rank a GPU, or a rank a core, unless the config says how many."""
    from launcher.planning.model import Model
    from launcher.planning.plan import Nodes, requested_nodes
    from launcher.planning.search import Search
    from launcher.planning.space import fixed_keys

    cluster, site = config.cluster, find_site(config, argv)
    is_started = site.is_one_of_many and cluster.ranks_per_node != "auto"
    hardware = hardware_of(site, config, int(cluster.ranks_per_node) if is_started else 1)
    if cluster.gpus_per_node or cluster.ranks_per_node != "auto":
        nodes = requested_nodes(config, hardware)
    else:
        unit = 1 if hardware.device == "cuda" else lcm(resolve_degrees(config.parallel).world, cluster.nodes)
        world = max(1, cluster.nodes * hardware.devices_per_node // unit) * unit
        nodes = Nodes(hardware, world, world // cluster.nodes)
    model = Model(config)
    return Search(config, nodes, model, fixed_keys(config, argv, model)).run()


def choose_layout(config: Config, argv: Sequence[str], must_fit: bool = True) -> Learnt:
    """The keys that take the place of `parallel=auto`. If nothing fits, and nothing must, the smallest layout's."""
    from launcher.planning.text import nothing_fits

    search = search_layouts(changed(config, {"tune.top": _COMPARED}), argv)
    best = search.candidates[0] if search.candidates else search.smallest
    if best is None or (must_fit and not search.candidates):
        cause, *fixes = nothing_fits(search)
        raise RequestError(Problem("parallel=auto", cause, "; ".join(fixes)))
    _log.info("parallel=auto chose %s for %s", " ".join(as_overrides(best.values)), search.nodes.hardware.name)
    return best.values | {"parallel.auto": False}
