"""Fetch from `checkpoint.mirror` what a run's folder has lost. The caller holds the folder."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.checkpoint.blobs import DamageError
from launcher.checkpoint.folders import CHECKPOINTS, clear_unfinished, open_whole, published, step_of
from launcher.checkpoint.mirror import Mirror
from launcher.checkpoint.rollback import LAST_REQUEST
from launcher.disks import disk_fault
from launcher.errors import Problem, RequestError, first_line, refuse
from launcher.run.folder import METRICS, writing

_log = logging.getLogger(__name__)


def has_whole(run_dir: Path, step: int) -> bool:
    """Checksums are not read, since that would take one process as long as a download."""
    try:
        open_whole(run_dir / CHECKPOINTS / f"step_{step}")
    except DamageError:
        return False
    return True


def own_steps(run_dir: Path) -> tuple[int | None, int | None]:
    """The newest step that the folder lists, and the newest of which it has a whole checkpoint."""
    steps = [step_of(path) for path in published(run_dir / CHECKPOINTS)]
    return max(steps, default=None), next((step for step in steps if has_whole(run_dir, step)), None)


@contextmanager
def reaching(url: str, is_needed: bool) -> Iterator[None]:
    """Around the use of a mirror. A run without checkpoints needs it, or it might start anew and lose its work."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # Each kind of store has errors of its own.
        if disk_fault(error):
            raise
        cause, fix = f"{url} cannot be used: {first_line(error)}", "check the bucket, the endpoint and the credentials"
        if is_needed:
            raise RequestError(Problem("checkpoint.mirror", cause, fix)) from None
        _log.warning("%s. The run goes on from its own checkpoints, and the copies are tried again", cause)


def fetch_after(mirror: Mirror, whole: int | None, run_dir: Path) -> None:
    """The newest sound copy that is newer than step `whole`, which the run has and otherwise goes on from."""
    if steps := [step for step in mirror.steps() if whole is None or step > whole]:
        problems = fetch(mirror, steps, run_dir)
        if whole is None:
            refuse(problems)


def fetch(mirror: Mirror, steps: Iterable[int], run_dir: Path) -> list[Problem]:
    """The first of `steps` that is sound, with the run's best checkpoint and its history. Or why none is sound."""
    folder, problems = run_dir / CHECKPOINTS, list[Problem]()
    folder.mkdir(exist_ok=True)
    clear_unfinished(folder)
    # First, since a start that finds a checkpoint fetches nothing.
    records = [run_dir / METRICS]
    if own_steps(run_dir)[1] is None:  # Otherwise the user may have removed this one, to roll back again.
        records.append(folder / LAST_REQUEST)
    for path in records:
        if not path.exists() and (content := mirror.read(path.name)):
            with writing(path):
                path.write_bytes(content)
    for step in steps:
        _log.info("fetching step %d from %s", step, mirror.url)
        try:
            checkpoint = mirror.download(step, folder)
        except DamageError as error:
            _log.warning("the copy of step %d is damaged (%s)", step, first_line(error))
            problems += error.problems
            continue
        best = checkpoint.metadata.best.get("step", step)
        if not has_whole(run_dir, best):
            with suppress(DamageError):  # The next evaluation then finds a new best.
                mirror.download(best, folder)
        return []
    return problems
