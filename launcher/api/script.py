"""Running the user's script as one rank."""

import random
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from launcher.config import Config
from launcher.errors import RunError
from launcher.placement import Placement
from launcher.training.callback import Callback


class Preempted(BaseException):
    """The run was told to stop, and has saved. It unwinds the script, and `except Exception` lets it pass."""


@dataclass(frozen=True)
class ScriptRank:
    config: Config
    placement: Placement
    supervise: Callable[[], Callback]
    """Makes the callback that reports a model's steps, and that sets `stopping` on a stop signal."""


# A script is called with no arguments, so this is the one thing that cannot be passed to it.
_rank: ScriptRank | None = None


def this_rank() -> ScriptRank:
    if _rank is None:
        raise RunError(f"launcher.connect() needs the ranks that launch starts: run `launch script={sys.argv[0]}`")
    return _rank


def run_script(rank: ScriptRank) -> bool:
    """Run it as `python FILE` would, and return whether it was stopped before its end."""
    global _rank
    _rank, script, seed = rank, Path(str(rank.config.script)).expanduser(), rank.config.train.seed
    sys.argv = [str(script)]
    sys.path.insert(0, str(script.resolve().parent))
    # Alike on all ranks, so that they make the same model and draw the same global batches.
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Preempted:
        return True
    except SystemExit as exit:
        if exit.code:
            raise RunError(f"{script} exited with {exit.code!r}") from None
    return False
