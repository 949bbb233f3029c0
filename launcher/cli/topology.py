"""`launch topology`: the rank grid and its groups."""

import json
import sys
from argparse import ArgumentParser
from dataclasses import asdict

from launcher.cluster.sites import as_started, find_site
from launcher.config import Config, compose
from launcher.errors import Problem, RequestError
from launcher.topology import GROUP_KINDS, placement_warnings, requested_ranks, resolve_degrees, resolve_topology
from launcher.topology.drawing import draw
from launcher.topology.nodes import fills_devices


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch topology",
        usage="%(prog)s [--json] [--all] [OVERRIDES]",
        description="Show the rank grid by node, and the groups. Starts no ranks and checks neither model nor batch.",
        epilog="example: launch topology cluster.nodes=2 cluster.ranks_per_node=8 parallel.mp=4 parallel.pp=2",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document, with every group")
    parser.add_argument("--all", action="store_true", help="draw every node and group, however many")
    flags, overrides = parser.parse_known_args(argv)

    config = as_started(compose(overrides), overrides)
    if config.parallel.auto:
        fix = "give it what `launch tune` prints"
        raise RequestError(Problem("parallel=auto", "topology searches no layouts", fix))
    topology = resolve_topology(config.parallel, _count_ranks(config))
    degrees, per_node = topology.degrees, topology.world // config.cluster.nodes
    warnings = placement_warnings(topology, per_node)
    if flags.json:
        document = {
            "world": topology.world,
            "degrees": asdict(degrees),
            "order": topology.order,
            "nodes": config.cluster.nodes,
            "ranks_per_node": per_node,
            "warnings": warnings,
            "groups": {kind: topology.groups(kind) for kind in GROUP_KINDS},
        }
        print(json.dumps(document))
    else:
        print(draw(topology, per_node, whole=flags.all), flush=True)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return 0


def _count_ranks(config: Config) -> int | None:
    """As in a launch, `parallel.dp=auto` fills the GPUs that `hardware` describes. A job has only those it asks for."""
    cluster, hardware = config.cluster, config.hardware
    is_open = fills_devices(config) and cluster.ranks_per_node == "auto" and not cluster.gpus_per_node
    if is_open and hardware.device == "cuda" and hardware.devices_per_node and find_site(config).has_devices():
        gpus = cluster.nodes * hardware.devices_per_node
        if gpus % resolve_degrees(config.parallel).world == 0:
            return gpus
    return requested_ranks(config)
