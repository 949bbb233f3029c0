"""Slurm's commands. None needs `sacct`, which many clusters lack."""

import re
import shutil
import subprocess

from launcher.errors import Problem, RequestError, RunError


def check(script: str) -> None:
    """Refuse a script that Slurm would not take."""
    _sbatch(script, "--test-only")


def submit(script: str) -> str:
    """Queue `script` and return the job's id."""
    return _sbatch(script, "--parsable").strip().splitlines()[-1].partition(";")[0]


def _sbatch(script: str, flag: str) -> str:
    if not shutil.which("sbatch"):
        fix = "run this on a login node, or print the script with cluster.dry_run=true"
        raise RequestError(Problem("cluster", "cluster=slurm needs sbatch, which is not on the PATH", fix))
    done = _run("sbatch", flag, text=script)
    if done.returncode:
        said = "; ".join(line.removeprefix("sbatch: ").removeprefix("error: ") for line in done.stderr.splitlines())
        fix = "correct the cluster keys; cluster.dry_run=true prints the script, and `sinfo` lists what there is"
        raise RequestError(Problem("cluster", f"Slurm refused the job: {said}", fix))
    return done.stdout


def is_active(job: str) -> bool:
    """Whether the job, or any task of an array, waits or runs. A controller that does not answer counts as yes."""
    if not shutil.which("squeue"):
        return False
    done = _run("squeue", "--noheader", "--format=%T", f"--jobs={job}")
    return bool(done.stdout.strip()) if done.returncode == 0 else "Invalid job id" not in done.stderr


def state(job: str) -> str:
    """Such as `FAILED (NonZeroExitCode)`, for the few minutes that Slurm remembers a job."""
    found = _run("squeue", "--noheader", "--states=all", "--format=%T (%r)", f"--jobs={job}").stdout
    return found.strip().removesuffix(" (None)") or "UNKNOWN"


def requeue(job: str) -> None:
    _scontrol("requeue", job)


def node_addresses(node_list: str) -> list[str]:
    """Where the nodes are. Their names need not resolve."""
    return re.findall(r"\bNodeAddr=(\S+)", _scontrol("--oneliner", "show", "node", node_list))


def _scontrol(*words: str) -> str:
    done = _run("scontrol", *words)
    if done.returncode:
        raise RunError(f"`scontrol {' '.join(words)}` failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def _run(*command: str, text: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, input=text, capture_output=True, text=True, start_new_session=True)
    except FileNotFoundError:
        raise RunError(f"Slurm's {command[0]} is not on the PATH") from None
