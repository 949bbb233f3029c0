"""What a way of starting ranks must do."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.cluster.launch import Launch, Learnt, ranks_per_node
from launcher.cluster.slurm.allocation import current_allocation
from launcher.cluster.slurm.shortages import node_shortages
from launcher.config import Config
from launcher.errors import Problem

_log = logging.getLogger(__name__)


class NodeRequest(NamedTuple):
    """What a job has asked for on each node. None where that is not known."""

    gpus: int | None = None
    cores: int | None = None
    memory_bytes: int | None = None


class Site(ABC):
    """One way of starting ranks. A start asks `applies`, calls `agree`, and gives the result to `run`."""

    is_one_of_many = False
    """Whether the same command runs elsewhere too, as another node or rank of this run."""
    reaches_other_nodes = False
    """Whether this one command starts ranks on other machines."""

    def __init__(self, asked: Config, argv: Sequence[str]) -> None:
        self.asked = asked
        self.argv = argv

    @abstractmethod
    def applies(self) -> bool:
        """Whether the config and the environment ask for this site."""

    def has_devices(self) -> bool:
        """Whether this machine has the devices that the ranks will have, which a login node does not."""
        return True

    def is_a_node(self) -> bool:
        """Whether this machine is like the run's nodes, even if this process cannot use its devices."""
        return self.has_devices()

    def node_request(self, config: Config) -> NodeRequest:
        """What stands in for this machine's devices, unless it `has_devices`."""
        return NodeRequest()

    def is_first(self) -> bool:
        """Whether this is the copy of the command that prints results. It is known once they agree."""
        return True

    def learn(self) -> Learnt:
        """The config keys that the site dictates, such as its number of nodes."""
        return {}

    def started_ranks(self) -> int | None:
        """The ranks on a node, if another program has started them already."""
        return None

    def ranks_per_node(self, config: Config) -> int:
        return self.started_ranks() or ranks_per_node(config, self.has_devices())

    def problems(self, config: Config) -> Iterator[Problem]:
        """Why the run cannot start here."""
        if config.cluster.dry_run and not self.is_one_of_many:
            yield Problem("cluster.dry_run", "only a Slurm job has a script", "add cluster=slurm")
        for key in ("srun", "python"):
            if getattr(config.cluster, key) and not self.reaches_other_nodes:
                _log.warning("cluster.%s is not used, since this command starts no Slurm step", key)
        if config.cluster.rotate and self.is_one_of_many:
            yield Problem("cluster.rotate", "another program has placed these ranks or nodes", "leave it out")

    def shortages(self, launch: Launch) -> Iterator[Problem]:
        """What the nodes lack for a launch that has passed the other checks, such as host memory."""
        if current_allocation():
            yield from node_shortages(launch)

    def agree(self, check: Callable[[], Launch], problems: Sequence[Problem]) -> Launch:
        """The leader calls `check`. A follower takes the leader's terms, unless its own config has `problems`."""
        return check()

    @abstractmethod
    def run(self, launch: Launch) -> None:
        """Start the ranks. Raises `RunError` if the run fails, and `Stopped` if a signal ends it."""


class Scheduler(Site):
    """A site that queues runs, which may begin after this command has ended."""

    name: str
    """Its value of `cluster.name`."""
    reaches_other_nodes = True

    def has_devices(self) -> bool:
        return False

    def ranks_per_node(self, config: Config) -> int:
        return ranks_per_node(config, has_devices=False, gpus_asked=self.node_request(config).gpus)

    @staticmethod
    @abstractmethod
    def submit(launches: Sequence[Launch], sweep: Path | None = None) -> None:
        """Freeze each launch in its folder, and queue it. `sweep` is the folder of their sweep, if any."""

    @staticmethod
    @abstractmethod
    def wait_for(folders: Sequence[Path]) -> None:
        """Return when the jobs that this scheduler has for them have ended, with each status telling how."""

    @staticmethod
    @abstractmethod
    def jobs_using(folder: Path) -> Iterator[Problem]:
        """A problem for another job that writes to this folder, or will."""

    @classmethod
    def diagnose(cls, config: Config) -> Iterator[tuple[str, str, str]]:
        """For `launch doctor`: `ok`, `warning` or `error`, what was found, and the fix."""
        return iter(())
