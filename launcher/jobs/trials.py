"""Time some layouts for a few steps each, here or on Slurm. One that fails is only left out."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from launcher.cluster.slurm.allocation import current_allocation
from launcher.comm.device import device_type
from launcher.config import Config
from launcher.config.changes import as_overrides, changed
from launcher.errors import Problem, RequestError, RunError
from launcher.hardware import find_hardware
from launcher.jobs.attend import Request
from launcher.jobs.folder import read_metrics
from launcher.jobs.start import prepare, submits
from launcher.jobs.submit import check_submission, submit, wait_for
from launcher.jobs.summary import Row, save_summary

_log = logging.getLogger(__name__)
_WARM_UP_STEPS = 2
# Random weights take as long as trained ones. A rank that runs out of memory would only do so again.
_BRIEFLY = {
    "model.pretrained": False,
    "checkpoint.enabled": False,
    "checkpoint.resume": "auto",
    "checkpoint.weights_only": False,
    "cluster.max_restarts": 0,
    "cluster.min_nodes": None,
    "parallel.auto": False,
    "profile.every": 0,
    "profile.steps": [],
    "data.validation_path": None,
    "track.wandb": False,
}


@dataclass(frozen=True)
class Trial:
    run_dir: str
    step_seconds: float | None = None
    """The median after the warm-up. None if the trial failed."""
    peak_memory_bytes: int | None = None
    error: str | None = None


def trial_problems(config: Config) -> Iterator[Problem]:
    """Why trials would not run on the nodes that the search is for."""
    if submits(config) or current_allocation():
        return
    fix = "add cluster=slurm to time them there, or leave tune.trials out"
    if config.cluster.nodes > 1:
        yield Problem("tune.trials", f"nothing here can start ranks on {config.cluster.nodes} nodes", fix)
    elif (hardware := find_hardware(config)).device != device_type(config.cluster):
        cause = f"the layouts are for {hardware.name}, and trials here would run on {device_type(config.cluster)}"
        yield Problem("tune.trials", cause, fix)


def run_trials(config: Config, layouts: Sequence[dict[str, Any]], folder: Path, argv: Sequence[str]) -> list[Trial]:
    """Each runs in a numbered folder, so that together they are a sweep."""
    requests, rows = [], []
    for number, values in enumerate(layouts):
        brief = _BRIEFLY | values | {"train.steps": config.tune.steps}
        trial = changed(config, brief | {"run.dir": str(folder / str(number))})
        requests.append(Request(trial, argv=[*argv, *as_overrides(values)]))
        rows.append(Row(dict(word.split("=") for word in as_overrides(values)), trial.run.dir))
    if submits(config):
        runs = [(request, check_submission(request)) for request in requests]
        if not config.cluster.dry_run:
            folder.mkdir(parents=True, exist_ok=True)
            save_summary(folder, rows)
        submit(runs, folder)
        if config.cluster.dry_run:
            return []
        wait_for([folder / str(number) for number in range(len(rows))])
    else:
        _run_here(requests, layouts)
    save_summary(folder, rows)
    return [_outcome(row) for row in rows]


def _run_here(requests: Sequence[Request], layouts: Sequence[dict[str, Any]]) -> None:
    starts = [prepare(request) for request in requests]
    for number, (start, values) in enumerate(zip(starts, layouts, strict=True), start=1):
        _log.info("trial %d of %d: %s", number, len(starts), " ".join(as_overrides(values)))
        try:
            start()
        except (RunError, RequestError) as error:
            _log.info("trial %d failed: %s", number, str(error).partition("\n")[0])


def _outcome(row: Row) -> Trial:
    assert row.run_dir is not None
    if row.status != "done":
        return Trial(row.run_dir, error=(row.error or row.status).partition("\n")[0])
    steps = read_metrics(Path(row.run_dir))[_WARM_UP_STEPS:]
    if not steps:  # A script or a callback can end a run early.
        return Trial(row.run_dir, error=f"it ended after {row.steps} steps, before any could be timed")
    return Trial(row.run_dir, median(step["step_seconds"] for step in steps), row.peak_memory_bytes)
