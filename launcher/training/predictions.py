"""`loss.metrics`: figures of all ranks' predictions that are no sum over rows, such as the AUC."""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor

from launcher.config import Config
from launcher.data import IGNORED
from launcher.errors import Problem
from launcher.models.blueprint import Blueprint
from launcher.training.callback import Metrics
from launcher.training.figures import Terms
from launcher.training.loss import Loss
from launcher.training.task import Task

_TERM = "predictions"


def prediction_problems(config: Config, blueprint: Blueprint) -> Iterator[Problem]:
    if config.data.kind == "slots" and not config.loss._target_:
        fix = "for clicks, set loss._target_=torch.nn.BCEWithLogitsLoss loss.args.reduction=sum"
        yield Problem("loss._target_", "a label of data=slots is a number, for which there is no default loss", fix)
    if not config.loss.metrics:
        return
    labels, outputs = blueprint.labels, prod(blueprint.trace.logits.shape[1:])
    has_one_label = blueprint.inputs is not None and blueprint.inputs.example["labels"].size == 1
    if labels is None or labels.by_token or not has_one_label or outputs != (2 if labels.is_a_class else 1):
        cause = "they are for a model with one label a row, and one output or the logits of two classes"
        yield Problem("loss.metrics", cause, "leave it out; a classifier logs its accuracy anyway")
    elif labels.is_a_class and config.loss.output != "logit":
        yield Problem("loss.output", "the model gives the logits of two classes", "leave it out")


class Predictions:
    """Each row's output and label travel with the step's figures, so the metrics are exact and alike on all ranks."""

    def __init__(self, config: Config, task: Task, my_rows: range) -> None:
        self._config, self._first_row, self._device = config, my_rows.start, task.device
        self._running: list[Tensor] = []
        self._gathered: list[Tensor] = []
        self._loss: Loss = task.cross_entropy
        if config.loss.metrics:
            task.cross_entropy = self._watched_loss

    def _watched_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        scores = outputs.detach().float().reshape(len(targets), -1)
        scores = scores[:, 0] if scores.shape[1] == 1 else scores[:, 1] - scores[:, 0]
        labels = targets.flatten()
        lines = torch.stack([scores, labels.float(), torch.ones_like(scores)], dim=1)
        self._running.append(lines if labels.is_floating_point() else lines.masked_fill(labels[:, None] == IGNORED, 0))
        return self._loss(outputs, targets)

    def terms(self) -> Terms:
        """A line for each row of the global batch: its output, its label and a 1, or zeros if another rank has it."""
        if not self._config.loss.metrics:
            return {}
        table = torch.zeros(self._config.train.global_batch, 3, device=self._device)
        if self._running:
            mine, self._running = torch.cat(self._running), []
            table[self._first_row : self._first_row + len(mine)] = mine
        return {_TERM: table}

    def gather(self, totals: dict[str, Tensor]) -> None:
        """Take the sum of `terms` out of `totals`. Ranks that run the same row have each added it."""
        if (table := totals.pop(_TERM, None)) is not None:
            table = table[table[:, 2] > 0]
            self._gathered.append((table[:, :2] / table[:, 2:]).float())

    def take_metrics(self) -> Metrics:
        """Of all that was gathered since the last call. The AUC is left out unless both labels came."""
        gathered, self._gathered = self._gathered, []
        if not sum(map(len, gathered)):
            return {}
        scores, labels = torch.cat(gathered).double().T
        values = scores.sigmoid() if self._config.loss.output == "logit" else scores
        found = {
            "accuracy": ((values > 0.5) == (labels > 0)).double().mean().item(),
            "mae": (values - labels).abs().mean().item(),
            "rmse": (values - labels).square().mean().sqrt().item(),
        }
        if "auc" in self._config.loss.metrics and (labels > 0).any() and not (labels > 0).all():
            found["auc"] = _auc(scores, labels > 0)
        return {name: found[name] for name in self._config.loss.metrics if name in found}


def _auc(scores: Tensor, is_positive: Tensor) -> float:
    """The chance that a positive row scores above a negative one. A tie counts half."""
    positives, negatives = scores[is_positive], scores[~is_positive].sort().values
    beaten = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return beaten.sum().item() / (2 * len(positives) * len(negatives))
