"""The batch script, which submitit renders.

submitit's executor is left out: it reports a task that raised as COMPLETED, waits for ever without `sacct`,
and requeues without saving.
"""

import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from launcher.cluster.slurm.commands import NO_ANSWER
from launcher.cluster.slurm.options import SUBMISSION, Options, as_options, count_gpus, given, gpus_on_a_node
from launcher.cluster.slurm.resources import TIME
from launcher.cluster.slurm.step import python_command, srun_command
from launcher.compat.submitit import sbatch_script
from launcher.config.schema.cluster import ClusterConfig
from launcher.errors import Problem, refuse

_ENDLESS = ("infinite", "unlimited", "0")
_SHAPE = {"nodes": "use cluster.nodes", **dict.fromkeys(("ntasks", "ntasks-per-node"), "use cluster.ranks_per_node")}
_OURS = {
    "sbatch": {
        **_SHAPE,
        "array": "sweep with `launch -m`",
        "ntasks-per-gpu": "use cluster.ranks_per_node",
        "signal": "use cluster.grace",
        "time": "use cluster.time",
        "wait": "use cluster.wait",
        "wrap": "use cluster.setup",
    },
    "srun": {**_SHAPE, **dict.fromkeys(("kill-on-bad-exit", "no-kill", "wait"), "use cluster.min_nodes")},
}
# Only Slurm's commands and bash run outside the step, and none of them inside it. The step's first task leaves the
# file `.requeue` for as long as the run should go on, and takes the file `.stop` for a signal, which a container's
# runtime might not pass on. `sites/slurm_job.py` has the other half.
_AROUND_A_STEP = """\
job=${{SLURM_ARRAY_TASK_ID:+${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID}}
job=${{job:-$SLURM_JOB_ID}} files=$1/logs/.slurm_$SLURM_JOB_ID warned=
unset "${{!SQUEUE_@}}" SLURM_CLUSTERS SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
set +e
ask() {{
  for pause in 1 2 4 8 15 30 0; do
    said=$("$@" 2>&1) && return
    grep -Eq {no_answer} <<<"$said" || break
    sleep $pause
  done
  echo "$said" >&2
  said=UNKNOWN
  return 1
}}
state() {{ ask squeue --all --noheader --states=all --format='%T %r' --jobs="$job"; }}
rm -f "$files.stop" "$files.requeue"
trap 'warned=1; echo SIGUSR1 >"$files.stop"' USR1
trap 'warned=1; echo SIGUSR2 >"$files.stop"' USR2
trap 'echo SIGTERM >"$files.stop"' TERM
state  # This waits for a busy controller, as srun would not.
{srun} "$@" &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?
if [[ -e $files.requeue ]]; then
  state
  if [[ $said == RUNNING* || $said == *TimeLimit* || ($said == UNKNOWN && $warned) ]]; then
    echo "requeueing job $job"
    ask scontrol requeue "$job"
  fi
fi
rm -f "$files.stop" "$files.requeue"
exit $status"""


def script_problems(cluster: ClusterConfig, folder: str) -> Iterator[Problem]:
    """What cannot be written as a directive."""
    if cluster.time is not None and cluster.time.lower() not in _ENDLESS and not TIME.fullmatch(cluster.time):
        fix = "write minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS, as in 90, 12:00:00 or 2-12"
        yield Problem("cluster.time", f"{cluster.time!r} is not a time that Slurm reads", fix)
    texts = {f"cluster.{key}": getattr(cluster, key) for key in ("partition", "account", "qos", "constraint", "mem")}
    yield from _line_breaks({**texts, "run.dir": folder})
    yield from _option_problems("sbatch", cluster.sbatch)
    yield from step_problems(cluster)
    yield from _gpu_problems(cluster)
    if "\\" in folder:
        yield Problem("run.dir", "Slurm cannot write its log to a path with a backslash", "choose another folder")


def step_problems(cluster: ClusterConfig) -> Iterator[Problem]:
    yield from _option_problems("srun", cluster.srun)
    yield from _line_breaks({"cluster.python": cluster.python})
    try:
        python_command(cluster)
    except ValueError as error:
        fix = "write a path, or a command whose words are quoted as in a shell"
        yield Problem("cluster.python", f"{cluster.python!r} is not a command: {str(error).lower()}", fix)


def _option_problems(tool: str, options: Mapping[str, object]) -> Iterator[Problem]:
    for key, value in options.items():
        name = f"cluster.{tool}.{key}"
        yield from _line_breaks({name: value})
        if not re.fullmatch(r"[a-z][a-z0-9_-]+", str(key)) or isinstance(value, list | dict):
            fix = f"use an option's long name and one value, as in cluster.{tool}.comment=a,b"
            yield Problem(name, f"is not an {tool} option with its value", fix)
        elif fix := _OURS[tool].get(key.replace("_", "-"), ""):
            yield Problem(name, "is set by the launcher", fix)


def _gpu_problems(cluster: ClusterConfig) -> Iterator[Problem]:
    extra = as_options({str(key): value for key, value in cluster.sbatch.items()})
    asked, total = gpus_on_a_node(extra, cluster.nodes), count_gpus(str(extra.get("gpus", "")))
    if total % cluster.nodes:
        cause = f"{cluster.nodes} nodes cannot share {total} GPUs equally"
        yield Problem("cluster.sbatch.gpus", cause, "use cluster.gpus_per_node")
    elif asked and cluster.gpus_per_node and asked != cluster.gpus_per_node:
        cause = f"is {cluster.gpus_per_node}, and cluster.sbatch asks for {asked} on a node"
        yield Problem("cluster.gpus_per_node", cause, "make them agree, or use cluster.gpus_per_node=null")
    elif cluster.device == "cuda" and not any("gpu" in str(option) for option in given(cluster).items()):
        yield Problem("cluster.gpus_per_node", "cluster.device is cuda, and no GPU is asked for", "set it")


def _line_breaks(texts: Mapping[str, object]) -> Iterator[Problem]:
    for key, text in texts.items():
        if re.search(r"[\x00-\x08\n-\x1f]", str(text)):
            yield Problem(key, f"{text!r} holds a line break or a control character", "write it on one line")


def batch_script(
    cluster: ClusterConfig, options: Options, log: Path, runs: Sequence[Sequence[str]], submission: str | None = None
) -> str:
    """A script that runs `launcher.jobs.batch` with the arguments of the one run, or as an array of one run a task.

    Only `log`'s name is a pattern.
    """
    options = {"job-name": "launch", "output": f"{str(log.parent).replace('%', '%%')}/{log.name}", **options}
    module = ["-P", "-m", "launcher.jobs.batch"]
    if cluster.python or cluster.srun:
        words = [*srun_command(cluster, "NODES"), *python_command(cluster), *module, "--in-step"]
        srun = re.sub(r"(?<= )(--nodes|--ntasks)=NODES\b", r"\1=$SLURM_JOB_NUM_NODES", shlex.join(words), count=2)
        start = "set --"  # The run's arguments become the script's own, which it passes to srun.
        rest = [_AROUND_A_STEP.format(srun=srun, no_answer=shlex.quote(NO_ANSWER))]
    else:
        start = f"exec {shlex.join([sys.executable, *module])}"
        rest = []
    lines = [f"{start} {shlex.join(run)}" for run in runs]
    if "%a" in log.name:
        limit = f"%{cluster.array_parallelism}" if cluster.array_parallelism else ""
        options["array"] = f"0-{len(runs) - 1}{limit}"
        cases = (f"  {index}) {line} ;;" for index, line in enumerate(lines))
        lines = ['case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac"]
    # The model's name and the sweep's folder become directives too.
    refuse(_line_breaks({f"sbatch --{key}": value for key, value in options.items()}))
    # sbatch takes a backslash as an escape even between single quotes.
    directives = {key: value if value is True else str(value).replace("\\", "\\\\") for key, value in options.items()}
    # sbatch reads directives up to the first command. With ours first, none can hide in the user's lines.
    exports = f"export PYTHONUNBUFFERED=1 {SUBMISSION}={submission or ''}"
    return sbatch_script("\n".join([*lines, *rest]), directives, setup=[exports, *cluster.setup])
