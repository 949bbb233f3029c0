"""From checked launches to jobs in Slurm's queue."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from launcher.cluster.host import host_memory_needed
from launcher.cluster.launch import Launch
from launcher.cluster.lifecycle import freeze_launch
from launcher.cluster.open_files import allow_open_files
from launcher.cluster.slurm import queue
from launcher.cluster.slurm.commands import ControllerSilent
from launcher.cluster.slurm.options import (
    Options,
    as_options,
    configured,
    given,
    overruled_variables,
    sbatch_environment,
)
from launcher.cluster.slurm.queue import NodesUnavailable, SlurmJob
from launcher.cluster.slurm.record import active_job, script_name
from launcher.cluster.slurm.resources import as_size, host_choices, resources
from launcher.cluster.slurm.script import batch_script
from launcher.config.schema.cluster import ClusterConfig
from launcher.errors import Problem, RequestError, RunError, refuse
from launcher.run.folder import hold
from launcher.run.status import read_status, update_status

_log = logging.getLogger(__name__)
_ANSWER_LASTS_SECONDS = 60.0
# A controller that wakes up may answer a question ahead of the submission that has waited for it.
_BACKLOG_SECONDS = 3.0
_ONE_NODE: Options = {"nodes": "1", "nodelist": False}
_answers: dict[str, tuple[float, RequestError | RunError | None]] = {}


class _MaybeQueued(RunError):
    """sbatch got no answer, and Slurm may still act on its request."""


def check_job(cluster: ClusterConfig, ranks_per_node: int) -> None:
    """Refuse what Slurm would not take even with the fewest CPUs and with no memory asked for."""
    *_, least = host_choices(cluster, ranks_per_node, [])
    try:
        _try(cluster, least)
    except NodesUnavailable as error:
        said = error.problems[0].cause.partition(": ")[2]
        never = "" if _passes(cluster, least | _ONE_NODE) else ", or for ever if no node has what it asks for"
        _log.warning("the job will wait for nodes that are down or reserved%s (%s)", never, said)


def _passes(cluster: ClusterConfig, host: Options) -> bool:
    with suppress(RequestError):
        _try(cluster, host)
        return True
    return False


def _try(cluster: ClusterConfig, host: Options) -> None:
    """A sweep's points are mostly alike, so an answer is kept for a while. All users share the controller."""
    options = as_options(resources(cluster) | host)
    script = batch_script(cluster, options, Path("slurm_%j.log").absolute(), [["RUN_DIR"]])
    environment = sbatch_environment(cluster)
    question = repr((script, environment))
    if question not in _answers or time.monotonic() > _answers[question][0]:
        answer = None
        try:
            queue.check(script, environment)
        except (RequestError, RunError) as error:
            answer = error
        _answers[question] = time.monotonic() + _ANSWER_LASTS_SECONDS, answer
    if answer := _answers[question][1]:
        raise answer


def submit_all(launches: Sequence[Launch], sweep: Path | None) -> None:
    """One job, or for a sweep an array. Points that ask for different resources get an array each."""
    allow_open_files()  # Each point's folder is locked meanwhile.
    alike: dict[str, list[Launch]] = {}
    for launch in launches:
        cluster = launch.config.cluster
        host = list(host_choices(cluster, launch.ranks_per_node, []))
        key = repr((resources(cluster), host, cluster.setup, cluster.srun, cluster.python))
        alike.setdefault(key, []).append(launch)
    refuse(_turn_problems(list(alike.values()), sweep))
    # A job can wait only for one on its own cluster.
    last: dict[str | None, SlurmJob | None] = {}
    for group in alike.values():
        clusters = _clusters(group[0].config.cluster)
        last[clusters] = _submit_alike(group, sweep, last.get(clusters))


def _turn_problems(groups: Sequence[Sequence[Launch]], sweep: Path | None) -> Iterator[Problem]:
    """Slurm reads a list of dependencies as all of them, with commas, or as any, with `?`. It takes no mixture."""
    for index, group in enumerate(groups):
        cluster = group[0].config.cluster
        is_in_turn = cluster.array_parallelism and "?" in str(configured(cluster).get("dependency"))
        if is_in_turn and (index or len(group) > (_array_size(cluster, sweep) or 1)):
            cause = "the sweep's arrays must wait for each other, and Slurm cannot add that to a list with `?`"
            yield Problem("cluster.sbatch.dependency", cause, "use commas, or cluster.array_parallelism=null")


def _array_size(cluster: ClusterConfig, sweep: Path | None) -> int:
    return queue.DEFAULT_ARRAY_SIZE if cluster.dry_run or not sweep else queue.largest_array(_clusters(cluster))


def _submit_alike(launches: Sequence[Launch], sweep: Path | None, last: SlurmJob | None) -> SlurmJob | None:
    """`last` is the sweep's latest job so far. Returns the one that is the latest afterwards."""
    cluster = launches[0].config.cluster
    for name, option in overruled_variables(cluster):
        _log.warning("%s=%s is not used, since the job sets --%s", name, os.environ[name], option)
    if any(str(option).startswith("container") for option in cluster.sbatch):
        cause = "cluster.sbatch puts the batch script itself in the container, where it needs Slurm's commands"
        _log.warning("%s: use cluster.srun and cluster.python instead", cause)
    choices, size = _choices(launches), _array_size(cluster, sweep)
    log = "slurm_%A_%a.log" if sweep and size else "slurm_%j.log"
    per_job = size or 1  # Where arrays are switched off, each point is a job.
    for first in range(0, len(launches), per_job):
        part = launches[first : first + per_job]
        after: Options = {}
        if last and cluster.array_parallelism:  # The limit is for the whole sweep, so its parts run in turn.
            own = configured(cluster).get("dependency")
            after["dependency"] = f"{own},afterany:{last.id}" if own else f"afterany:{last.id}"
            after |= {"clusters": last.cluster} if last.cluster else {}
        if cluster.dry_run:
            print(_script(part, sweep, log, choices[0], None))
        else:
            last = _submit(part, sweep, log, [choice | after for choice in choices])
    return last


def _choices(launches: Sequence[Launch]) -> list[Options]:
    """The best CPUs and memory that Slurm takes, or several to try in turn.

    While nodes are down, Slurm's test fails and its queue takes even what is impossible. One node may still be tested.
    """
    cluster = launches[0].config.cluster
    needs = [need for launch in launches if (need := host_memory_needed(launch))]
    choices = list(host_choices(cluster, launches[0].ranks_per_node, needs))
    if cluster.dry_run or len(choices) == 1:
        return choices[:1]
    nodes = {} if _passes(cluster, choices[-1]) else _ONE_NODE
    if not _passes(cluster, choices[-1] | nodes):
        modest = [choice for choice in choices if choice.get("cpus-per-task") == choices[-1].get("cpus-per-task")]
        return modest[-2:]
    best = next(choice for choice in choices if _passes(cluster, choice | nodes))
    if "mem" in choices[0] and "mem" not in best:
        likely = as_size(max(need.likely for need in needs))
        _log.warning("Slurm does not take --mem=%s, which the run may need, so it gets the site's default", likely)
    return [best]


def _submit(launches: Sequence[Launch], sweep: Path | None, log: str, choices: Sequence[Options]) -> SlurmJob:
    cluster, submission = launches[0].config.cluster, token_hex(8)
    scripts = [_script(launches, sweep, log, choice, submission) for choice in choices]
    logs = (sweep or launches[0].folder) / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    path, is_array = logs / script_name(submission), "%a" in log
    # The jobs wait for these locks, and a second submission is refused by them or by the ids that they leave.
    with ExitStack() as starts:
        starts.callback(path.unlink, missing_ok=True)
        for launch in launches:
            starts.enter_context(hold(launch.folder))
            refuse(jobs_in(launch.folder))
            starts.enter_context(freeze_launch(launch))
            starts.enter_context(_queued(launch.folder, submission, _clusters(cluster)))
        job = _sbatch(cluster, scripts, path)
        path.replace(logs / f"slurm_{job.id}.sh")
        for index, launch in enumerate(launches):
            task = f"{job.id}_{index}" if is_array else job.id
            update_status(launch.folder, slurm_job=task, slurm_cluster=job.cluster)
    shown = logs / log.replace("%A", job.id).replace("%j", job.id).replace("%a", "*")
    what = f"{job.id} on {job.cluster}" if job.cluster else job.id
    what += f", an array of {len(launches)}" if is_array else ""
    print(f"Submitted Slurm job {what}\n  log:  {shown}\n  stop: {job.cancel_command}", flush=True)
    return job


def _sbatch(cluster: ClusterConfig, scripts: Sequence[str], path: Path) -> SlurmJob:
    """The job of the first script that Slurm takes."""
    path.write_text(scripts[0])
    try:
        return queue.submit(path, sbatch_environment(cluster))
    except RequestError:
        if len(scripts) == 1:
            raise
        return _sbatch(cluster, scripts[1:], path)
    except RunError as error:
        _log.info("%s; looking for the job in the queue", error)
        for pause in (0.0, _BACKLOG_SECONDS):
            time.sleep(pause)
            try:
                if job := queue.find_by_script(path.name, _clusters(cluster)):
                    return job
            except RunError:
                break
        after = "Slurm may still queue it. Run the same command again: it never makes a second job for the folder"
        raise _MaybeQueued(f"{error}\n{after}") from None


@contextmanager
def _queued(folder: Path, submission: str, clusters: str | None) -> Iterator[None]:
    """Around `sbatch`. The submission is recorded first, so that its job is found whatever becomes of this process."""
    update_status(folder, state="queued", slurm_job=None, slurm_cluster=clusters, slurm_submission=submission)
    try:
        yield
    except _MaybeQueued:
        raise
    except RequestError:
        update_status(folder, site={})
        raise
    except BaseException as error:
        if read_status(folder).state == "queued":
            update_status(folder, state="failed", error=f"sbatch gave no job id: {error!r}")
        raise


def jobs_in(folder: Path, ours: str | None = None) -> Iterator[Problem]:
    """A job that has stopped or failed counts too while Slurm lists it, since a preempted one is requeued."""
    status = read_status(folder)
    if status.state == "done" or (ours and ours == status.site.get("slurm_job")):
        return
    try:
        job = active_job(status)
    except RunError as error:
        if isinstance(error, ControllerSilent) or status.state in ("queued", "running"):
            yield Problem("run.dir", f"a Slurm job may still use {folder}, and {error}", "try again when Slurm answers")
        return
    if job:
        fix = f"wait for it, or end it with `{job.cancel_command}`"
        yield Problem("run.dir", f"Slurm job {job.id} uses {folder}", fix)


def _clusters(cluster: ClusterConfig) -> str | None:
    return str(given(cluster).get("clusters", "")) or None


def _script(launches: Sequence[Launch], sweep: Path | None, log: str, host: Options, submission: str | None) -> str:
    config = launches[0].config
    options = {"job-name": config.model.name, **resources(config.cluster), **host}
    runs = [[str(folder) for folder in (launch.folder, sweep) if folder] for launch in launches]
    return batch_script(config.cluster, options, (sweep or launches[0].folder) / "logs" / log, runs, submission)
