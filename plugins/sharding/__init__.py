"""ZeRO (https://arxiv.org/abs/1910.02054): sharded optimizer state (stage 1), gradients (2) and parameters (3)."""

from launcher.plugin import Plugin
from launcher.training.job import Job
from launcher.training.replicas import replica_kind

from .sync import ShardedSync


class ShardingPlugin(Plugin):
    order = 50
    serves = ("sharding",)

    def wanted(self) -> bool:
        experts_sharded = self.degrees.ep > 1 and self.degrees.moe_sharding > 1
        return self.config.engine.name == "torch" and (self.degrees.sharding > 1 or experts_sharded)

    def group_kinds(self) -> list[str]:
        return ["sharding", replica_kind(self.degrees), *(["moe_sharding", "dp"] if self.degrees.ep > 1 else [])]

    def apply(self, job: Job) -> None:
        job.make_sync = ShardedSync
