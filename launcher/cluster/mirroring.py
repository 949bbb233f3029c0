"""The process that holds the run folder keeps `checkpoint.mirror` up to date, through all restarts of the ranks."""

import logging
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from launcher.cluster.signals import catch_stop_signals
from launcher.config import Config
from launcher.errors import RunError, Stopped
from launcher.run.folder import folder_of
from launcher.run.side_process import SideProcess

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2


@contextmanager
def mirroring(config: Config) -> Iterator[None]:
    """A run is done only when its copies are. One that stops or fails waits for them for `cluster.grace`."""
    url, folder = config.checkpoint.mirror, folder_of(config)
    if not url or not config.checkpoint.enabled or config.bench.enabled:
        yield
        return
    from launcher.checkpoint.folders import CHECKPOINTS
    from launcher.checkpoint.mirror import PINNED
    from launcher.run.uploads import keep_mirrored

    start = partial(SideProcess, f"The copying to {url}", keep_mirrored, 0, run_dir=folder, url=url)
    uploader = start()
    try:
        try:
            yield
        except (Stopped, RunError) as error:
            # A queued job needs what is left of its time to requeue itself, and its next start copies the rest.
            is_requeued = isinstance(error, Stopped) and config.cluster.name != "local"
            if _finish(uploader, 0 if is_requeued else config.cluster.grace) != 0:
                _log.warning("%s may lack the newest checkpoint, which the next start copies", url)
            raise
        if uploader.wait(0) is not None:  # It has crashed.
            uploader = start()
        _log.info("finishing the copy to %s", url)
        if _finish(uploader, math.inf) != 0:
            fix = "Run the same command to try again: no step is repeated."
            raise RunError(f"the run has saved its last step in {folder}, but it could not be copied to {url}. {fix}")
    finally:
        uploader.kill()
        shutil.rmtree(folder / CHECKPOINTS / PINNED, ignore_errors=True)


def _finish(uploader: SideProcess, seconds: float) -> int | None:
    """A stop signal that comes meanwhile ends the wait."""
    give_up = time.monotonic() + seconds
    uploader.ask_to_end(is_done=True)
    with catch_stop_signals() as stop:
        earlier = stop.number
        while (status := uploader.wait(_POLL_SECONDS)) is None and time.monotonic() < give_up:
            if stop.number != earlier:
                raise Stopped(stop.number, saved=True)
    return status
