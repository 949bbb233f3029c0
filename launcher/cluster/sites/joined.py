"""Runs in which this process is one rank, because `torchrun`, an operator or `srun` started them all."""

from __future__ import annotations

import json
import logging
import os
import signal
import time
import traceback
import uuid
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.cluster.allocator import allocator_variables
from launcher.cluster.failures import diagnose, from_exception
from launcher.cluster.launch import Launch, Learnt
from launcher.cluster.lifecycle import open_run
from launcher.cluster.network import LOOPBACK, address_towards, interface_of, reach, serve
from launcher.cluster.node import (
    await_published,
    disagreements,
    publishing_problems,
    run_rank,
    terms_of,
    unshared_folder,
)
from launcher.cluster.open_files import allow_open_files
from launcher.cluster.rank import LOG_FORMAT, listen_for_stop, share_cores, stacks_when_late, stop_signal
from launcher.cluster.signals import StopRequest
from launcher.cluster.sites.base import Site
from launcher.cluster.slurm.allocation import Step, current_step
from launcher.errors import Problem, RequestError, RunError, Stopped, refuse
from launcher.placement import Placement
from launcher.run.folder import CONFIG

if TYPE_CHECKING:
    from torch.distributed import Store

_FIRST_FOLDER = "launcher/run_dir"
# The recipe. An operator may give each pod its own paths and machine settings, and the ranks compare the data later.
_MUST_AGREE = ("model.config", "objective.", "loss.", "optim.", "train.", "parallel.", "eval.")


class _StartedRank(Site):
    """Rank 0 leads."""

    is_one_of_many = True
    _placement: Placement
    _store: Store
    """The part of the placement's store that belongs to this start."""

    @abstractmethod
    def _connect(self) -> tuple[Placement, str]:
        """This rank's place, and the host of rank 0."""

    def started_ranks(self) -> int:
        return self._placement.local_world

    def is_first(self) -> bool:
        return self._placement.rank == 0

    def learn(self) -> Learnt:
        placement = self._placement
        learnt: Learnt = {"cluster.nodes": placement.world // placement.local_world, "cluster.min_nodes": None}
        # The store outlives torchrun's restarts, which must go on in the first start's folder.
        if placement.store.check([_FIRST_FOLDER]):
            learnt["run.dir"] = placement.store.get(_FIRST_FOLDER).decode()
            learnt["checkpoint.resume"] = self.asked.checkpoint.resume or "auto"
        return learnt

    def agree(self, check: Callable[[], Launch], problems: Sequence[Problem]) -> Launch:
        os.environ.update(allocator_variables())  # Before torch is imported, since this process is a rank.
        allow_open_files()
        placement, first_node = self._connect()
        if placement.world % placement.local_world:
            cause = f"{placement.world} ranks are spread unevenly, {placement.local_world} of them on this node"
            raise RequestError(Problem("cluster.nodes", cause, "start the same number of ranks on every node"))
        if (ip := address_towards([first_node])) != LOOPBACK or first_node in ("localhost", ip):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_of(ip))
        share_cores(placement.local_world)
        self._placement, self._store = placement, _fresh_store(placement)
        if placement.rank > 0:
            return self._follow(problems)
        with publishing_problems(self._store, "terms"):
            return check()

    def _follow(self, problems: Sequence[Problem]) -> Launch:
        from torch.distributed import DistError

        logging.getLogger("launcher").propagate = False  # Only rank 0 writes to the terminal.
        try:
            terms = await_published(self._store, "terms", StopRequest())
        except (RequestError, DistError):
            time.sleep(1)  # Our exit makes the starter kill rank 0, which is printing why.
            raise SystemExit(2) from None
        refuse(problems)
        launch = Launch(self.asked, terms["learnt"], self.started_ranks(), model_plan=terms["model_plan"])
        differing = disagreements(launch, terms)
        refuse(one for one in differing if one.key.startswith(_MUST_AGREE) and one.key != "objective.teacher")
        if launch.config.checkpoint.enabled:
            refuse(unshared_folder(launch.folder / CONFIG))
        return launch

    def run(self, launch: Launch) -> None:
        with ExitStack() as stack:
            if self._placement.rank == 0:
                stack.enter_context(open_run(launch, stop_signal))
                self._placement.store.set(_FIRST_FOLDER, str(launch.folder))
                self._store.set("terms", json.dumps(terms_of(launch)))
            _train(launch, replace(self._placement, store=self._store))


class Torchrun(_StartedRank):
    """Also an operator that sets the same variables."""

    def applies(self) -> bool:
        if (step := self._copied_step()) and step.tasks == step.nodes:
            return False  # As one rank, a node's only task would leave its other GPUs idle.
        return all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))

    @staticmethod
    def _copied_step() -> Step | None:
        """The Slurm step, if the variables are only copies of its own, as enroot's hook for PyTorch makes them."""
        env, step = os.environ, current_step()
        is_copy = step and (env.get("RANK"), env.get("WORLD_SIZE")) == (str(step.task), str(step.tasks))
        return step if is_copy and "LOCAL_WORLD_SIZE" not in env else None

    def _connect(self) -> tuple[Placement, str]:
        from torch.distributed import rendezvous

        env = os.environ
        store, rank, world = next(rendezvous("env://", timeout=timedelta(seconds=self.asked.cluster.startup_timeout)))
        local_rank, local_world = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        if step := self._copied_step():
            local_rank, local_world = step.local_task, step.tasks // step.nodes
        return Placement(rank, world, local_rank, local_world, store), env["MASTER_ADDR"]


class SrunTasks(_StartedRank):
    """`srun launch` with several tasks on a node, each of which is a rank."""

    def applies(self) -> bool:
        step = current_step()
        return self.asked.cluster.rendezvous is None and step is not None and step.tasks > step.nodes

    def _connect(self) -> tuple[Placement, str]:
        step = current_step()
        assert step is not None
        address, patience = step.address(), self.asked.cluster.startup_timeout
        store = serve(*address) if step.task == 0 else reach(address, patience, patience, StopRequest())
        os.environ["LOCAL_RANK"] = str(step.local_task)
        return Placement(step.task, step.tasks, step.local_task, step.tasks // step.nodes, store), address[0]


def _train(launch: Launch, placement: Placement) -> None:
    log = launch.folder / "logs" / f"rank_{placement.rank}.log"
    _log_to(log)
    listen_for_stop()
    try:
        with stacks_when_late(log):
            stopped_early = run_rank(placement, launch)
    except (RequestError, RunError):
        raise
    except Exception as error:
        with log.open("a") as file:
            traceback.print_exc(file=file)
        failure, describe = from_exception(placement.rank, error), launch.topology().describe
        if failure.is_cause:
            raise diagnose([failure], describe).error from None
        how = "waited in vain for" if failure.kind == "timeout" else "was cut off by"
        raise RunError(f"{describe(placement.rank)} {how} another rank, whose log tells why") from None
    if stopped_early:
        number = stop_signal() or signal.SIGTERM
        raise Stopped(number, saved=True) if placement.rank == 0 else SystemExit(128 + number)


def _log_to(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path)
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    logging.getLogger("launcher").addHandler(handler)


def _fresh_store(placement: Placement) -> Store:
    """A prefix of the store that holds no keys of ranks from before a restart.

    No restart counter is the same on all nodes, so rank 0 draws a prefix and sends it in reply to each rank's own id.
    """
    from torch.distributed import PrefixStore

    store, own = PrefixStore("launcher", placement.store), uuid.uuid4().hex
    if placement.rank:
        store.set(f"hello/{placement.rank}", own)
        fresh = PrefixStore(store.get(f"welcome/{own}").decode(), store)
        fresh.set(f"here/{placement.rank}", "1")
        return fresh
    fresh = PrefixStore(own, store)
    missing = list(range(1, placement.world))
    while missing := [rank for rank in missing if not fresh.check([f"here/{rank}"])]:
        for rank in missing:
            store.set(f"welcome/{store.get(f'hello/{rank}').decode()}", own)
        time.sleep(0.1)
    return fresh
