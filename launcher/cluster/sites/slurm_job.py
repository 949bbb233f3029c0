"""A submitted job: it runs the launch that is frozen in its folder, and is requeued if it is stopped.

Its head holds the folder and the store. That is the batch process; or, where Python runs only inside the step, as in a
container, the step's first task. That one can run no Slurm command, and leaves the requeue to the batch script.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from launcher.checkpoint import newest_checkpoint
from launcher.cluster.launch import Launch, read_launch
from launcher.cluster.lifecycle import track_run
from launcher.cluster.mirroring import fetch_what_is_lost
from launcher.cluster.network import Address, serve
from launcher.cluster.node import unseen_folder
from launcher.cluster.quiet import import_torch_quietly
from launcher.cluster.signals import StopRequest
from launcher.cluster.sites.slurm_allocation import agent_arguments, follow_agents, run_on_allocation
from launcher.cluster.sites.slurm_node import run_node_agent
from launcher.cluster.slurm import queue
from launcher.cluster.slurm.allocation import Allocation, Step, current_allocation, current_step
from launcher.cluster.slurm.options import SUBMISSION
from launcher.cluster.slurm.record import is_superseded
from launcher.config import Config
from launcher.errors import RequestError, RunError, Stopped
from launcher.run.console import log_to_console, resume_hint, say_stopped
from launcher.run.folder import STATUS, hold
from launcher.run.status import read_status, recording_failure, update_status

_log = logging.getLogger(__name__)
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
_NOT_REQUEUED = "not requeued: %d runs in a row saved no step; raise cluster.time or cluster.grace"


class _Superseded(RunError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"a later launch has taken {folder}, so this job leaves it alone")


def run_job(folder: Path, stop: StopRequest, in_step: bool = False) -> int:
    """Returns the job's exit status."""
    with log_to_console():
        try:
            import_torch_quietly()
            allocation = current_allocation()
            assert allocation is not None
            _check_owner(folder)
            run = _run_task if in_step else _run_batch
            return run(read_launch(folder, has_devices=False), allocation, stop)
        except (RequestError, RunError) as error:
            _log.info("error: %s\n%s", error, "" if isinstance(error, _Superseded) else resume_hint(folder))
            return 2 if isinstance(error, RequestError) else 1
        except Stopped as stopped:
            return 128 + stopped.number


def _check_owner(folder: Path) -> None:
    is_taken = is_superseded(folder, os.environ.get(SUBMISSION))
    if is_taken is None:
        raise RequestError(unseen_folder(f"the {folder / STATUS} that the launch wrote"))
    if is_taken:
        raise _Superseded(folder)


@contextmanager
def _claim(launch: Launch, allocation: Allocation, stop: StopRequest) -> Iterator[None]:
    """The submitter has the lock until it knows our id, and a dead node's lasts until the file server gives it up."""
    give_up = time.monotonic() + launch.config.cluster.startup_timeout / 2
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(hold(launch.folder))
                break
            except RequestError:
                if time.monotonic() > give_up:
                    raise
            stop.raise_if_signalled()
            _check_owner(launch.folder)
            time.sleep(1)
        _check_owner(launch.folder)
        update_status(launch.folder, slurm_job=allocation.job.id)
        with recording_failure(launch.folder):
            fetch_what_is_lost(launch.config)
        yield


def _run_batch(launch: Launch, allocation: Allocation, stop: StopRequest) -> int:
    folder = launch.folder
    with _claim(launch, allocation, stop):
        first_step = _saved_step(folder)
        try:
            with track_run(launch):
                run_on_allocation(launch, allocation, stop)
        except Stopped as stopped:
            say_stopped(stopped, launch.config)
            gained, was_warned = _saved_step(folder) > first_step, stopped.number in _WARNINGS
            if not _requeue(launch.config, folder, allocation, gained, was_warned):
                _log.info("%s", resume_hint(folder))
            return 128 + stopped.number
    _log.info("done")
    return 0


def _saved_step(folder: Path) -> int:
    checkpoint = newest_checkpoint(folder)
    return checkpoint.step if checkpoint else 0


def _requeue(config: Config, folder: Path, allocation: Allocation, gained: bool, was_warned: bool) -> bool:
    job, state = allocation.job, queue.state(allocation.job)
    if _has_been_requeued(state):
        update_status(folder, state="queued")
        _log.info("Slurm has requeued job %s, which will go on by itself", job.id)
        return True
    # `scancel` sends SIGTERM too, and a requeue would bring the cancelled job back.
    is_wanted = state.name == "RUNNING" or state.reason == "TimeLimit" or (state.name == "UNKNOWN" and was_warned)
    if not config.checkpoint.enabled or not is_wanted:
        return False
    idle = 0 if gained else read_status(folder).site.get("idle_requeues", 0) + 1
    if idle > config.cluster.max_restarts:
        _log.info(_NOT_REQUEUED, idle)
        return False
    update_status(folder, state="queued", idle_requeues=idle)
    _log.info("requeueing job %s", job.id)
    try:
        queue.requeue(job)
    except RunError as error:
        # Its signal may have reached scontrol too, or a request that timed out was carried out.
        if _has_been_requeued(queue.state(job)):
            return True
        update_status(folder, state="stopped")
        _log.warning("%s", error)
        return False
    return True


def _has_been_requeued(state: queue.JobState) -> bool:
    return state.restarts > int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _run_task(launch: Launch, allocation: Allocation, stop: StopRequest) -> int:
    step, folder, cluster = current_step(), launch.folder, launch.config.cluster
    assert step is not None
    address = _head_address(step)
    if step.task:  # The first node may still be fetching its container.
        run_node_agent(folder, address, step.nodes, stop, cluster.startup_timeout)
        return 0
    store, files = serve(*address), folder / "logs" / f".slurm_{os.environ['SLURM_JOB_ID']}"
    requeue_file = files.with_name(f"{files.name}.requeue")
    stop_signal = _stop_from(files.with_name(f"{files.name}.stop"), stop)
    with _claim(launch, allocation, stop):
        first_step, idle = _count_start(folder)
        if launch.config.checkpoint.enabled and idle < cluster.max_restarts:
            requeue_file.touch()  # Now, since a lost node makes srun kill this task.
        try:
            with track_run(launch, stop_signal):
                command = [sys.executable, *agent_arguments(launch, store, step.nodes)]
                agent = subprocess.Popen(command, stdin=subprocess.DEVNULL)
                follow_agents(agent, store, stop_signal)
        except Stopped as stopped:
            say_stopped(stopped, launch.config)
            if _saved_step(folder) > first_step:
                requeue_file.touch()
            if requeue_file.exists() and stopped.number in _WARNINGS:
                update_status(folder, state="queued")
            elif requeue_file.exists():
                _log.info("unless the job is requeued, %s", resume_hint(folder))
            elif launch.config.checkpoint.enabled:
                _log.info(f"{_NOT_REQUEUED}\n%s", idle + 1, resume_hint(folder))
            return 128 + stopped.number
        except BaseException:
            requeue_file.unlink(missing_ok=True)
            raise
        requeue_file.unlink(missing_ok=True)
    _log.info("done")
    return 0


def _head_address(step: Step) -> Address:
    try:
        return step.address()
    except RequestError:  # srun was called on the first node, and tells each task where it came from.
        return os.environ["SLURM_LAUNCH_NODE_IPADDR"], step.port


def _count_start(folder: Path) -> tuple[int, int]:
    """The step that this start goes on from, and how many starts in a row before it saved none."""
    step, site = _saved_step(folder), read_status(folder).site
    idle = site.get("idle_requeues", 0) + 1 if site.get("slurm_first_step") == step else 0
    update_status(folder, slurm_first_step=step, idle_requeues=idle)
    return step, idle


def _stop_from(file: Path, stop: StopRequest) -> Callable[[], int]:
    """The batch script writes the name of a signal that it gets to `file`."""

    def number() -> int:
        name = file.read_text().strip() if file.exists() else ""
        return signal.Signals[name] if name else stop.number

    return number
