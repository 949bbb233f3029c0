"""An objective's outputs in one process, from the full logits of each row."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from launcher.data import IGNORED, Samples
from launcher.objectives.outputs import LogitsChunk, Outputs, Vocabulary
from launcher.training.loss import Loss


class PlainOutputs(Outputs):
    def __init__(self, samples: Samples, logits: list[Tensor], loss: Loss, teacher_logits: list[Tensor]) -> None:
        """`logits` are [tokens, words] for each row, with no padding."""
        super().__init__()
        self._labels = [torch.tensor(row[:length]) for row, length in zip(samples.labels, samples.lengths, strict=True)]
        self._logits, self._loss, self._teacher_logits = logits, loss, teacher_logits
        self._length = samples.labels.shape[1]

    def token_logprobs(self) -> Tensor:
        rows = []
        for logits, labels in zip(self._logits, self._labels, strict=True):
            losses = nn.functional.cross_entropy(logits[:-1], labels[1:], ignore_index=IGNORED, reduction="none")
            rows.append(nn.functional.pad(-losses, (1, self._length - len(labels))))
        return torch.stack(rows)

    def last_logits(self) -> Tensor:
        return torch.stack([logits[-1] for logits in self._logits])

    def token_loss(self, loss: Callable[[LogitsChunk], Tensor]) -> Tensor:
        total = torch.zeros(())
        for row, (logits, labels) in enumerate(zip(self._logits, self._labels, strict=True)):
            labelled = labels[1:] != IGNORED
            teacher = self._teacher_logits[row][:-1][labelled] if self._teacher_logits else None
            total = total + loss(
                LogitsChunk(logits[:-1][labelled], labels[1:][labelled], Vocabulary(), self._loss, teacher)
            )
        return total
