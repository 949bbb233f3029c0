"""Find out how this process came to run, and start the ranks the way that fits."""

import logging
import os
from collections.abc import Callable
from functools import partial

from launcher.cluster import warm_up
from launcher.cluster.allocator import allocator_variables
from launcher.cluster.quiet import import_torch_quietly
from launcher.cluster.slurm.allocation import Allocation, current_allocation, current_step
from launcher.config import Config
from launcher.errors import Problem, RunError
from launcher.jobs.attend import Request, attend
from launcher.jobs.auto import choose_for_launch
from launcher.jobs.checks import check
from launcher.jobs.folder import folder_of, read_status
from launcher.jobs.layout import Layout, layout_here, rendezvous_address
from launcher.jobs.progress import show_progress
from launcher.jobs.submit import check_elsewhere, check_submission, submit, wait_for

_log = logging.getLogger(__name__)

# Modules that import torch are imported late here, so that the forkserver can import it meanwhile.


def start(request: Request) -> None:
    """Check the request and carry it out."""
    config = request.config
    if is_one_of_many(config):  # This process may be a rank itself.
        os.environ.update(allocator_variables())
    choose_for_launch(request)
    if submits(config):
        submit([(request, check_submission(request))])
        if config.cluster.wait and not config.cluster.dry_run:
            _follow(config)
    elif is_one_of_many(config):
        _join(request)
    else:
        prepare(request)()


def submits(config: Config) -> bool:
    return config.cluster.name == "slurm" and (
        config.cluster.dry_run or not (current_allocation() or is_one_of_many(config))
    )


def is_one_of_many(config: Config) -> bool:
    """Whether the same command runs elsewhere too, as another node or rank of this run."""
    step = current_step()
    return _under_torchrun() or config.cluster.rendezvous is not None or (step is not None and step.tasks > 1)


def prepare(request: Request) -> Callable[[], None]:
    """Check a run that this process starts alone, and return what starts it."""
    cluster = request.config.cluster
    if cluster.dry_run:
        request.problems.append(Problem("cluster.dry_run", "only a Slurm job has a script", "add cluster=slurm"))
    allocation = None if current_step() else current_allocation()
    if allocation:
        _fit_to(allocation, request)
    if allocation and (cluster.nodes > 1 or not allocation.on_a_node):
        layout = (
            check(request.config, request.problems, layout_here) if allocation.on_a_node else check_elsewhere(request)
        )
        return partial(_run_on_allocation, request, layout, allocation)
    if cluster.nodes > 1:
        cause = f"nothing here can start ranks on {cluster.nodes} nodes"
        fix = "add cluster=slurm, or run this command on each node with cluster.rendezvous=HOST:PORT of the first"
        request.problems.append(Problem("cluster.nodes", cause, fix))
    if not request.problems:
        warm_up()
    from launcher.jobs.node import run_alone

    return partial(run_alone, request, check(request.config, request.problems, layout_here))


def _fit_to(allocation: Allocation, request: Request) -> None:
    cluster = request.config.cluster
    if cluster.nodes == 1 and not request.names("cluster.nodes"):
        cluster.nodes = allocation.nodes
    if (cluster.min_nodes or cluster.nodes) > allocation.nodes:
        cause = f"the run needs {cluster.min_nodes or cluster.nodes}, and this allocation has {allocation.nodes}"
        fix = "leave cluster.nodes out, or queue a new job from outside with cluster=slurm"
        request.problems.append(Problem("cluster.nodes", cause, fix))
    gpus = os.environ.get("SLURM_GPUS_PER_NODE", "").rpartition(":")[2]
    if gpus.isdigit() and request.config.parallel.dp == "auto" and not allocation.on_a_node:
        cluster.gpus_per_node = int(gpus)


def _run_on_allocation(request: Request, layout: Layout, allocation: Allocation) -> None:
    from launcher.jobs.head import run_on_allocation

    _log.info("using Slurm allocation %s", allocation.job)
    with attend(request, layout) as stop:
        run_on_allocation(layout, allocation, stop)


def _under_torchrun() -> bool:
    return all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def _join(request: Request) -> None:
    cluster, step = request.config.cluster, current_step()
    if _under_torchrun():
        from launcher.jobs.joined import join_torchrun

        join_torchrun(request)
    elif cluster.rendezvous is None and step and step.tasks > step.nodes:
        from launcher.jobs.joined import join_step

        join_step(request, step)
    else:
        warm_up()
        import_torch_quietly()
        from launcher.jobs.peers import run_among

        if cluster.rendezvous is None and step:
            cluster.nodes = step.nodes
            run_among(request, step.address(), step.task)
        else:
            run_among(request, rendezvous_address(cluster))


def _follow(config: Config) -> None:
    folder = folder_of(config)
    with show_progress(folder, config.train.steps):
        wait_for([folder])
    status = read_status(folder)
    if status.state != "done":
        raise RunError(status.error)
