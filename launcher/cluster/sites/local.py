"""Ranks on this machine alone."""

from collections.abc import Callable, Iterator, Sequence

from launcher.cluster.forkserver import warm_up
from launcher.cluster.launch import Launch
from launcher.cluster.lifecycle import open_run
from launcher.cluster.network import LOOPBACK, serve
from launcher.cluster.node import quorum_of, run_agent
from launcher.cluster.rendezvous import Rendezvous
from launcher.cluster.sites.base import Site
from launcher.config import Config
from launcher.config.limits import check_ranks_here
from launcher.errors import Problem, RequestError
from launcher.topology import requested_ranks, resolve_degrees


class ThisMachine(Site):
    def applies(self) -> bool:
        return True

    def problems(self, config: Config) -> Iterator[Problem]:
        yield from super().problems(config)
        if config.cluster.nodes > 1:
            cause = f"nothing here can start ranks on {config.cluster.nodes} nodes"
            fix = "add cluster=slurm, or run this command on each node with cluster.rendezvous=HOST:PORT of the first"
            yield Problem("cluster.nodes", cause, fix)

    def agree(self, check: Callable[[], Launch], problems: Sequence[Problem]) -> Launch:
        if not problems and not any(self.problems(self.asked)):
            _refuse_too_many(self.asked)
            warm_up()  # The forkserver imports torch while the checks do.
        return check()

    def run(self, launch: Launch) -> None:
        with open_run(launch) as stop:
            run_agent(launch, Rendezvous(serve(LOOPBACK), quorum_of(launch, 1), stop))


def _refuse_too_many(asked: Config) -> None:
    """Ahead of the checks, which wait for torch."""
    try:
        ranks = requested_ranks(asked) or resolve_degrees(asked.parallel).world
    except RequestError:  # The checks report it, along with all else.
        return
    check_ranks_here(ranks)
