from dataclasses import dataclass, field

from launcher.config.schema.fields import number, one_of


@dataclass
class HardwareConfig:
    """What a plan assumes of the nodes. Speeds are those of one GPU, or of one CPU core. Null: as found here."""

    name: str = "auto"
    """Set by `hardware=NAME`. `auto`: this machine, or H100 nodes for a GPU run that starts elsewhere."""
    device: str = one_of("auto", "cuda", "cpu")
    """What the ranks compute on."""
    devices_per_node: int | None = number(None, least=1)
    """GPUs of a node, or its CPU cores."""
    memory_gib: float | None = number(None, above=0)
    """Memory of a GPU. On CPUs that of the node, which its ranks share."""
    reserved_gib: float | None = number(None, least=0)
    """The part of it that tensors cannot use: the CUDA context, NCCL's buffers and the allocator's slack."""
    runtime_mib: float | None = number(None, least=0)
    """What a rank's peak holds besides the run's tensors: library workspaces, and on CPUs Python and torch."""
    peak_tflops: float | None = number(None, above=0)
    """The vendor's dense 16-bit peak, which MFU is a share of."""
    fp32_tflops: float | None = number(None, above=0)
    """The peak in fp32."""
    matmul_tflops: float | None = number(None, above=0)
    """What a large matmul reaches, in the default precision."""
    attention_tflops: float | None = number(None, above=0)
    """What fused causal attention reaches, in the default precision."""
    memory_gbps: float | None = number(None, above=0)
    """GB/s that an elementwise kernel reads and writes."""
    op_microseconds: float | None = number(None, least=0)
    """The host's time for one operator."""
    intra_node_gbps: float | None = number(None, above=0)
    """Bus bandwidth inside a node, in GB/s."""
    intra_node_microseconds: float | None = number(None, least=0)
    """Latency of a collective inside a node."""
    inter_node_gbps: float | None = number(None, above=0)
    """GB/s that one rank sends to another node."""
    inter_node_microseconds: float | None = number(None, least=0)
    """Latency of a collective across nodes."""
    host_gbps: float | None = number(None, above=0)
    """GB/s between a GPU and host memory, for `parallel.offload`."""


@dataclass
class TuneConfig:
    """The search of `launch tune` and `parallel=auto`."""

    top: int = number(10, least=1)
    """How many layouts to list."""
    trials: int = number(0, least=0)
    """Time this many of the best layouts, and write the fastest as a config."""
    steps: int = number(8, least=3)
    """Steps of a trial. The first two warm up."""


@dataclass
class BenchConfig:
    """What `launch bench` times."""

    enabled: bool = False
    """Set by `launch bench`: the ranks time their collectives instead of training."""
    min_bytes: int = number(1024, least=4)
    """The smallest message, which gives the latency."""
    max_bytes: int | None = number(None, least=4, limit=2**36)
    """The largest message. Default: 256 MiB on GPUs, 16 MiB on CPUs."""
    factor: int = number(4, least=2)
    """From one size to the next."""
    repeats: int = number(5, least=1)
    """Timed rounds of each size, of which the median counts."""
    min_gbps: dict[str, float] = field(default_factory=dict)
    """Fail below this bus bandwidth at the largest size, by group: `bench.min_gbps.mp=200`, or `.default` for all."""
    max_microseconds: dict[str, float] = field(default_factory=dict)
    """Fail above this latency at the smallest size, by group."""
    slow_ratio: float = number(1.5, above=1)
    """Flag a rank or a group that takes this many times as long as the median of the others."""


@dataclass
class ProfileConfig:
    """Where a step's time goes."""

    steps: list[int] = field(default_factory=list)
    """Steps to record with torch's profiler, such as `[5,6]`, into `RUN_DIR/profiles/step_N/rank_R.json.gz`."""
    ranks: list[int] | None = None
    """The ranks that record those steps. Default: all."""
    every: int = number(100, least=0)
    """Measure each rank's time and traffic every so many steps, and on the third after each start. 0: never."""
    intercept: bool = False
    """Count the collectives of DeepSpeed and of plugins too, by replacing methods of torch's groups in those steps."""
