"""The host memory that a run needs on a node, and what the node allows it."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from math import ceil, prod
from pathlib import Path
from typing import NamedTuple

from launcher.cluster.launch import Launch
from launcher.config import Config
from launcher.errors import Problem
from launcher.plugin import lay_out
from launcher.shards.model_plan import Cut, ModelPlan
from launcher.tables import format_size
from launcher.topology.axes import LAYER_AXIS

_log = logging.getLogger(__name__)
_GIB, _FP32 = 2**30, 4
# A process with torch; on a GPU also CUDA's and NCCL's libraries and the compiler's workers.
_CPU_RANK_BYTES, _GPU_RANK_BYTES = _GIB // 2, 4 * _GIB
# What a layer keeps for each hidden value, in fp32: twice the 34 bytes of https://arxiv.org/abs/2205.05198.
_ACTIVATION_BYTES = 68


class HostMemory(NamedTuple):
    """Bytes on a node."""

    least: int
    """The tensors that some node is certain to hold."""
    likely: int

    @property
    def ample(self) -> int:
        """torch rounds each pinned block up to a power of two."""
        return 2 * self.likely


def host_memory_needed(launch: Launch) -> HostMemory | None:
    """None where the launch does not know the model."""
    if launch.model_plan is None:
        return None
    config, plan, degrees = launch.config, ModelPlan.from_json(launch.model_plan), launch.topology().degrees
    cluster, ranks = config.cluster, launch.ranks_per_node
    asks_for_gpus = cluster.gpus_per_node or cluster.device == "cuda" or "gpu" in str(cluster.sbatch)
    on_gpu = cluster.device != "cpu" and (bool(asks_for_gpus) or _sees_gpus())
    state, resident = [], []
    for stage in range(degrees.size(LAYER_AXIS)):
        shards = lay_out(plan, config, degrees, defaultdict(int, {LAYER_AXIS: stage})).held_shards()
        held = [(sum(piece.box.numel for piece in shard.pieces), plan.tensors[shard.name]) for shard in shards]
        state.append(sum(count * _state_bytes(config, cut) for count, cut in held))
        gradients = sum(count * _FP32 for count, cut in held if _is_trained(cut))
        trained = sum(count * _state_bytes(config, cut) for count, cut in held if _is_trained(cut))
        if on_gpu:
            resident.append(gradients + trained if config.parallel.offload else 0)
        else:
            resident.append(gradients + state[-1])
    whole = sum(prod(shape) * _state_bytes(config, plan.tensors[name]) for name, shape in plan.shapes.items())
    snapshot = whole if config.checkpoint.enabled and config.checkpoint.background else 0
    least = ranks * min(resident) + ceil(snapshot / cluster.nodes)
    runtime = _GPU_RANK_BYTES if on_gpu else _CPU_RANK_BYTES + _activation_bytes(config, plan)
    likely = ranks * (max(resident) + runtime) + min(snapshot, ranks * max(state)) + _GIB
    return HostMemory(least, likely)


def _sees_gpus() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _is_trained(cut: Cut) -> bool:
    return not cut.get("frozen") and not cut.get("buffer")


def _state_bytes(config: Config, cut: Cut) -> int:
    """Of one element: its weight, and what the optimizer keeps for it."""
    if not _is_trained(cut):
        return _FP32 if config.train.precision == "fp32" else 2
    slots = {"adamw": 2, "sgd": int(config.optim.momentum > 0)}.get(config.optim.name, 1)
    return _FP32 * (1 + slots)


def _activation_bytes(config: Config, plan: ModelPlan) -> int:
    tokens = config.train.micro_batch * (config.data.seq_len if plan.reads_tokens else 1)
    return _ACTIVATION_BYTES * tokens * prod(plan.hidden_shape) * len(plan.layer_costs)


def memory_problems(launch: Launch, limit: int | None, source: str) -> Iterator[Problem]:
    """Refuse a run that `limit` is certain to kill, and warn of one that it may. `source` says whose limit it is."""
    if limit is None or (need := host_memory_needed(launch)) is None or need.likely <= limit:
        return
    config = launch.config
    cause = f"{source} {format_size(limit)} of host memory a node, and the run needs about {format_size(need.likely)}"
    fix = f"ask for more, as with cluster.mem={ceil(need.ample / _GIB)}G"
    if config.checkpoint.enabled and config.checkpoint.background:
        fix += "; checkpoint.background=false saves without a copy of the state in host memory"
    if need.least > limit and not config.run.force:
        yield Problem("cluster.mem", cause, f"{fix}; to start anyway, add run.force=true")
    else:
        _log.warning("%s: %s", cause, fix)


def cgroup_limit(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """The memory at which the kernel kills this process. A scheduler sets it on a group above the process's own."""
    limits = []
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            home, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # No limit is written as `max`.
                    limits.append(int((home / folder / name).read_text()))
    return min(limits, default=None)
