"""One layout of one model on one kind of hardware: all that the estimates are made from."""

from dataclasses import dataclass
from functools import cached_property

from launcher.config import Config
from launcher.hardware import Hardware
from launcher.optim.custom import optimizer_slots
from launcher.planning.links import Link, find_link
from launcher.planning.microbatch import Microbatch
from launcher.planning.model import Model, RankLoad, UnitSizes
from launcher.topology import Degrees
from launcher.training.job import compute_dtype

FP32 = 4
# DeepSpeed's bucket as we set it, and its default for the parameters that stage 3 keeps gathered, in elements.
ZERO_BUCKET, ZERO_LIVE = 50_000_000, 10**9


@dataclass
class Case:
    model: Model
    hardware: Hardware
    config: Config
    degrees: Degrees
    ranks_per_node: int
    costs: Microbatch

    def __post_init__(self) -> None:
        config, degrees = self.config, self.degrees
        self.on_gpu = self.hardware.device == "cuda"
        self.dtype = compute_dtype(config.train.precision, self.hardware.device)
        self.itemsize = self.dtype.itemsize
        self.microbatches = config.train.global_batch // degrees.data_parallel_size // config.train.micro_batch
        self.sequence_parallel = config.parallel.sequence_parallel and degrees.mp > 1
        self.stages = self.model.stages(config.parallel, config.train.recompute)
        self.level = config.parallel.sharding_stage
        sharded = degrees.sharding > 1 or (degrees.ep > 1 and degrees.moe_sharding > 1)
        self.sync = "zero" if config.engine.name == "deepspeed" else "sharded" if sharded else "replicas"
        """What holds the parameters and sums their gradients."""
        self.zero_axis = "sharding" if degrees.sharding > 1 else "dp"
        self._units: dict[int, list[tuple[UnitSizes, int]]] = {}
        self._links: dict[str, Link] = {}

    def link(self, kind: str) -> Link:
        if kind not in self._links:
            order = tuple(self.config.parallel.order)
            self._links[kind] = find_link(self.hardware, self.degrees, order, self.ranks_per_node, kind)
        return self._links[kind]

    def units(self, stage: RankLoad) -> list[tuple[UnitSizes, int]]:
        if stage.index not in self._units:
            self._units[stage.index] = self.model.units(stage, self.degrees, self.sequence_parallel)
        return self._units[stage.index]

    @cached_property
    def activation_bytes(self) -> int:
        """What passes from one pipeline stage to the next."""
        degrees = self.degrees
        ranks = degrees.sep * degrees.cp * (degrees.mp if self.sequence_parallel else 1)
        tokens = -(-self.model.tokens // ranks)
        return self.config.train.micro_batch * tokens * self.model.width * self.itemsize

    @cached_property
    def optimizer_slots(self) -> int:
        return len(optimizer_slots(self.config.optim))
