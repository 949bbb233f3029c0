from dataclasses import dataclass, field
from typing import Any

from launcher.config.schema.fields import number, one_of


@dataclass
class ParallelConfig:
    """The layout. World size = dp x pp x sharding x sep x mp."""

    dp: int | str = number("auto", least=1)
    """Replicas that read different samples. `auto` fills the ranks there are."""
    mp: int = number(1, least=1)
    """Tensor parallelism: ranks that split each layer's heads and widths, and the vocabulary."""
    pp: int = number(1, least=1)
    """Pipeline parallelism: ranks that split the layers."""
    sharding: int | str = number("auto", least=1)
    """Ranks that read different samples and share one copy of the state. `auto`: the least that holds cp and ep, and
    under ep as many of dp's as the run needs in order to fit."""
    sep: int = number(1, least=1)
    """Ulysses parallelism: ranks that split the sequence, and trade it for heads around attention."""
    cp: int = number(1, least=1)
    """Ring attention: ranks that split the sequence and pass keys and values round. Carved out of `sharding`."""
    ep: int = number(1, least=1)
    """Ranks that split the experts. Carved out of sharding x sep x mp."""
    order: list[str] = field(default_factory=lambda: ["dp", "pp", "sharding", "sep", "mp"])
    """The axes of the rank grid, last one fastest. It may also name `cp`, `ep` and `moe_sharding`."""
    sharding_stage: int = one_of(1, 2, 3)
    """What `sharding` splits: 1 the optimizer state, 2 also the gradients, 3 also the parameters."""
    sequence_parallel: bool = False
    """Split the activations between an mp group's matmuls along the sequence."""
    offload: bool = False
    """Keep the master weights and the optimizer state in host memory, and update them there."""
    schedule: str = "1f1b"
    """The pipeline schedule: `1f1b`, `gpipe`, `interleaved`, or `zero_bubble` or `dualpipe`, which put two stages on
    each rank, in a V."""
    stages_per_rank: int = number(2, least=2, limit=4096)
    """Pipeline stages on each rank under the `interleaved` schedule."""
    stage_layers: list[int] | None = None
    """Layers in each pipeline stage, such as `[3,4,1]`. Default: balanced by cost, the head included."""
    auto: bool = False
    """Set by `parallel=auto`: train with the layout that `launch tune` ranks first. Keys that you set stay."""


@dataclass
class EngineConfig:
    """What holds the gradients and runs the optimizer."""

    name: str = "torch"
    """Set by `engine=torch|deepspeed`. A plugin may serve another name."""
    config: dict[str, Any] = field(default_factory=dict)
    """Merged into the DeepSpeed config that is derived from this one."""
    compile_ops: bool = False
    """Let DeepSpeed compile its own shared-memory collectives at start, which takes minutes."""
