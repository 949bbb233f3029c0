"""The process that holds the run folder keeps `checkpoint.mirror` up to date, through all restarts of the ranks."""

import logging
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from launcher.cluster.signals import catch_stop_signals
from launcher.config import Config
from launcher.errors import RunError, Stopped
from launcher.run.folder import folder_of
from launcher.run.side_process import SideProcess

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 300.0

StopSignal = Callable[[], int]
"""The number of the stop signal that has come, or 0."""


def fetch_what_is_lost(config: Config) -> None:
    """For a queued job that holds its folder. A purge may have taken the checkpoints since the launch looked."""
    if not (url := _mirror_of(config)):
        return
    from launcher.checkpoint.mirror import Mirror
    from launcher.run.downloads import fetch_after, own_steps, reaching

    listed, whole = own_steps(folder_of(config))
    if whole is None or whole != listed:
        with reaching(url, is_needed=whole is None):
            fetch_after(Mirror(url), whole, folder_of(config))


@contextmanager
def mirroring(config: Config, stop_signal: StopSignal | None = None) -> Iterator[None]:
    """A run is done only when its copies are. One that stops or fails waits for them for `cluster.grace`.

    `stop_signal` is for a process that hears of a stop in a way of its own: from a file, or as a rank.
    """
    url, folder, grace = _mirror_of(config), folder_of(config), config.cluster.grace
    if not url:
        yield
        return
    from launcher.checkpoint.folders import CHECKPOINTS
    from launcher.checkpoint.mirror import PINNED
    from launcher.run.uploads import keep_mirrored

    # A queued job needs what is left of its time to requeue itself, and its next start copies the rest.
    after_a_stop = grace if config.cluster.name == "local" else 0
    lacking = f"{url} may lack the newest checkpoint, which the next start copies"
    uploader = _Uploader(partial(SideProcess, f"The copying to {url}", keep_mirrored, 0, run_dir=folder, url=url))
    try:
        try:
            yield
        except (Stopped, RunError) as error:
            with _listening(stop_signal) as heard:
                if uploader.finish(after_a_stop if isinstance(error, Stopped) else grace, heard) != 0:
                    _log.warning("%s", lacking)
            raise
        _log.info("finishing the copy to %s", url)
        with _listening(stop_signal) as heard:
            # A stop that came during the last step did not end the run. It still limits this wait.
            status = uploader.finish(after_a_stop if heard() else math.inf, heard)
            if status != 0 and heard():
                _log.warning("%s", lacking)
                raise Stopped(heard(), saved=True)
        if status != 0:
            fix = "Run the same command to try again: no step is repeated."
            raise RunError(f"the run has saved its last step in {folder}, but it could not be copied to {url}. {fix}")
    finally:
        uploader.kill()
        shutil.rmtree(folder / CHECKPOINTS / PINNED, ignore_errors=True)


@contextmanager
def _listening(stop_signal: StopSignal | None) -> Iterator[StopSignal]:
    with catch_stop_signals() as stop:
        yield lambda: (stop_signal() if stop_signal else 0) or stop.number


def _mirror_of(config: Config) -> str | None:
    return config.checkpoint.mirror if config.checkpoint.enabled and not config.bench.enabled else None


class _Uploader:
    """The side process that copies. It is started again whenever it dies, as when the kernel runs out of memory."""

    def __init__(self, start: Callable[[], SideProcess]) -> None:
        self._start = start
        self._process = start()
        self._is_over = threading.Event()
        self._watcher = threading.Thread(target=self._keep_alive, name="uploader", daemon=True)
        self._watcher.start()

    def finish(self, seconds: float, stop_signal: StopSignal) -> int | None:
        """0 once all is copied, and None if the time runs out. A first stop signal meanwhile ends the wait too."""
        give_up, earlier = time.monotonic() + seconds, stop_signal()
        self._stop_watching()
        if self._process.wait(0) is not None:
            self._restart()
        self._process.ask_to_end(is_done=True)
        while (status := self._process.wait(_POLL_SECONDS)) is None:
            # A wait without a limit also ends for a signal that came just before it began.
            is_stopped_since = stop_signal() and (not earlier or seconds == math.inf)
            if is_stopped_since or time.monotonic() >= give_up:
                break
        return status

    def kill(self) -> None:
        self._stop_watching()
        self._process.kill()

    def _stop_watching(self) -> None:
        self._is_over.set()
        self._watcher.join()

    def _keep_alive(self) -> None:
        pause = _FIRST_PAUSE
        while not self._is_over.wait(_POLL_SECONDS):
            if self._process.wait(0) is not None and not self._is_over.wait(pause):
                self._restart()
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _restart(self) -> None:
        _log.warning("%s has ended, and is started again", self._process.title)
        try:
            self._process = self._start()
        except OSError as error:
            _log.warning("%s could not be started: %s", self._process.title, error)
