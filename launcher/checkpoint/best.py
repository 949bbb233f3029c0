"""`checkpoint.keep_best`: the checkpoint with the lowest validation loss.

Each manifest records the best so far, so a kill cannot part a checkpoint from that record. The link is for users.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

BEST = "best"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Best:
    step: int
    val_loss: float
    validation: str
    """A digest of the samples that the loss is of. Losses of other samples cannot be compared with it."""


def link_best(folder: Path, step: int) -> None:
    """Point `best` in a run's checkpoints folder at a step, in one move."""
    draft = folder / f".{BEST}"
    try:
        draft.unlink(missing_ok=True)
        draft.symlink_to(f"step_{step}", target_is_directory=True)
        draft.replace(folder / BEST)
    except OSError as error:
        _log.warning("step %d is the best, but %s could not be linked to it: %s", step, folder / BEST, error.strerror)
