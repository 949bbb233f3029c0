"""The batch script, which submitit renders.

submitit's executor is left out: it reports a task that raised as COMPLETED, waits for ever without `sacct`,
and requeues without saving.
"""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from launcher.compat.submitit import sbatch_script
from launcher.config.schema.cluster import ClusterConfig
from launcher.errors import Problem, refuse

Options = dict[str, str | bool]

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_ENDLESS = ("infinite", "unlimited", "0")
_OURS = {
    "array": "sweep with `launch -m`",
    "nodes": "use cluster.nodes",
    "ntasks": "use cluster.ranks_per_node",
    "ntasks-per-node": "use cluster.ranks_per_node",
    "signal": "use cluster.grace",
    "time": "use cluster.time",
    "wait": "use cluster.wait",
    "wrap": "use cluster.setup",
}


def script_problems(cluster: ClusterConfig, folder: str) -> Iterator[Problem]:
    """What cannot be written as a directive."""
    if cluster.time is not None and cluster.time.lower() not in _ENDLESS and not _TIME.fullmatch(cluster.time):
        fix = "write minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS, as in 90, 12:00:00 or 2-12"
        yield Problem("cluster.time", f"{cluster.time!r} is not a time that Slurm reads", fix)
    texts = {f"cluster.{key}": getattr(cluster, key) for key in ("partition", "account", "qos", "constraint", "mem")}
    for key, value in cluster.sbatch.items():
        texts[f"cluster.sbatch.{key}"] = value
        if not re.fullmatch(r"[a-z][a-z0-9_-]+", str(key)) or isinstance(value, list | dict):
            fix = "use an option's long name and one value, as in cluster.sbatch.mail-type=END"
            yield Problem(f"cluster.sbatch.{key}", "is not an sbatch option with its value", fix)
        elif fix := _OURS.get(key.replace("_", "-"), ""):
            yield Problem(f"cluster.sbatch.{key}", "is set by the launcher", fix)
    yield from _line_breaks({**texts, "run.dir": folder})
    if "\\" in folder:
        yield Problem("run.dir", "Slurm cannot write its log to a path with a backslash", "choose another folder")


def _line_breaks(texts: Mapping[str, object]) -> Iterator[Problem]:
    for key, text in texts.items():
        if re.search(r"[\x00-\x08\n-\x1f]", str(text)):
            yield Problem(key, f"{text!r} holds a line break or a control character", "write it on one line")


def resources(cluster: ClusterConfig, ranks_per_node: int) -> Options:
    """The sbatch options that the config asks for. Each node runs one task, which starts its ranks."""
    extra = {key.replace("_", "-"): value for key, value in cluster.sbatch.items()}
    cpus = None if "cpus-per-gpu" in extra else 2 * (cluster.gpus_per_node or 0) or ranks_per_node
    elastic = (cluster.min_nodes or cluster.nodes) < cluster.nodes
    options = {
        "nodes": f"{cluster.min_nodes}-{cluster.nodes}" if elastic else cluster.nodes,
        "no-kill": elastic,
        "ntasks-per-node": None if elastic else 1,  # Slurm would count the tasks, and so the nodes, from the low end.
        "cpus-per-task": cluster.cpus_per_node or cpus,
        "gpus-per-node": cluster.gpus_per_node or None,
        **{key: getattr(cluster, key) for key in ("time", "partition", "account", "qos", "constraint", "mem")},
        "requeue": "no-requeue" not in extra,
        # The warning goes to the batch process, which passes it on. NCCL has a handler of its own for USR1.
        "signal": f"B:USR2@{_warning_seconds(cluster)}",
        **extra,
    }
    texts = {key: str(value) for key, value in options.items() if value is not None}
    return {key: text.lower() == "true" or text for key, text in texts.items() if text.lower() != "false"}


def batch_script(cluster: ClusterConfig, options: Options, log: Path, commands: Sequence[Sequence[str]]) -> str:
    """A script that runs the one command, or as an array one command a task. Only `log`'s name is a pattern."""
    options = {"job-name": "launch", "output": f"{str(log.parent).replace('%', '%%')}/{log.name}", **options}
    body = f"exec {shlex.join(commands[0])}"
    if "%a" in log.name:
        limit = f"%{cluster.array_parallelism}" if cluster.array_parallelism else ""
        options["array"] = f"0-{len(commands) - 1}{limit}"
        cases = (f"  {index}) exec {shlex.join(command)} ;;" for index, command in enumerate(commands))
        body = "\n".join(['case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac"])
    # The model's name and the sweep's folder become directives too.
    refuse(_line_breaks({f"sbatch --{key}": value for key, value in options.items()}))
    # sbatch takes a backslash as an escape even between single quotes.
    directives = {key: value if value is True else str(value).replace("\\", "\\\\") for key, value in options.items()}
    # sbatch reads directives up to the first command. With ours first, none can hide in the user's lines.
    return sbatch_script(body, directives, setup=["export PYTHONUNBUFFERED=1", *cluster.setup])


def _warning_seconds(cluster: ClusterConfig) -> int:
    """The grace period, but no more than a quarter of the limit, or a short job would only ever be warned."""
    limit = time_limit_seconds(cluster.time) or math.inf
    return max(1, min(math.ceil(min(cluster.grace, limit / 4)), 65535))


def time_limit_seconds(text: str | None) -> int | None:
    if not (match := _TIME.fullmatch(text or "")):
        return None
    days, *rest = match.groups()
    parts = [int(part) for part in rest if part is not None]
    units = (3600, 60, 1) if days is not None or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
