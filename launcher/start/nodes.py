"""The hardware of the nodes that a site will run on, which a login node's says nothing about."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from launcher.cluster.sites import as_if_queued
from launcher.cluster.sites.base import Site
from launcher.config import Config
from launcher.config.changes import changed

if TYPE_CHECKING:
    from launcher.hardware import Hardware


def hardware_of(site: Site, config: Config, ranks_per_node: int = 1) -> Hardware:
    """The `hardware` keys come first, then what the job asks for, and last what this machine shows."""
    from launcher.hardware import GIB, find_hardware

    config = changed(config, {"cluster.name": "local"}) if site.is_a_node() else as_if_queued(config)
    if site.has_devices():
        return find_hardware(config, ranks_per_node=ranks_per_node)
    asked, is_named = site.node_request(config), bool(config.cluster.gpus_per_node)
    config = changed(config, {"cluster.gpus_per_node": config.cluster.gpus_per_node or asked.gpus})
    hardware = find_hardware(config, ranks_per_node=ranks_per_node)
    if hardware.device == "cuda":
        # `cluster.gpus_per_node` limits the ranks by itself, and a request in Slurm's own words does so here.
        return hardware if is_named or not asked.gpus else replace(hardware, devices_per_node=asked.gpus)
    given = config.hardware
    of_the_job = {
        "hardware.devices_per_node": given.devices_per_node or asked.cores,
        "hardware.memory_gib": given.memory_gib or (asked.memory_bytes and asked.memory_bytes / GIB),
    }
    return find_hardware(changed(config, of_the_job))
