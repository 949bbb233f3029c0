"""The loss on the validation set, before the first step, every `eval.every` steps and after the last."""

import logging
import time
from collections import defaultdict
from dataclasses import replace

from launcher.config import Config
from launcher.data import IGNORED, Dataset, Samples, open_validation
from launcher.data.cache import digest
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
    fingerprint = ""
    """Equal where two evaluations are of the same samples."""

    def on_start(self, trainer: Trainer) -> None:
        config = trainer.config
        self._dataset = open_validation(config, trainer.blueprint.vocab_size)
        if self._dataset is not None:
            self.fingerprint = digest([self._dataset.fingerprint, _count(config, self._dataset)])

    def before_step(self, trainer: Trainer) -> Metrics:
        """What the next step's line gains. Step 0 gets no line, since readers expect a step's figures in each."""
        if self._dataset is None or trainer.step or not trainer.config.eval.at_start:
            return {}
        found = self._evaluate(trainer, self._dataset)
        return {"initial_val_loss": found["val_loss"]} if found else {}

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        config = trainer.config
        if self._dataset is not None and (trainer.step % config.eval.every == 0 or trainer.step >= config.train.steps):
            metrics |= self._evaluate(trainer, self._dataset)

    def _evaluate(self, trainer: Trainer, dataset: Dataset) -> Metrics:
        """Empty if it gave way to a stop."""
        config = trainer.config
        started, sums = time.perf_counter(), defaultdict[str, float](float)
        count = _count(config, dataset)
        for first in range(0, count, config.train.global_batch):
            if trainer.interrupted():
                log.warning("The validation of step %d was left out, to save in time.", trainer.step)
                trainer.predictions.take_metrics()
                return {}
            rows = trainer.my_rows
            samples = dataset.take(first + rows.start, len(rows))
            kept = (count - first - rows.start) * trainer.objective.rows_per_example
            for name, total in trainer.evaluate(_only_first(kept, samples)).items():
                sums[name] += total
        weight, tokens = sums.pop("weight"), int(sums.pop("tokens"))
        means = {f"val_{name}": total / weight if weight else float("nan") for name, total in sums.items()}
        means |= {f"val_{name}": value for name, value in trainer.predictions.take_metrics().items()}
        return means | {"val_tokens": tokens, "val_seconds": time.perf_counter() - started}


def _count(config: Config, dataset: Dataset) -> int:
    return min(len(dataset), config.eval.samples or len(dataset))


def _only_first(count: int, samples: Samples) -> Samples:
    """The other rows still run, since every rank takes part in every collective, but they count as empty."""
    labels, lengths = samples.labels.copy(), samples.lengths.copy()
    labels[max(0, count) :], lengths[max(0, count) :] = IGNORED, 0
    return replace(samples, labels=labels, lengths=lengths)
