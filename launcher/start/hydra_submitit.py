"""`hydra/launcher=submitit_slurm` and its `hydra.launcher.*` keys, as another spelling of `cluster=slurm`.

Hydra's own plugin is not used even where it is installed: it would run this command once for each task, and
report only the first one's result.
"""

import logging
import math
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf

from launcher.config.schema.cluster import ClusterConfig
from launcher.errors import Problem

_log = logging.getLogger(__name__)
_SAME = ("partition", "qos", "constraint", "account", "gpus_per_node", "setup")
_SBATCH = ("comment", "exclude", "gres", "cpus_per_gpu", "mem_per_gpu", "mem_per_cpu")
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys((*_SAME, *_SBATCH, "cpus_per_task", "gpus_per_task", "mem_gb")),
    "nodes": 1,
    "tasks_per_node": 1,
    "timeout_min": 60,
    "signal_delay_s": 120,
    "array_parallelism": 256,
    "additional_parameters": {},
    "name": "launch",
    # Logs go to the run folder, and a job that is warned always requeues, so these have no effect.
    "submitit_folder": None,
    "stderr_to_stdout": False,
    "max_num_timeout": 0,
}


def register() -> None:
    Plugins.instance()  # Finds Hydra's own plugin, which stores the same name.
    store = ConfigStore.instance()
    if store.get_type("hydra/launcher/submitit_slurm.yaml") == ObjectType.NOT_FOUND:
        store.store("submitit_slurm", _DEFAULTS, group="hydra/launcher")


def cluster_keys(hydra: DictConfig, cluster: ClusterConfig, problems: list[Problem]) -> dict[str, Any]:
    """Hydra's launcher settings as `cluster.*` keys. What `cluster` itself sets wins."""
    chosen = hydra.runtime.choices.get("hydra/launcher")
    if chosen != "submitit_slurm":
        if chosen != "basic":
            fix = "leave it out, or use cluster=slurm"
            problems.append(Problem("hydra/launcher", f"{chosen} cannot start ranks", fix))
        return {}
    given: Any = OmegaConf.to_container(hydra.launcher, resolve=False)
    given |= {key: hydra.launcher[key] for key in _DEFAULTS if key != "submitit_folder"}
    for key in sorted(given.keys() - {*_DEFAULTS, "_target_"}):
        if given[key]:
            _log.warning("hydra.launcher.%s is not used; see the cluster.* keys in `launch --cfg job`", key)
    try:
        tasks = int(given["tasks_per_node"])
        spelled = {
            **{key: given[key] and str(given[key]) for key in ("partition", "qos", "constraint", "account")},
            "setup": [str(line) for line in given["setup"] or ()],
            "nodes": int(given["nodes"]),
            "ranks_per_node": tasks if tasks > 1 else None,
            "gpus_per_node": int(given["gpus_per_node"] or tasks * int(given["gpus_per_task"] or 0)),
            "cpus_per_node": tasks * int(given["cpus_per_task"] or 0),
            "mem": given["mem_gb"] and f"{math.ceil(float(given['mem_gb']) * 1024)}M",
            "time": str(int(given["timeout_min"])),
            "grace": float(given["signal_delay_s"]),
            "array_parallelism": int(given["array_parallelism"]),
        }
    except (TypeError, ValueError) as error:
        problems.append(Problem("hydra.launcher", f"a count is not a number: {error}", "correct it"))
        return {}
    default = ClusterConfig()
    keys = {key: value for key, value in spelled.items() if value and getattr(cluster, key) == getattr(default, key)}
    named = {key: given[key] for key in _SBATCH if given[key] is not None}
    sbatch = {"job-name": given["name"], **named, **given["additional_parameters"], **cluster.sbatch}
    return {f"cluster.{key}": value for key, value in (keys | {"name": "slurm", "sbatch": sbatch}).items()}
