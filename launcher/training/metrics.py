"""`metrics.jsonl`: one line a step, each step once."""

import json
import math
from pathlib import Path

from launcher.run.folder import METRICS
from launcher.training.callback import Callback, Metrics
from launcher.training.trainer import Trainer


class MetricsFile(Callback):
    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / METRICS

    def on_start(self, trainer: Trainer) -> None:
        if trainer.groups.rank == 0 and self._path.exists():
            self._drop_after(trainer.step)

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        if trainer.groups.rank == 0:
            # JSON has no infinity, which is the norm of a step that fp16 skips.
            line = json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()})
            with self._path.open("a") as file:
                file.write(line + "\n")

    def last(self) -> Metrics:
        """The newest line, for a run that had no steps left to take."""
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        return json.loads(lines[-1]) if lines else {}

    def _drop_after(self, step: int) -> None:
        with self._path.open("r+b") as file:
            length = 0
            for line in file:
                try:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                except ValueError:
                    break
                length += len(line)
            file.truncate(length)
