"""Side work around the training step."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from launcher.training.trainer import Trainer

Metrics = dict[str, float]


class Callback:
    """Every method runs on every rank, in the order of the loop's list of callbacks."""

    def on_start(self, trainer: Trainer) -> None:
        """Before the first step."""

    def around_step(self, trainer: Trainer) -> AbstractContextManager[None]:
        """What step `trainer.step + 1` runs inside."""
        return nullcontext()

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        """After step `trainer.step`. Setting `trainer.stopping` makes it the last.

        A user's callback may set it on any rank. A built-in one must set it on all ranks alike.
        """

    def on_end(self, trainer: Trainer) -> None:
        """After the last step, unless the run failed."""

    def close(self) -> None:
        """Always, also after a failure, so it must not wait for other ranks."""
