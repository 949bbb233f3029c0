"""Queue runs with Slurm, and follow them."""

import logging
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from launcher.cluster.launch import Launch
from launcher.cluster.lifecycle import freeze_launch
from launcher.cluster.sites.base import Scheduler
from launcher.cluster.slurm import queue
from launcher.cluster.slurm.allocation import current_allocation
from launcher.cluster.slurm.script import batch_script, resources, script_problems
from launcher.config import Config
from launcher.config.length import known_steps
from launcher.errors import Problem, RunError, collect
from launcher.run.folder import folder_of
from launcher.run.progress import show_progress
from launcher.run.status import read_status, update_status

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
_LONGEST_PAUSE = 30.0
_ACTIVE = ("queued", "running")


class SlurmQueue(Scheduler):
    """`cluster=slurm`, outside an allocation."""

    def applies(self) -> bool:
        cluster = self.asked.cluster
        return cluster.name == "slurm" and (cluster.dry_run or not current_allocation())

    def problems(self, config: Config) -> Iterator[Problem]:
        cluster = config.cluster
        problems = list(script_problems(cluster, str(folder_of(config))))
        asks_for_gpus = cluster.gpus_per_node or any("gpu" in str(option) for option in cluster.sbatch.items())
        if cluster.device == "cuda" and not asks_for_gpus:
            cause = "cluster.device is cuda, and no GPU is asked for"
            problems.append(Problem("cluster.gpus_per_node", cause, "set it"))
        if not problems and not cluster.dry_run:
            with collect(problems):
                queue.check(_script([Launch(config, {}, self.ranks_per_node(config))], None))
        yield from problems

    def run(self, launch: Launch) -> None:
        self.submit([launch])
        if launch.config.cluster.wait and not launch.config.cluster.dry_run:
            with show_progress(launch.folder, known_steps(launch.config)):
                self.wait_for([launch.folder])
            status = read_status(launch.folder)
            if status.state != "done":
                raise RunError(status.error)

    @staticmethod
    def submit(launches: Sequence[Launch], sweep: Path | None = None) -> None:
        """One job, or for a sweep an array. Points that ask for different resources get an array each."""
        alike: dict[str, list[Launch]] = {}
        for launch in launches:
            cluster = launch.config.cluster
            alike.setdefault(repr((resources(cluster, launch.ranks_per_node), cluster.setup)), []).append(launch)
        for group in alike.values():
            if group[0].config.cluster.dry_run:
                print(_script(group, sweep))
            else:
                _submit_job(group, sweep)

    @staticmethod
    def wait_for(folders: Sequence[Path]) -> None:
        jobs = {(read_status(folder).slurm_job or "").partition("_")[0] for folder in folders} - {""}
        began = asked = time.monotonic()
        try:
            while jobs:
                time.sleep(_POLL_SECONDS)
                # Status files are cheap to read. All users share the controller, so it is asked ever more rarely.
                running = any(read_status(folder).state in _ACTIVE for folder in folders)
                if not running or time.monotonic() - asked > min(_LONGEST_PAUSE, (asked - began) / 10):
                    asked = time.monotonic()
                    jobs = set(filter(queue.is_active, jobs))
        except KeyboardInterrupt:
            _log.info("no longer waiting; the job goes on until `%s`", shlex.join(["scancel", *sorted(jobs)]))
            raise
        for folder in folders:
            status = read_status(folder)
            if status.state not in ("done", "failed") and status.slurm_job:
                error = f"Slurm job {status.slurm_job} ended as {queue.state(status.slurm_job)} before the run did"
                update_status(folder, state="stopped" if status.state == "stopped" else "failed", error=error)

    @staticmethod
    def jobs_using(folder: Path) -> Iterator[Problem]:
        status, ours = read_status(folder), current_allocation()
        job = status.slurm_job if status.state in _ACTIVE else None
        if job and job != (ours and ours.job) and queue.is_active(job):
            yield Problem("run.dir", f"Slurm job {job} uses {folder}", f"wait for it, or end it with `scancel {job}`")


def _submit_job(launches: Sequence[Launch], sweep: Path | None) -> None:
    script = _script(launches, sweep)
    logs = (sweep or launches[0].folder) / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as starts:
        for launch in launches:
            starts.enter_context(freeze_launch(launch))
            starts.enter_context(_queued(launch.folder))
        job = queue.submit(script)
    (logs / f"slurm_{job}.sh").write_text(script)
    for index, launch in enumerate(launches):
        if read_status(launch.folder).slurm_job is None:  # A job that has begun has written its id itself.
            update_status(launch.folder, slurm_job=f"{job}_{index}" if sweep else job)
    log = logs / (f"slurm_{job}_*.log" if sweep else f"slurm_{job}.log")
    array = f", an array of {len(launches)}" if sweep else ""
    print(f"Submitted Slurm job {job}{array}\n  log:  {log}\n  stop: scancel {job}", flush=True)


@contextmanager
def _queued(folder: Path) -> Iterator[None]:
    """Around `sbatch`. The status is set first, since the job may begin before `sbatch` returns."""
    update_status(folder, state="queued")
    try:
        yield
    except BaseException as error:
        if read_status(folder).state == "queued":
            update_status(folder, state="failed", error=f"sbatch gave no job id: {error!r}")
        raise


def _script(launches: Sequence[Launch], sweep: Path | None) -> str:
    first = launches[0]
    options = {"job-name": first.config.model.name, **resources(first.config.cluster, first.ranks_per_node)}
    log = sweep / "logs/slurm_%A_%a.log" if sweep else first.folder / "logs/slurm_%j.log"
    commands = [[sys.executable, "-P", "-m", "launcher.jobs.batch", str(launch.folder)] for launch in launches]
    if sweep:
        commands = [[*command, str(sweep)] for command in commands]
    return batch_script(first.config.cluster, options, log, commands)
