"""What a submitted job runs: `python -m launcher.jobs.batch RUN_DIR [SWEEP_DIR]`."""

import logging
import sys
from pathlib import Path

from launcher.checkpoint import newest_checkpoint
from launcher.cluster.quiet import import_torch_quietly
from launcher.cluster.signals import Stopped, StopRequest, catch_stop_signals
from launcher.cluster.slurm import queue
from launcher.cluster.slurm.allocation import Allocation, current_allocation
from launcher.config import Config, thaw
from launcher.errors import RequestError, RunError
from launcher.jobs.attend import watch
from launcher.jobs.console import log_to_console, resume_hint, say_stopped
from launcher.jobs.folder import CONFIG, hold, read_status, update_status
from launcher.jobs.layout import layout_elsewhere
from launcher.jobs.summary import save_summary

_log = logging.getLogger("launcher.jobs.batch")


def _run(folder: Path, stop: StopRequest) -> int:
    import_torch_quietly()
    from launcher.jobs.head import run_on_allocation

    allocation = current_allocation()
    assert allocation is not None
    config = thaw(folder / CONFIG)
    config.run.dir = str(folder)
    layout = layout_elsewhere(config)
    first_step = _saved_step(folder)
    with hold(folder):
        update_status(folder, slurm_job=allocation.job)
        try:
            with watch(layout):
                run_on_allocation(layout, allocation, stop)
        except Stopped as stopped:
            say_stopped(stopped, config)
            if not _requeue(config, folder, allocation, gained=_saved_step(folder) > first_step):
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


def _main(folder: Path, sweep: Path | None = None) -> int:
    with catch_stop_signals() as stop, log_to_console():
        try:
            return _run(folder, stop)
        except (RequestError, RunError) as error:
            _log.info("error: %s\n%s", error, resume_hint(folder))
            return 1 + isinstance(error, RequestError)
        finally:
            if sweep:
                save_summary(sweep)


if __name__ == "__main__":
    sys.exit(_main(*map(Path, sys.argv[1:])))
