"""Before the checks: see that `checkpoint.mirror` can be written, and fetch a checkpoint for a run that has none."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.blobs import DamageError
from launcher.checkpoint.folders import CHECKPOINTS, clear_unfinished, published, step_of
from launcher.checkpoint.manifest import MANIFEST
from launcher.checkpoint.mirror import Mirror
from launcher.config import Config
from launcher.disks import disk_fault
from launcher.errors import Problem, RequestError, first_line, refuse
from launcher.run.folder import METRICS, folder_of, hold, writing

_log = logging.getLogger(__name__)
_KEY = "checkpoint.mirror"


def prepare_mirror(config: Config) -> None:
    url, run_dir = config.checkpoint.mirror, folder_of(config)
    if not url or not config.checkpoint.enabled or config.bench.enabled:
        return
    mirror = _open(url, run_dir)
    if config.cluster.dry_run:
        return
    own, rollback = [step_of(path) for path in published(run_dir / CHECKPOINTS)], config.checkpoint.rollback
    try:
        mirror.probe()
        newest = next(mirror.steps(), None)
        if newest is None:
            return
        if not own and config.checkpoint.resume is None:
            cause = f"null asks for a new run, and {url} already holds step_{newest}"
            raise RequestError(
                Problem("checkpoint.resume", cause, "name another mirror, or use checkpoint.resume=auto")
            )
        if rollback is not None:
            if rollback not in own and rollback in mirror.steps():
                _fetch(mirror, iter([rollback]), run_dir)
        elif own:
            refuse(_ahead_problems(mirror, newest, run_dir, own[0]))
        else:
            _fetch(mirror, mirror.steps(), run_dir)
    except RequestError:
        raise
    except Exception as error:  # Each kind of store has errors of its own.
        if disk_fault(error):
            raise
        cause = f"{url} cannot be used: {first_line(error)}"
        # Without checkpoints of its own, the run might start anew though the mirror has its work.
        if not own or rollback is not None:
            raise RequestError(Problem(_KEY, cause, "check the bucket, the endpoint and the credentials")) from None
        _log.warning("%s. The run goes on from its own checkpoints, and the copies are tried again", cause)


def _open(url: str, run_dir: Path) -> Mirror:
    if "://" not in url and not Path(url).expanduser().is_absolute():
        raise RequestError(
            Problem(_KEY, f"{url} is neither a URL nor an absolute path", f"write s3://{url} or the like")
        )
    if Path(url.removeprefix("file://")).expanduser().resolve() in (run_dir, run_dir / CHECKPOINTS):
        raise RequestError(Problem(_KEY, "it is the run's own folder", "name a store, or a folder on another disk"))
    try:
        return Mirror(url)
    except ImportError as error:
        package = "'parallel-launcher[s3]'" if url.startswith("s3") else "the package that it names"
        raise RequestError(Problem(_KEY, f"{url} cannot be opened: {error}", f"pip install {package}")) from None
    except Exception as error:
        fix = "write a URL that fsspec knows, such as s3://bucket/runs/a or gs://bucket/runs/a"
        raise RequestError(Problem(_KEY, f"{url} cannot be opened: {first_line(error)}", fix)) from None


def _ahead_problems(mirror: Mirror, newest: int, run_dir: Path, own: int) -> Iterator[Problem]:
    if newest > own:
        cause = f"{mirror.url} has step {newest}, and {run_dir} only step {own}"
        fix = f"go on from the mirror in a new run.dir, or from step {own} with checkpoint.rollback={own}"
        yield Problem(_KEY, cause, f"{fix}; if it is another run's, name another mirror")


def _fetch(mirror: Mirror, steps: Iterator[int], run_dir: Path) -> None:
    """The first of `steps` that is sound, with the run's best checkpoint and its history."""
    folder, problems = run_dir / CHECKPOINTS, list[Problem]()
    with hold(run_dir):
        clear_unfinished(folder)
        # First, since a start that finds a checkpoint fetches nothing.
        if not (run_dir / METRICS).exists() and (history := mirror.read(METRICS)):
            with writing(run_dir / METRICS):
                (run_dir / METRICS).write_bytes(history)
        for step in steps:
            _log.info("fetching step %d from %s", step, mirror.url)
            try:
                checkpoint = mirror.download(step, folder)
            except DamageError as error:
                _log.warning("the copy of step %d is damaged (%s)", step, first_line(error))
                problems += error.problems
                continue
            best = checkpoint.metadata.best.get("step", step)
            if not (folder / f"step_{best}" / MANIFEST).exists():
                with suppress(DamageError):  # The next evaluation then finds a new best.
                    mirror.download(best, folder)
            return
    refuse(problems)
