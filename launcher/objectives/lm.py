"""Predicting the next token."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.objectives.base import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.objectives.outputs import Outputs, Rows


class LanguageModelling(Objective):
    def loss(self, outputs: Outputs, batch: Rows) -> Tensor:
        return outputs.token_loss(lambda chunk: chunk.cross_entropy(chunk.logits, chunk.targets))


OBJECTIVE = LanguageModelling
