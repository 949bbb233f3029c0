"""What surrounds every run, however its ranks are started: its folder, its status, its progress and its signals."""

import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from launcher.cluster.signals import StopRequest, catch_stop_signals
from launcher.config import Config, freeze
from launcher.errors import Problem, RequestError
from launcher.jobs.checked_data import DATA, save_checked
from launcher.jobs.folder import CONFIG, METRICS, STATUS, folder_of, hold, record, update_status
from launcher.jobs.layout import Layout
from launcher.jobs.progress import show_progress
from launcher.topology.nodes import placement_warnings

_log = logging.getLogger(__name__)


@dataclass
class Request:
    """A config with `run.dir` set, what is wrong with it so far, and the command line that it came from."""

    config: Config
    problems: list[Problem] = field(default_factory=list)
    argv: Sequence[str] = ()
    folder_key: str = "run.dir"
    """The key that makes `argv` write to the same place again, and its value if that is not `run.dir`."""
    folder_value: str | None = None

    def __post_init__(self) -> None:
        self.revision = self.config.model.revision
        """As it was asked for, before the checks turn it into a commit."""

    def names(self, key: str) -> bool:
        return any(word.lstrip("+").startswith(f"{key}=") for word in self.argv)

    @property
    def resume(self) -> str:
        """The command that continues the run."""
        dropped = (f"{self.folder_key}=", "checkpoint.resume=null")
        words = [word for word in self.argv if not word.lstrip("+").startswith(dropped)]
        if self.config.checkpoint.resume is None:
            words.append("checkpoint.resume=auto")
        folder = self.folder_value or self.config.run.dir
        if self.folder_value and not re.fullmatch(r"[\w/.-]+", self.folder_value, re.ASCII):
            folder = QuotedString(self.folder_value, Quote.single).with_quotes()  # Hydra's own keys need its quotes.
        return shlex.join(["launch", *words, f"{self.folder_key}={folder}"])


@contextmanager
def new_start(request: Request, layout: Layout) -> Iterator[None]:
    """Make the folder, with the config frozen in it. A start that is refused leaves an earlier run as it was."""
    folder = folder_of(request.config)
    earlier = {path: path.read_bytes() for path in (folder / CONFIG, folder / STATUS, folder / DATA) if path.is_file()}
    trained_at = _trained_at(folder)
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    update_status(folder, state="new", error=None, resume=request.resume, slurm_job=None, idle_requeues=0)
    update_status(folder, revision=request.revision)
    freeze(request.config, folder / CONFIG)
    save_checked(folder, layout.data)
    try:
        yield
    except RequestError as error:
        update_status(folder, state="failed", error=str(error))
        if trained_at and trained_at == _trained_at(folder):
            for path, content in earlier.items():
                path.write_bytes(content)
        raise


def _trained_at(folder: Path) -> int | None:
    metrics = folder / METRICS
    return metrics.stat().st_mtime_ns if metrics.is_file() else None


@contextmanager
def attend(request: Request, layout: Layout) -> Iterator[StopRequest]:
    """Around a new start of a run."""
    with catch_stop_signals() as stop, hold(folder_of(layout.config)), new_start(request, layout), watch(layout):
        yield stop


@contextmanager
def watch(layout: Layout) -> Iterator[None]:
    """Around a run whose folder is made and held."""
    from launcher.checkpoint import newest_checkpoint  # Late, since NumPy would delay every refusal.

    config, folder, topology = layout.config, folder_of(layout.config), layout.topology()
    ranks = f" on {topology.world} ranks" * (topology.world > 1)
    nodes = f" over {config.cluster.nodes} nodes" * (config.cluster.nodes > 1)
    doing = (
        "timing the collectives of" if config.bench.enabled else f"training {config.model.path or config.model.name} as"
    )
    _log.info("%s %s%s%s, in %s", doing, topology.degrees, ranks, nodes, folder)
    for warning in placement_warnings(topology, layout.ranks_per_node):
        _log.warning("%s", warning)
    with record(folder), show_progress(folder, config.train.steps):
        yield
    if config.checkpoint.enabled and not config.bench.enabled and (checkpoint := newest_checkpoint(folder)):
        _log.info("checkpoint: %s", checkpoint.path)
