"""The hardware of the nodes that a site will run on, which a login node's says nothing about."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.cluster.sites.base import Site
from launcher.config import Config
from launcher.config.changes import changed

if TYPE_CHECKING:
    from launcher.hardware import Hardware


def hardware_of(site: Site, config: Config, ranks_per_node: int = 1) -> Hardware:
    """The `hardware` keys come first, then what the job asks for, and last what this machine shows."""
    from launcher.hardware import GIB, find_hardware

    if site.has_devices():
        return find_hardware(changed(config, {"cluster.name": "local"}), ranks_per_node=ranks_per_node)
    asked = site.node_request(config)
    config = changed(config, {"cluster.gpus_per_node": config.cluster.gpus_per_node or asked.gpus})
    hardware = find_hardware(config, ranks_per_node=ranks_per_node)
    if hardware.device == "cuda":
        return hardware
    given = config.hardware
    of_the_job = {
        "hardware.devices_per_node": given.devices_per_node or asked.cores,
        "hardware.memory_gib": given.memory_gib or (asked.memory_bytes and asked.memory_bytes / GIB),
    }
    return find_hardware(changed(config, of_the_job))
