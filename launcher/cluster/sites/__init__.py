"""The ways of starting ranks, a class each. A new one is a subclass of `Site` or `Scheduler`, listed in `SITES`."""

from collections.abc import Sequence
from pathlib import Path

from launcher.cluster.sites.base import Scheduler, Site
from launcher.cluster.sites.joined import SrunTasks, Torchrun
from launcher.cluster.sites.local import ThisMachine
from launcher.cluster.sites.peers import Peers
from launcher.cluster.sites.slurm_allocation import SlurmAllocation
from launcher.cluster.sites.slurm_queue import SlurmQueue
from launcher.config import Config
from launcher.config.changes import changed
from launcher.errors import Problem

SITES: list[type[Site]] = [Torchrun, SrunTasks, Peers, SlurmQueue, SlurmAllocation, ThisMachine]


def find_site(asked: Config, argv: Sequence[str] = ()) -> Site:
    """The first that applies. A dry run asks the schedulers first, so that it prints its script wherever it is."""
    kinds = [*schedulers(), *SITES] if asked.cluster.dry_run else SITES
    sites = (kind(asked, argv) for kind in kinds)
    return next(site for site in sites if site.applies())


def jobs_using(folder: Path) -> list[Problem]:
    """An earlier command may have queued a job for the folder, whichever site this one uses."""
    return [problem for scheduler in schedulers() for problem in scheduler.jobs_using(folder)]


def wait_for_jobs(folders: Sequence[Path]) -> None:
    for scheduler in schedulers():
        scheduler.wait_for(folders)


def as_started(config: Config, argv: Sequence[str]) -> Config:
    """With the keys that a launch from here would learn, for commands that only look at a run."""
    site = find_site(config, argv)
    return config if site.is_one_of_many else changed(config, site.learn())


def as_if_queued(config: Config) -> Config:
    """For checks that must not look for the run's devices on this machine."""
    return changed(config, {"cluster.name": schedulers()[0].name}) if config.cluster.name == "local" else config


def schedulers() -> list[type[Scheduler]]:
    return [kind for kind in SITES if issubclass(kind, Scheduler)]
