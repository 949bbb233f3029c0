"""Runs in which this process is one rank, because `torchrun`, an operator or `srun` started them all."""

import json
import logging
import os
import signal
import time
import traceback
import uuid
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed import PrefixStore, Store

from launcher.cluster.failures import from_exception, judge
from launcher.cluster.network import address_towards, interface_of, reach, serve
from launcher.cluster.rank import LOG_FORMAT, listen_for_stop, share_cores, stacks_when_late
from launcher.cluster.signals import Stopped, StopRequest
from launcher.cluster.slurm.allocation import Step
from launcher.errors import Problem, RequestError, RunError, refuse
from launcher.jobs.attend import Request, attend
from launcher.jobs.checks import check
from launcher.jobs.folder import CONFIG, folder_of
from launcher.jobs.layout import Layout
from launcher.jobs.node import await_published, publishing_problems, unshared_folder
from launcher.placement import Placement


def join_torchrun(request: Request) -> None:
    env = os.environ
    store, rank, world = next(
        dist.rendezvous("env://", timeout=timedelta(seconds=request.config.cluster.startup_timeout))
    )
    local_rank, local_world = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
    _join(request, Placement(rank, world, local_rank, local_world, store), env["MASTER_ADDR"])


def join_step(request: Request, step: Step) -> None:
    address, patience = step.address(), request.config.cluster.startup_timeout
    store = serve(*address) if step.task == 0 else reach(address, patience, patience, StopRequest())
    os.environ["LOCAL_RANK"] = str(step.local_task)
    _join(request, Placement(step.task, step.tasks, step.local_task, step.tasks // step.nodes, store), address[0])


def _join(request: Request, placement: Placement, first_node: str) -> None:
    config, rank = request.config, placement.rank
    if placement.world % placement.local_world:
        cause = f"{placement.world} ranks are spread unevenly, {placement.local_world} of them on this node"
        raise RequestError(Problem("cluster.nodes", cause, "start the same number of ranks on every node"))
    config.cluster.nodes, config.cluster.min_nodes = placement.world // placement.local_world, None
    layout = Layout(config, placement.local_world)
    if (ip := address_towards([first_node])) != "127.0.0.1" or first_node in ("localhost", ip):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_of(ip))
    share_cores(placement.local_world)
    fresh = _fresh_store(placement)
    with ExitStack() as stack:
        if rank == 0:
            # The store outlives torchrun's restarts, and so hands them the first start's folder.
            if placement.store.check(["launcher/run_dir"]):
                config.run.dir = placement.store.get("launcher/run_dir").decode()
                config.checkpoint.resume = config.checkpoint.resume or "auto"
            with publishing_problems(fresh, "terms"):
                check(config, request.problems, lambda _: layout)
            stack.enter_context(attend(request, layout))
            placement.store.set("launcher/run_dir", str(config.run.dir))
            settled = {"revision": config.model.revision, "sharding": config.parallel.sharding}
            fresh.set("terms", json.dumps({"folder": config.run.dir, **settled}))
        else:
            logging.getLogger("launcher").propagate = False  # Rank 0 speaks for all.
            _await_first_rank(request, fresh)
        _train(layout, replace(placement, store=fresh))


def _await_first_rank(request: Request, store: Store) -> None:
    try:
        terms = await_published(store, "terms", StopRequest())
    except (RequestError, dist.DistError):
        time.sleep(1)  # Our exit makes the starter kill rank 0, which is printing why.
        raise SystemExit(2) from None
    config = request.config
    config.run.dir = terms["folder"]
    config.model.revision, config.parallel.sharding = terms["revision"], terms["sharding"]
    refuse(request.problems)
    if request.config.checkpoint.enabled:
        refuse(unshared_folder(folder_of(request.config) / CONFIG))


def _train(layout: Layout, placement: Placement) -> None:
    from launcher.jobs.rank import train_rank

    log = folder_of(layout.config) / "logs" / f"rank_{placement.rank}.log"
    _log_to(log)
    listen_for_stop()
    try:
        with stacks_when_late(log):
            stopped_early = train_rank(placement, layout)
    except (RequestError, RunError):
        raise
    except Exception as error:
        with log.open("a") as file:
            traceback.print_exc(file=file)
        failure, describe = from_exception(placement.rank, error), layout.topology().describe
        if failure.is_cause:
            raise judge([failure], describe).error from None
        how = "waited in vain for" if failure.kind == "timeout" else "was cut off by"
        raise RunError(f"{describe(placement.rank)} {how} another rank, whose log tells why") from None
    if stopped_early:
        raise Stopped(signal.SIGTERM, saved=True) if placement.rank == 0 else SystemExit(128 + signal.SIGTERM)


def _log_to(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path)
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    logging.getLogger("launcher").addHandler(handler)


def _fresh_store(placement: Placement) -> Store:
    """A corner of the store without the keys of ranks from before a restart. No counter is the same on all nodes."""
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
