"""Queue runs with Slurm, and follow them."""

import logging
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.cluster.host import memory_problems
from launcher.cluster.launch import Launch, Learnt
from launcher.cluster.sites.base import NodeRequest, Scheduler
from launcher.cluster.slurm import queue
from launcher.cluster.slurm.allocation import current_allocation
from launcher.cluster.slurm.options import from_variables, given
from launcher.cluster.slurm.queue import SlurmJob
from launcher.cluster.slurm.record import recorded_job
from launcher.cluster.slurm.resources import gpus_asked, memory_asked
from launcher.cluster.slurm.script import script_problems
from launcher.cluster.slurm.submission import check_job, jobs_in, submit_all
from launcher.config import Config
from launcher.config.length import known_steps
from launcher.errors import Problem, RunError, collect
from launcher.run.folder import folder_of
from launcher.run.progress import show_progress
from launcher.run.status import read_status, update_status
from launcher.topology.nodes import fills_devices

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
_LONGEST_PAUSE = 30.0
_COMMANDS = ("sbatch", "srun", "squeue", "scontrol")


class SlurmQueue(Scheduler):
    """`cluster=slurm`, outside an allocation."""

    name = "slurm"

    def applies(self) -> bool:
        cluster = self.asked.cluster
        return cluster.name == self.name and (cluster.dry_run or not current_allocation())

    def learn(self) -> Learnt:
        cluster = self.asked.cluster
        if cluster.gpus_per_node or not fills_devices(self.asked) or any(script_problems(cluster, "")):
            return {}
        return {"cluster.gpus_per_node": gpus} if (gpus := gpus_asked(cluster)) else {}

    def node_request(self, config: Config) -> NodeRequest:
        cluster = config.cluster
        if any(script_problems(cluster, "")):
            return NodeRequest()
        cpus = str(given(cluster).get("cpus-per-task", ""))
        cores = int(cpus) if cpus.isdigit() else 0
        return NodeRequest(gpus_asked(cluster) or None, cores or None, memory_asked(cluster, cores))

    def problems(self, config: Config) -> Iterator[Problem]:
        problems = list(script_problems(config.cluster, str(folder_of(config))))
        if not problems and not config.cluster.dry_run:
            with collect(problems):
                check_job(config.cluster, self.ranks_per_node(config))
        yield from problems

    def shortages(self, launch: Launch) -> Iterator[Problem]:
        return memory_problems(launch, self.node_request(launch.config).memory_bytes, "the job asks for")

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
        submit_all(launches, sweep)

    @staticmethod
    def wait_for(folders: Sequence[Path]) -> None:
        jobs = {job.whole for folder in folders if (job := recorded_job(read_status(folder)))}
        pause, ask_at, was_over = _POLL_SECONDS, 0.0, False
        try:
            while jobs:
                time.sleep(_POLL_SECONDS)
                # Status files are cheap to read. All users share the controller, so it is asked ever more rarely.
                is_over = not any(read_status(folder).state in ("queued", "running") for folder in folders)
                if is_over and not was_over:
                    pause, ask_at = _POLL_SECONDS, 0.0
                was_over = is_over
                if time.monotonic() > ask_at:
                    jobs = set(filter(_may_be_active, jobs))
                    pause = min(1.5 * pause, _LONGEST_PAUSE)
                    ask_at = time.monotonic() + pause - _POLL_SECONDS
        except KeyboardInterrupt:
            commands = "; ".join(sorted(job.cancel_command for job in jobs))
            _log.info("no longer waiting; the job goes on until `%s`", commands)
            raise
        for folder in folders:
            status = read_status(folder)
            if status.state not in ("done", "failed") and (job := recorded_job(status)):
                error = f"Slurm job {job.id} ended as {queue.state(job)} before the run did"
                update_status(folder, state="stopped" if status.state == "stopped" else "failed", error=error)

    @staticmethod
    def jobs_using(folder: Path) -> Iterator[Problem]:
        allocation = current_allocation()
        return jobs_in(folder, allocation.job.id if allocation else None)

    @classmethod
    def diagnose(cls, config: Config) -> Iterator[tuple[str, str, str]]:
        missing, is_needed = [name for name in _COMMANDS if not shutil.which(name)], config.cluster.name == cls.name
        if not missing:
            job = os.environ.get("SLURM_JOB_ID")
            inside = f"; inside job {job}, whose nodes a launch will use" if job else ""
            yield "ok", f"{shutil.which('sbatch')}{inside}", ""
        elif is_needed or len(missing) < len(_COMMANDS):
            fix = "run on a login node, or `module load slurm`"
            yield "error" if is_needed else "warning", f"{', '.join(missing)} not on PATH", fix
        else:
            yield "ok", "not installed; only cluster=slurm needs it", ""
        if inherited := " ".join(f"--{option}={value}" for option, value in from_variables().items()):
            text = f"SBATCH_* variables give {inherited} to every job whose config does not say otherwise"
            yield "warning", text, "unset them, and use the cluster keys"


def _may_be_active(job: SlurmJob) -> bool:
    try:
        return queue.is_active(job)
    except RunError as error:
        _log.warning("%s; still waiting", error)
        return True
