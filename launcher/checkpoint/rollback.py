"""`checkpoint.rollback`: go back to an earlier step. The later checkpoints move to a folder of their own."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path

from launcher.checkpoint.best import BEST
from launcher.checkpoint.blobs import checksum
from launcher.checkpoint.folders import CHECKPOINTS, published, step_of, sync
from launcher.checkpoint.mirror import Mirror
from launcher.config.schema import Config
from launcher.errors import Problem, RequestError, first_line

LAST_REQUEST = ".rollback"
"""In the checkpoints folder and in the mirror: the digest of the request that last rolled the run back."""

_log = logging.getLogger(__name__)


def is_repeated(asked: Config, run_dir: Path) -> bool:
    """Whether the last rollback there was this very request. torchrun and Kubernetes restart a run by its command."""
    with suppress(OSError):
        return (run_dir / CHECKPOINTS / LAST_REQUEST).read_text() == _digest(asked)
    return False


def is_repeated_in(asked: Config, mirror: Mirror) -> bool:
    """The same, for a run that has lost its checkpoints folder."""
    return mirror.read(LAST_REQUEST) == _digest(asked).encode()


def roll_back(asked: Config, run_dir: Path, mirror: str | None) -> None:
    """Checkpoints move newest first, so that a kill leaves no gap in them and a repeat of the command can finish."""
    step, folder = asked.checkpoint.rollback, run_dir / CHECKPOINTS
    if step is None or is_repeated(asked, run_dir):
        return
    if mirror:
        _roll_back_mirror(mirror, step, _digest(asked))
    folder.mkdir(exist_ok=True)
    if later := [path for path in published(folder) if step_of(path) > step]:
        aside = next(path for number in count(1) if not (path := folder / f"rolled_back_{number}").exists())
        aside.mkdir()
        for path in later:
            path.rename(aside / path.name)
        if (folder / BEST).is_symlink() and not (folder / BEST).exists():
            (folder / BEST).rename(aside / BEST)
        sync(aside)
        _log.info("rolled back to step %d; the later checkpoints are now in %s", step, aside)
    (folder / LAST_REQUEST).write_text(_digest(asked))
    sync(folder)


def _roll_back_mirror(url: str, step: int, digest: str) -> None:
    try:
        mirror = Mirror(url)
        for later in [found for found in mirror.steps() if found > step]:
            _log.info("%s/step_%d is now %s", mirror.url, later, mirror.set_aside(f"step_{later}"))
        mirror.write(LAST_REQUEST, digest.encode())
    except Exception as error:  # Each kind of store has errors of its own.
        cause = f"the steps after {step} in {url} could not be moved aside: {first_line(error)}"
        raise RequestError(Problem("checkpoint.mirror", cause, "try again, or name another mirror")) from None


def _digest(asked: Config) -> str:
    """Where the run takes place is left out, since a restart may get another address, other nodes or a new folder."""
    request = asdict(asked)
    del request["cluster"], request["run"]["dir"]
    return checksum(json.dumps(request, default=str).encode())
