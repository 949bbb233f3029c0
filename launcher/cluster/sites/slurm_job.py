"""A submitted job: it runs the launch that is frozen in its folder, and requeues itself if it is stopped."""

import logging
from pathlib import Path

from launcher.checkpoint import newest_checkpoint
from launcher.cluster.launch import read_launch
from launcher.cluster.lifecycle import track_run
from launcher.cluster.quiet import import_torch_quietly
from launcher.cluster.signals import StopRequest
from launcher.cluster.sites.slurm_allocation import run_on_allocation
from launcher.cluster.slurm import queue
from launcher.cluster.slurm.allocation import Allocation, current_allocation
from launcher.config import Config
from launcher.errors import RequestError, RunError, Stopped
from launcher.run.console import log_to_console, resume_hint, say_stopped
from launcher.run.folder import hold
from launcher.run.status import read_status, update_status

_log = logging.getLogger(__name__)


def run_job(folder: Path, stop: StopRequest) -> int:
    """Returns the job's exit status."""
    with log_to_console():
        try:
            return _run(folder, stop)
        except (RequestError, RunError) as error:
            _log.info("error: %s\n%s", error, resume_hint(folder))
            return 2 if isinstance(error, RequestError) else 1


def _run(folder: Path, stop: StopRequest) -> int:
    import_torch_quietly()
    allocation = current_allocation()
    assert allocation is not None
    launch = read_launch(folder, has_devices=False)
    first_step = _saved_step(folder)
    with hold(folder):
        update_status(folder, slurm_job=allocation.job)
        try:
            with track_run(launch):
                run_on_allocation(launch, allocation, stop)
        except Stopped as stopped:
            say_stopped(stopped, launch.config)
            if not _requeue(launch.config, folder, allocation, gained=_saved_step(folder) > first_step):
                _log.info("%s", resume_hint(folder))
            return 128 + stopped.number
    _log.info("done")
    return 0


def _saved_step(folder: Path) -> int:
    checkpoint = newest_checkpoint(folder)
    return checkpoint.step if checkpoint else 0


def _requeue(config: Config, folder: Path, allocation: Allocation, gained: bool) -> bool:
    state = queue.state(allocation.job)
    # `scancel` sends SIGTERM too, and a requeue would bring the cancelled job back.
    if not config.checkpoint.enabled or not (state.startswith("RUNNING") or "TimeLimit" in state):
        return False
    idle = 0 if gained else read_status(folder).idle_requeues + 1
    if idle > config.cluster.max_restarts:
        _log.info("not requeued: %d runs in a row saved no step; raise cluster.time or cluster.grace", idle)
        return False
    update_status(folder, state="queued", idle_requeues=idle)
    _log.info("requeueing job %s", allocation.job)
    try:
        queue.requeue(allocation.job)
    except RunError as error:
        if not queue.state(allocation.job).startswith("RUNNING"):
            return True  # Slurm has begun to end this job, and its signal reached scontrol too.
        update_status(folder, state="stopped")
        _log.warning("%s", error)
        return False
    return True
