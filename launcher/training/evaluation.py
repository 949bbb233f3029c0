"""The loss on the validation set, every `eval.every` steps and after the last."""

import logging
import time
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
        started, loss, tokens = time.perf_counter(), 0.0, 0
        count = min(len(dataset), config.eval.samples or len(dataset))
        for first in range(0, count, config.train.global_batch):
            if trainer.interrupted():
                log.warning("The validation of step %d was left out, to save in time.", trainer.step)
                return
            rows = trainer.my_rows
            samples = _only_first(count - first - rows.start, dataset.take(first + rows.start, len(rows)))
            batch_loss, batch_tokens = trainer.summed_loss(samples)
            loss, tokens = loss + batch_loss, tokens + batch_tokens
        mean = loss / tokens if tokens else float("nan")
        metrics |= {"val_loss": mean, "val_tokens": tokens, "val_seconds": time.perf_counter() - started}


def _only_first(count: int, samples: Samples) -> Samples:
    """The other rows still run, since every rank takes part in every collective, but they predict nothing."""
    labels = samples.labels.copy()
    labels[max(0, count) :] = IGNORED
    return replace(samples, labels=labels)
