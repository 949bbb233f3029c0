"""Each step's metrics to TensorBoard and to Weights & Biases, from the first rank."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from secrets import token_hex
from typing import Any

from launcher.config import Config
from launcher.errors import Problem
from launcher.training.callback import Callback, Metrics
from launcher.training.trainer import Trainer

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 10


def tracking_problems(config: Config) -> Iterator[Problem]:
    if config.track.wandb and find_spec("wandb") is None:
        yield Problem("track.wandb", "wandb is not installed", "run: pip install 'parallel-launcher[wandb]'")


def trackers(config: Config, run_dir: Path) -> list[Callback]:
    wanted = {TensorBoard: config.track.tensorboard, WeightsAndBiases: config.track.wandb}
    return [tracker(run_dir) for tracker, on in wanted.items() if on]


class _Tracker(Callback, ABC):
    """One that fails is dropped with a warning: metrics.jsonl has the same numbers, and the run is worth more."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._sink: Any = None
        self._failed = self._ended = False

    def on_start(self, trainer: Trainer) -> None:
        if trainer.groups.rank == 0:
            with self._forgiving():
                self._sink = self._open(trainer)

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        if self._sink is not None and not self._failed:
            with self._forgiving():
                self._write(trainer.step, {key: value for key, value in metrics.items() if math.isfinite(value)})

    def on_end(self, trainer: Trainer) -> None:
        self._ended = True

    def close(self) -> None:
        if self._sink is not None:
            with self._forgiving():
                self._finish()
            self._sink = None

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed = True
            log.warning("%s failed, and the run goes on without it: %s", type(self).__name__, error)

    @abstractmethod
    def _open(self, trainer: Trainer) -> Any: ...

    @abstractmethod
    def _write(self, step: int, metrics: Metrics) -> None: ...

    @abstractmethod
    def _finish(self) -> None: ...


class TensorBoard(_Tracker):
    def _open(self, trainer: Trainer) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        # The purge hides what an earlier attempt wrote past its last checkpoint.
        return SummaryWriter(str(self._run_dir / "tensorboard"), purge_step=trainer.step + 1, flush_secs=_FLUSH_SECONDS)

    def _write(self, step: int, metrics: Metrics) -> None:
        for key in metrics.keys() - {"step"}:
            self._sink.add_scalar(key, metrics[key], step)

    def _finish(self) -> None:
        self._sink.close()


class WeightsAndBiases(_Tracker):
    def _open(self, trainer: Trainer) -> Any:
        import wandb

        track, config = trainer.config.track, asdict(trainer.config)
        del config["cluster"]["setup"]  # Shell lines often export tokens.
        options: dict[str, Any] = {
            "id": self._run_id(),
            "project": track.project,
            "entity": track.entity,
            "name": track.name or "/".join(self._run_dir.parts[-2:]),
            "dir": self._run_dir,
            "config": config,
        }
        try:
            run = wandb.init(resume="allow", **options)
        except wandb.Error as error:
            log.warning("W&B logs offline; upload later with `wandb sync %s/wandb/offline-*`: %s", self._run_dir, error)
            wandb.teardown()
            run = wandb.init(mode="offline", **options)
        # W&B's own step cannot go back, as a resume from an earlier checkpoint does.
        run.define_metric("*", step_metric="step")
        return run

    def _write(self, step: int, metrics: Metrics) -> None:
        self._sink.log(metrics)

    def _finish(self) -> None:
        import wandb

        self._sink.finish(exit_code=0 if self._ended else 1)
        wandb.teardown()  # A rank exits without running `atexit`, which would end W&B's service.

    def _run_id(self) -> str:
        """One for the run folder, so that restarts and resumes continue the same curves."""
        path = self._run_dir / "wandb" / "run_id"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(token_hex(8))
        return path.read_text().strip()
