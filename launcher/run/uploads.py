"""The side process that copies a run's checkpoints to `checkpoint.mirror` as they appear."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.blobs import DamageError
from launcher.checkpoint.folders import CHECKPOINTS, published
from launcher.checkpoint.manifest import MANIFEST
from launcher.checkpoint.mirror import Mirror
from launcher.errors import first_line
from launcher.run.folder import METRICS
from launcher.run.side_process import RunEnd

_log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_LONGEST_PAUSE = 60.0
_LAST_TRIES = 3


def keep_mirrored(ending: RunEnd, run_dir: str, url: str) -> int:
    """The newest goes first. While the run lasts there is no limit to the tries. Returns 0 if all are there."""
    folder, failures, last_tries = Path(run_dir), 0, 0
    settled: set[tuple[Path, int]] = set()
    waiting: list[tuple[Path, int]] = []
    while True:
        is_over, what = ending.is_set(), "the checkpoints"
        try:
            present = _present(folder)
            for path in {path for path, _ in set(waiting) - settled} - {path for path, _ in present}:
                _log.warning("%s was pruned before it could be copied to %s; raise checkpoint.keep", path.name, url)
            waiting = [one for one in present if one not in settled]
            if not waiting:
                if is_over:
                    return 0
                ending.wait(_POLL_SECONDS)
                continue
            path = waiting[0][0]
            what = path.name
            try:
                _copy(folder, path, Mirror(url), is_newest=waiting[0] == present[0])
            except Exception:
                if path.exists():
                    raise
                continue
        except Exception as error:  # The store has errors of its own, and a shared disk can fail for a moment too.
            failures, last_tries = failures + 1, last_tries + is_over
            _log.warning("%s could not be copied to %s yet: %s", what, url, first_line(error))
            if last_tries == _LAST_TRIES:
                return 1
            if is_over:
                time.sleep(2**last_tries)
            else:
                ending.wait(min(_LONGEST_PAUSE, 2 ** min(failures, 10)))
        else:
            settled.add(waiting[0])
            failures = last_tries = 0


def _present(run_dir: Path) -> list[tuple[Path, int]]:
    """Each with the time of its manifest, since a step that was damaged is saved again under the same name."""
    present = []
    for path in published(run_dir / CHECKPOINTS):
        # Other errors pass. A checkpoint that was left out for one of them would count as copied.
        with suppress(FileNotFoundError, PermissionError):
            present.append((path, (path / MANIFEST).stat().st_mtime_ns))
    return present


def _copy(run_dir: Path, path: Path, mirror: Mirror, is_newest: bool) -> None:
    # Ahead of the checkpoint, so that the history reaches at least as far as the newest whole copy.
    if is_newest and (run_dir / METRICS).is_file():
        mirror.write(METRICS, (run_dir / METRICS).read_bytes())
    try:
        if mirror.upload(path):
            _log.info("%s is copied to %s", path.name, mirror.url)
    except DamageError as error:
        if not path.exists():
            raise
        _log.warning("%s is not copied to %s, since it is damaged: %s", path.name, mirror.url, first_line(error))
