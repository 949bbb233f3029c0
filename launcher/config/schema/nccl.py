from dataclasses import dataclass

from launcher.config.schema.fields import number

# `default` lies under every group's own settings. `world` is all ranks; the rest are the topology's kinds.
NCCL_GROUPS = (
    *("default", "world", "dp", "pp", "sharding", "sep", "mp", "cp", "cp_sharding"),
    *("ep", "moe_sharding", "dp_sep", "pp_mp", "cp_mp", "check"),
)

PADDLE_SPELLINGS = {"commName": "name", "algoStr": "algo", "protoStr": "proto"}

MOST_CHANNELS = 64
MOST_BYTES = 2**31 - 1


@dataclass
class NcclSettings:
    """One process group's communicator. Null leaves a setting to `nccl.default`, and then to NCCL."""

    name: str | None = None
    """The group's name in logs and profiles. Default: its kind."""
    nchannels: int | None = number(None, least=1, most=MOST_CHANNELS)
    """The most channels that a collective may use. Another name for `max_ctas`."""
    min_ctas: int | None = number(None, least=1, most=MOST_CHANNELS)
    """The fewest thread blocks that a collective's kernel uses."""
    max_ctas: int | None = number(None, least=1, most=MOST_CHANNELS)
    """The most thread blocks that a collective's kernel uses. Fewer leave more of the GPU to compute."""
    cga_cluster_size: int | None = number(None, least=0, most=8)
    """Thread blocks in a cluster, on Hopper and later."""
    net_name: str | None = None
    """The network module, such as `IB` or `Socket`."""
    traffic_class: int | None = number(None, least=0, most=255)
    """The network's quality-of-service class: on InfiniBand the service level, on RoCE the traffic class."""
    high_priority: bool | None = None
    """Run the group's kernels on a high-priority CUDA stream."""
    algo: str | None = None
    """Algorithms, written as for `NCCL_ALGO`: `Ring`, or `allreduce:Tree` for one collective."""
    proto: str | None = None
    """Protocols, written as for `NCCL_PROTO`: `Simple`, `LL,LL128` or `^LL128`."""
    simple_buffsize: int | None = number(None, least=1, most=MOST_BYTES)
    """Bytes of each connection's buffer under the Simple protocol."""
    ll_buffsize: int | None = number(None, least=1, most=MOST_BYTES)
    """Bytes of each connection's buffer under the LL protocol."""
    ll128_buffsize: int | None = number(None, least=1, most=MOST_BYTES)
    """Bytes of each connection's buffer under the LL128 protocol."""
    buffsize_align: int | None = number(None, least=1, most=MOST_BYTES)
    """Round the three buffer sizes up to a multiple of this."""
