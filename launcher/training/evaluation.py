"""The loss on the validation set, every `eval.every` steps and after the last."""

import logging
import time
from collections import Counter
from dataclasses import replace

from launcher.config import Config
from launcher.data import IGNORED, Dataset, Samples, open_validation
from launcher.training.callback import Callback, Metrics
from launcher.training.trainer import Trainer

log = logging.getLogger(__name__)


def check_validation(config: Config, vocab_size: int, training: Dataset | None = None) -> None:
    """Before launch: tokenise the validation set, and say what it holds and what it shares with `training`."""
    if (dataset := open_validation(config, vocab_size, training)) is not None:
        log_notes(dataset, "validation: ")


def log_notes(dataset: Dataset, prefix: str = "") -> None:
    warnings = set(dataset.warnings)
    for note in dataset.notes:
        log.log(logging.WARNING if note in warnings else logging.INFO, "%s%s", prefix, note)


class Evaluation(Callback):
    _dataset: Dataset | None = None

    def on_start(self, trainer: Trainer) -> None:
        self._dataset = open_validation(trainer.config, trainer.blueprint.vocab_size)

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        config, dataset = trainer.config, self._dataset
        if dataset is None or (trainer.step % config.eval.every and trainer.step < config.train.steps):
            return
        started, sums = time.perf_counter(), Counter[str]()
        count = min(len(dataset), config.eval.samples or len(dataset))
        for first in range(0, count, config.train.global_batch):
            if trainer.interrupted():
                log.warning("The validation of step %d was left out, to save in time.", trainer.step)
                return
            rows = trainer.my_rows
            samples = dataset.take(first + rows.start, len(rows))
            kept = (count - first - rows.start) * trainer.objective.rows_per_example
            sums.update(trainer.evaluate(_only_first(kept, samples)))  # type: ignore[arg-type]
        weight, tokens = sums.pop("weight"), int(sums.pop("tokens"))
        metrics |= {f"val_{name}": total / weight if weight else float("nan") for name, total in sums.items()}
        metrics |= {"val_tokens": tokens, "val_seconds": time.perf_counter() - started}


def _only_first(count: int, samples: Samples) -> Samples:
    """The other rows still run, since every rank takes part in every collective, but they count as empty."""
    labels, lengths = samples.labels.copy(), samples.lengths.copy()
    labels[max(0, count) :], lengths[max(0, count) :] = IGNORED, 0
    return replace(samples, labels=labels, lengths=lengths)
