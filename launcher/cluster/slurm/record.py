"""What a run folder's status says of its Slurm job, under the keys that begin with `slurm_`."""

from pathlib import Path

from launcher.cluster.slurm import queue
from launcher.cluster.slurm.queue import SlurmJob
from launcher.disks import look_again, wait_to_see
from launcher.run.folder import STATUS
from launcher.run.status import Status, stored_status


def script_name(submission: str) -> str:
    """Slurm lists a job with its script's path, so this name finds a job whose id we never heard."""
    return f"slurm_submission_{submission}.sh"


def recorded_job(status: Status) -> SlurmJob | None:
    job = status.site.get("slurm_job")
    return SlurmJob(job, status.site.get("slurm_cluster")) if job else None


def active_job(status: Status) -> SlurmJob | None:
    """The folder's job, if it waits or runs. Raises `RunError` if Slurm does not say."""
    if job := recorded_job(status):
        return job if queue.is_active(job) else None
    if submission := status.site.get("slurm_submission"):
        return queue.find_by_script(script_name(submission), status.site.get("slurm_cluster"))
    return None


def is_superseded(folder: Path, submission: str | None) -> bool | None:
    """Whether a later launch has taken the folder, or None if its status cannot be read from here.

    A job that an earlier release queued has no `submission`.
    """

    def is_anothers() -> bool | None:
        status = stored_status(folder)
        return None if status is None else status.site.get("slurm_submission") != (submission or None)

    # This node may still have an earlier status in its cache, or none, so only our own is believed at once.
    look_again(folder / STATUS)
    if wait_to_see(folder / STATUS, lambda: is_anothers() is False):
        return False
    return is_anothers()
