"""Queue runs with Slurm, and follow them."""

import logging
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from launcher.cluster.slurm import queue
from launcher.cluster.slurm.script import batch_script, resources, script_problems
from launcher.errors import Problem, collect
from launcher.jobs.attend import Request, new_start
from launcher.jobs.checks import check
from launcher.jobs.folder import folder_of, read_status, update_status
from launcher.jobs.layout import Layout, layout_elsewhere

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
_LONGEST_PAUSE = 30.0
_ACTIVE = ("queued", "running")


def check_elsewhere(request: Request) -> Layout:
    """Check a run for nodes that are not this one, which may have no GPU."""
    config = request.config
    on_cpu = replace(config, cluster=replace(config.cluster, device="cpu", backend="gloo"))
    return check(on_cpu, request.problems, lambda _: layout_elsewhere(config))


def check_submission(request: Request) -> Layout:
    cluster, folder = request.config.cluster, folder_of(request.config)
    problems = list(script_problems(cluster, str(folder)))
    if cluster.device == "cuda" and not (cluster.gpus_per_node or any("gpu" in f"{o}" for o in cluster.sbatch.items())):
        problems.append(Problem("cluster.gpus_per_node", "cluster.device is cuda, and no GPU is asked for", "set it"))
    if not problems and not cluster.dry_run:
        with collect(problems):
            queue.check(_script([layout_elsewhere(request.config)], None))
    return check_elsewhere(replace(request, problems=[*request.problems, *problems]))


def submit(runs: Sequence[tuple[Request, Layout]], sweep: Path | None = None) -> None:
    """Queue one job, or for a sweep an array. Points that ask for different resources get an array each."""
    alike: dict[str, list[tuple[Request, Layout]]] = {}
    for request, layout in runs:
        cluster = layout.config.cluster
        alike.setdefault(repr((resources(cluster, layout.ranks_per_node), cluster.setup)), []).append((request, layout))
    for group in alike.values():
        script = _script([layout for _, layout in group], sweep)
        if group[0][0].config.cluster.dry_run:
            print(script)
            continue
        logs = (sweep or folder_of(group[0][0].config)) / "logs"
        logs.mkdir(parents=True, exist_ok=True)
        with ExitStack() as starts:
            for request, layout in group:
                starts.enter_context(new_start(request, layout))
                starts.enter_context(_queued(folder_of(request.config)))
            job = queue.submit(script)
        (logs / f"slurm_{job}.sh").write_text(script)
        for index, (request, _) in enumerate(group):
            if read_status(folder_of(request.config)).slurm_job is None:  # A job that has begun names itself.
                update_status(folder_of(request.config), slurm_job=f"{job}_{index}" if sweep else job)
        log = logs / (f"slurm_{job}_*.log" if sweep else f"slurm_{job}.log")
        print(f"Submitted Slurm job {job}" + f", an array of {len(group)}" * bool(sweep), flush=True)
        print(f"  log:  {log}\n  stop: scancel {job}", flush=True)


@contextmanager
def _queued(folder: Path) -> Iterator[None]:
    """Around `sbatch`. The status is set first, since the job may begin before `sbatch` returns."""
    update_status(folder, state="queued")
    try:
        yield
    except BaseException as error:
        if read_status(folder).state == "queued":
            update_status(folder, state="failed", error=f"sbatch gave no job id: {error!r}")
        raise


def _script(layouts: Sequence[Layout], sweep: Path | None) -> str:
    config = layouts[0].config
    options = {"job-name": config.model.name, **resources(config.cluster, layouts[0].ranks_per_node)}
    log = sweep / "logs/slurm_%A_%a.log" if sweep else folder_of(config) / "logs/slurm_%j.log"
    batch = [sys.executable, "-P", "-m", "launcher.jobs.batch"]
    commands = [[*batch, str(folder_of(layout.config)), *([str(sweep)] if sweep else [])] for layout in layouts]
    return batch_script(config.cluster, options, log, commands)


def wait_for(folders: Sequence[Path]) -> None:
    """Return when their jobs have left the queue, with each status telling how it ended."""
    jobs = {(read_status(folder).slurm_job or "").partition("_")[0] for folder in folders} - {""}
    began = asked = time.monotonic()
    try:
        while jobs:
            time.sleep(_POLL_SECONDS)
            # Status files are cheap to read. The controller is everyone's, so it is asked ever more rarely.
            running = any(read_status(folder).state in _ACTIVE for folder in folders)
            if not running or time.monotonic() - asked > min(_LONGEST_PAUSE, (asked - began) / 10):
                asked = time.monotonic()
                jobs = set(filter(queue.is_active, jobs))
    except KeyboardInterrupt:
        _log.info("no longer waiting; the job goes on until `%s`", shlex.join(["scancel", *sorted(jobs)]))
        raise
    for folder in folders:
        status = read_status(folder)
        if status.state not in ("done", "failed") and status.slurm_job:
            error = f"Slurm job {status.slurm_job} ended as {queue.state(status.slurm_job)} before the run did"
            update_status(folder, state="stopped" if status.state == "stopped" else "failed", error=error)
