"""A rank that runs the user's script. It has a deadline only while it has a model whose steps can be counted."""

import sys
from contextlib import nullcontext, redirect_stdout
from functools import partial
from logging import INFO
from typing import Any, TextIO

from launcher.api.script import ScriptRank, run_script
from launcher.cluster.rank import tell
from launcher.config import Config
from launcher.config.schema.cluster import ClusterConfig
from launcher.placement import Placement
from launcher.start.supervision import Supervision
from launcher.training.trainer import Trainer


def script_rank(config: Config, placement: Placement, cluster: ClusterConfig) -> bool:
    """Returns whether it stopped early. `cluster` has the timeouts as the user gave them."""
    _lift_deadline()
    shown: Any = _AlsoOnTerminal(sys.stdout)
    with redirect_stdout(shown) if placement.rank == 0 else nullcontext():
        return run_script(ScriptRank(config, placement, partial(_UntilTheEnd, cluster)))


def _lift_deadline() -> None:
    # With no step, the agent does not wait for a save when it is told to stop.
    tell("progress", (None, float("inf")))


class _UntilTheEnd(Supervision):
    def on_end(self, trainer: Trainer) -> None:
        if not self.stopped_early:
            _lift_deadline()


class _AlsoOnTerminal:
    """What the first rank prints goes to its log, and line by line to whoever watches the run."""

    def __init__(self, log: TextIO) -> None:
        self._log, self._unfinished = log, ""

    def write(self, text: str) -> int:
        *lines, rest = (self._unfinished + text).split("\n")
        self._unfinished = rest.rpartition("\r")[2]
        for line in lines:
            tell("log", (__name__, INFO, line))
        return self._log.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._log, name)
