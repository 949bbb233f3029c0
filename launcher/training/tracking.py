"""The first rank starts a side process for each tracker, and gives them a limited time at the end."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from launcher.config import Config
from launcher.errors import Problem
from launcher.run.folder import METRICS
from launcher.run.side_process import SideProcess
from launcher.run.trackers import TRACKERS, follow
from launcher.training.callback import Callback
from launcher.training.trainer import Trainer

log = logging.getLogger(__name__)

# After a stop signal or a failure, a requeue or a restart is waiting.
_HURRIED_SECONDS = 10.0


def tracking_problems(config: Config) -> Iterator[Problem]:
    for name, tracker in TRACKERS.items():
        if getattr(config.track, name) and find_spec(tracker.package) is None:
            fix = f"run: pip install 'parallel-launcher[{name}]'"
            yield Problem(f"track.{name}", f"{tracker.package} is not installed", fix)


class Tracking(Callback):
    """Each tracker follows metrics.jsonl from a side process, so one that hangs or fails cannot hold up a step."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir.absolute()
        self._followers: list[SideProcess] = []
        self._patience = 0.0
        self._is_done = False

    def on_start(self, trainer: Trainer) -> None:
        track, metrics = trainer.config.track, self._run_dir / METRICS
        wanted = [name for name in TRACKERS if getattr(track, name)]
        if trainer.groups.rank or not wanted:
            return
        self._patience = min(track.timeout, _HURRIED_SECONDS)
        config = asdict(trainer.config)
        del config["cluster"]["setup"]  # Shell lines often export tokens.
        start = {"step": trainer.step, "offset": metrics.stat().st_size if metrics.exists() else 0}
        for name in wanted:
            title = TRACKERS[name].title
            try:
                self._followers.append(
                    SideProcess(title, follow, self._patience, name=name, run_dir=self._run_dir, config=config, **start)
                )
            except OSError as error:
                log.warning("%s failed, and the run goes on without it: %s", title, error)

    def on_end(self, trainer: Trainer) -> None:
        self._is_done = True
        if not trainer.stopping:  # The other ranks wait meanwhile, and must not take it for a hang.
            self._patience = min(trainer.config.track.timeout, trainer.config.cluster.timeout / 2)

    def close(self) -> None:
        followers, self._followers = self._followers, []
        give_up = time.monotonic() + self._patience
        for follower in followers:
            follower.ask_to_end(self._is_done)
        for follower in followers:
            if follower.wait(max(0.0, give_up - time.monotonic())) is None:
                follower.kill()
                lacks = f"so it may lack steps that {METRICS} has. track.timeout sets that limit"
                log.warning("%s did not finish within %g s of the run, %s", follower.title, self._patience, lacks)
