"""What a collective sends, and by which way."""

from launcher.config import Config


def bus_factor(operation: str, ranks: int) -> float:
    """The share of a message that each rank sends. It turns size over time into nccl-tests' bus bandwidth."""
    others = (ranks - 1) / ranks
    return {"all_reduce": 2 * others, "broadcast": min(1, ranks - 1), "send": 1}.get(operation, others)


def shares_memory(config: Config, world: int, ranks_per_node: int) -> bool:
    """Whether CPU ranks do their collectives through shared memory, in place of gloo."""
    return world == ranks_per_node and config.cluster.backend == "auto"
