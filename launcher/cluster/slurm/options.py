"""The options of sbatch and srun that the user gave: in the config, or in `SBATCH_*` variables."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.cluster.slurm.commands import clean_environment
from launcher.config.schema.cluster import ClusterConfig

Options = dict[str, str | bool]

GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "tres-per-task")
CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu")
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
SUBMISSION = "LAUNCHER_SUBMISSION"
"""The variable that tells a job which submission it came from."""

_NAMED_KEYS = ("time", "partition", "account", "qos", "constraint", "mem")
# The variables that are not named after their option.
_OPTION_OF = {"TIMELIMIT": "time", "MEM_PER_NODE": "mem", "ARRAY_INX": "array", "REQ_SWITCH": "switches"}
# The launcher depends on these being as it writes them.
_ALWAYS_OURS = ("array", "wait", "signal", "output", "open-mode")
# An outer job's choice of GPUs would hide the new job's.
_OF_AN_OUTER_JOB = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", SUBMISSION)


def as_options(values: Mapping[str, Any]) -> Options:
    """`true` is a bare flag, and `false` and null leave the option out."""
    texts = {key.replace("_", "-"): str(value) for key, value in values.items() if value is not None}
    return {key: True if text.lower() == "true" else text for key, text in texts.items() if text.lower() != "false"}


def as_flags(options: Options) -> list[str]:
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]


def configured(cluster: ClusterConfig) -> Options:
    """The sbatch options that the config sets. `cluster.gpus_per_node` adds nothing where another one has the GPUs."""
    extra = {key.replace("_", "-"): value for key, value in cluster.sbatch.items()}
    named = {key: getattr(cluster, key) for key in _NAMED_KEYS} | {"cpus-per-task": cluster.cpus_per_node}
    options = as_options(named | extra)
    asked = gpus_on_a_node(options, cluster.nodes) or gpus_on_a_node(from_variables(), cluster.nodes)
    if cluster.gpus_per_node and cluster.gpus_per_node != asked and "gpus-per-node" not in options:
        options["gpus-per-node"] = str(cluster.gpus_per_node)
    return options


def given(cluster: ClusterConfig) -> Options:
    """All that the user chose: the config's options, and the variables' where those do not give way."""
    overruled = dict(overruled_variables(cluster))
    inherited: Options = {_option_of(name): value for name, value in _variables().items() if name not in overruled}
    return inherited | configured(cluster)


def from_variables() -> Options:
    return {_option_of(name): value for name, value in _variables().items()}


def overruled_variables(cluster: ClusterConfig) -> Iterator[tuple[str, str]]:
    """Each variable that would win over a line of our script, with that line's option."""
    options = configured(cluster)
    for name in _variables():
        option = _option_of(name)
        families = (GPU_OPTIONS, CPU_OPTIONS, MEMORY_OPTIONS, ("requeue", "no-requeue"))
        rivals = next((family for family in families if option in family), (option,))
        if ours := next((rival for rival in rivals if rival in options or rival in _ALWAYS_OURS), None):
            yield name, ours


def sbatch_environment(cluster: ClusterConfig) -> dict[str, str]:
    """The job inherits this. It has nothing of the job from which it is submitted."""
    dropped = {name for name, _ in overruled_variables(cluster)}
    if "SLURM_JOB_NODELIST" in os.environ:
        dropped.update(_OF_AN_OUTER_JOB)
    environment = {name: value for name, value in clean_environment().items() if name not in dropped}
    clusters = given(cluster).get("clusters")
    return environment | {"SBATCH_CLUSTERS": str(clusters)} if clusters else environment


def gpus_on_a_node(options: Options, nodes: int) -> int:
    """For a job with one task a node. 0 if the options ask for none, or do not say how many."""
    for option in ("gpus-per-node", "gpus-per-task"):
        if option in options:
            return count_gpus(str(options[option]))
    for option in ("gres", "tres-per-task"):
        if count := count_gres(str(options.get(option, ""))):
            return count
    return count_gpus(str(options.get("gpus", ""))) // nodes


def count_gpus(text: str) -> int:
    """Of `8` or `h100:8`, or of several such."""
    return sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", text)))


def count_gres(text: str) -> int:
    """Of `gpu`, `gpu:8` or `gres/gpu:h100=8`, among other resources."""
    items = (re.split("[:=]", re.sub("^gres[:/]", "", item)) for item in text.split(","))
    return sum(int(parts[-1]) if parts[-1].isdigit() else 1 for parts in items if parts[0] == "gpu")


def _variables() -> dict[str, str]:
    names = (name for name in sorted(os.environ) if name.startswith("SBATCH_") or name == "SLURM_CLUSTERS")
    return {name: os.environ[name] for name in names}


def _option_of(variable: str) -> str:
    name = variable.partition("_")[2]
    return _OPTION_OF.get(name, name.lower().replace("_", "-"))
