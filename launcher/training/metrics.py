"""`metrics.jsonl`: one line a step, each step once."""

import json
import math
from pathlib import Path

from launcher.run.folder import METRICS, writing
from launcher.run.history import last_metrics, set_aside_after
from launcher.training.callback import Callback, Metrics
from launcher.training.trainer import Trainer


class MetricsFile(Callback):
    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / METRICS

    def on_start(self, trainer: Trainer) -> None:
        if trainer.groups.rank == 0:
            set_aside_after(self._path.parent, trainer.step)

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        if trainer.groups.rank == 0:
            # JSON has no infinity, which is the norm of a step that fp16 skips.
            line = json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()})
            with writing(self._path), self._path.open("a") as file:
                file.write(line + "\n")

    def last(self) -> Metrics:
        """The newest line, for a run that had no steps left to take."""
        return last_metrics(self._path.parent)
