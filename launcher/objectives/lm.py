"""Predicting the next token, or the labels of another task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.objectives.base import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.objectives.outputs import LogitsChunk, Outputs, Rows


class LanguageModelling(Objective):
    def loss(self, outputs: Outputs, batch: Rows) -> Tensor:
        return outputs.token_loss(lambda chunk: chunk.cross_entropy(chunk.logits, chunk.targets))


class Classifying(LanguageModelling):
    """What `objective=lm` is for a classifier."""

    metrics = ("accuracy",)

    def loss(self, outputs: Outputs, batch: Rows) -> Tensor:
        def with_accuracy(chunk: LogitsChunk) -> Tensor:
            outputs.log("accuracy", chunk.logits.argmax(dim=-1) == chunk.targets)
            return chunk.cross_entropy(chunk.logits, chunk.targets)

        return outputs.token_loss(with_accuracy)


OBJECTIVE = LanguageModelling
