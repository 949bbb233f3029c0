"""Before the checks of the model and the data: see that `checkpoint.mirror` works, and fetch what the run has lost."""

from collections.abc import Iterator
from pathlib import Path

from launcher.checkpoint.folders import CHECKPOINTS
from launcher.checkpoint.mirror import Mirror
from launcher.checkpoint.rollback import is_repeated, is_repeated_in
from launcher.config import Config
from launcher.errors import Problem, RequestError, first_line, refuse
from launcher.run.downloads import fetch, fetch_after, has_whole, own_steps, reaching
from launcher.run.folder import folder_of, hold

_KEY = "checkpoint.mirror"


def prepare_mirror(config: Config, asked: Config) -> None:
    """`asked` is the config as it was composed, by which a repeated rollback is known."""
    url, run_dir = config.checkpoint.mirror, folder_of(config)
    if not url or not config.checkpoint.enabled or config.bench.enabled:
        return
    mirror = _open(url, run_dir)
    if config.cluster.dry_run:
        return
    listed, whole = own_steps(run_dir)
    rollback = None if is_repeated(asked, run_dir) else config.checkpoint.rollback
    with reaching(url, is_needed=whole is None or rollback is not None):
        mirror.probe()
        newest = next(mirror.steps(), None)
        if newest is None:
            return
        if listed is None and config.checkpoint.resume is None:
            cause = f"null asks for a new run, and {url} already holds step_{newest}"
            raise RequestError(
                Problem("checkpoint.resume", cause, "name another mirror, or use checkpoint.resume=auto")
            )
        if rollback is not None and not (whole is None and is_repeated_in(asked, mirror)):
            if not has_whole(run_dir, rollback) and rollback in mirror.steps():
                with hold(run_dir):
                    refuse(fetch(mirror, [rollback], run_dir))
            return
        if listed is not None and whole is not None:
            refuse(_ahead_problems(mirror, newest, run_dir, listed))
        if whole is None or newest > whole:
            with hold(run_dir):
                fetch_after(mirror, whole, run_dir)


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
