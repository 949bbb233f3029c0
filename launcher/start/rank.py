"""The program that each rank runs: the built-in loop, the user's script, or `launch bench`."""

from launcher.checkpoint import folders
from launcher.cluster.launch import Launch
from launcher.cluster.rank import tell
from launcher.comm.device import device_type
from launcher.compat import onednn
from launcher.config.changes import changed
from launcher.diagnostics.bench import bench_rank
from launcher.placement import Placement
from launcher.run.checked_data import check_unchanged
from launcher.shards.model_plan import ModelPlan
from launcher.start.script import script_rank
from launcher.start.supervision import Supervision
from launcher.training.loop import train


def train_rank(placement: Placement, launch: Launch) -> bool:
    """Train on the ranks that came, and return whether they stopped early."""
    config = launch.config_on(placement.world)
    cluster = config.cluster
    if config.bench.enabled:
        bench_rank(config, placement, lambda: tell("progress", (0, cluster.timeout)))
        return False
    if placement.rank == 0:
        if launch.is_elastic:
            # A lost node's lock lasts until the file server gives up on it, which can be long after the others have.
            folders.lock(launch.folder, cluster.startup_timeout / 2).close()
        check_unchanged(config, launch.folder)
    if device_type(cluster) == "cpu" and onednn.is_faster():
        onednn.take_over_matmuls()
    supervision = Supervision(cluster)
    # A used folder was refused before the first start, so a checkpoint there now is this run's own.
    resume = config.checkpoint.resume or "auto"
    config = changed(config, {"cluster.timeout": supervision.patience, "checkpoint.resume": resume})
    if config.script:  # It may change the model's code, so its ranks search the cuts themselves.
        return script_rank(config, placement, cluster)
    # A job that an earlier release queued has no plan.
    plan = ModelPlan.from_json(launch.model_plan) if launch.model_plan else None
    train(config, placement, [supervision], plan)
    return supervision.stopped_early
