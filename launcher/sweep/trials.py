"""Time some layouts for a few steps each, here or on Slurm. One that fails is only left out."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from launcher.cluster.launch import Launch
from launcher.cluster.sites import find_site
from launcher.cluster.sites.base import Scheduler, Site
from launcher.comm.device import device_type
from launcher.config import Config
from launcher.config.changes import as_overrides, changed
from launcher.config.length import in_steps
from launcher.errors import Problem, RequestError, RunError
from launcher.hardware import find_hardware
from launcher.run.folder import read_metrics
from launcher.start.request import Request
from launcher.start.start import prepare_launch
from launcher.sweep.summary import SweepRow, save_summary

_log = logging.getLogger(__name__)
_WARM_UP_STEPS = 2
# A step takes as long with random weights. There are no restarts, since a trial that ran out of memory would again.
_BRIEFLY: dict[str, Any] = {
    "model.pretrained": False,
    "checkpoint.enabled": False,
    "checkpoint.keep_best": False,
    "checkpoint.mirror": None,
    "checkpoint.rollback": None,
    "checkpoint.resume": "auto",
    "checkpoint.weights_only": False,
    "cluster.max_restarts": 0,
    "cluster.min_nodes": None,
    "parallel.auto": False,
    "profile.every": 0,
    "profile.steps": [],
    "data.validation_path": None,
    "data.validation_fraction": 0.0,
    "track.wandb": False,
    "track.mlflow": False,
    "run.sweep_metric": "final_loss",
}


@dataclass(frozen=True)
class TimedTrial:
    run_dir: str
    step_seconds: float | None = None
    """The median after the warm-up. None if the trial failed."""
    peak_memory_bytes: int | None = None
    error: str | None = None


def trial_problems(config: Config) -> Iterator[Problem]:
    """Why trials would not run on the nodes that the search is for."""
    if find_site(config).reaches_other_nodes:
        return
    fix = "add cluster=slurm to time them there, or leave tune.trials out"
    if config.cluster.nodes > 1:
        yield Problem("tune.trials", f"nothing here can start ranks on {config.cluster.nodes} nodes", fix)
    elif (hardware := find_hardware(config)).device != device_type(config.cluster):
        cause = f"the layouts are for {hardware.name}, and trials here would run on {device_type(config.cluster)}"
        yield Problem("tune.trials", cause, fix)


def run_trials(
    config: Config, layouts: Sequence[dict[str, Any]], folder: Path, argv: Sequence[str]
) -> list[TimedTrial]:
    """Each runs in a numbered folder, so that together they are a sweep."""
    starts, rows = [], []
    for number, values in enumerate(layouts):
        brief = _BRIEFLY | values | in_steps(config.tune.steps)
        trial = changed(config, brief | {"run.dir": str(folder / str(number))})
        starts.append(prepare_launch(Request(trial, argv=[*argv, *as_overrides(values)])))
        rows.append(SweepRow(dict(word.split("=") for word in as_overrides(values)), trial.run.dir))
    if isinstance(site := find_site(config), Scheduler):
        if not config.cluster.dry_run:
            folder.mkdir(parents=True, exist_ok=True)
            save_summary(folder, rows)
        site.submit([launch for _, launch in starts], folder)
        if config.cluster.dry_run:
            return []
        site.wait_for([launch.folder for _, launch in starts])
    else:
        _run_here(starts, layouts)
    save_summary(folder, rows)
    return [_outcome(row) for row in rows]


def _run_here(starts: Sequence[tuple[Site, Launch]], layouts: Sequence[dict[str, Any]]) -> None:
    for number, ((site, launch), values) in enumerate(zip(starts, layouts, strict=True), start=1):
        _log.info("trial %d of %d: %s", number, len(starts), " ".join(as_overrides(values)))
        try:
            site.run(launch)
        except (RunError, RequestError) as error:
            _log.info("trial %d failed: %s", number, str(error).partition("\n")[0])


def _outcome(row: SweepRow) -> TimedTrial:
    assert row.run_dir is not None
    if row.status != "done":
        return TimedTrial(row.run_dir, error=(row.error or row.status).partition("\n")[0])
    steps = read_metrics(Path(row.run_dir))[_WARM_UP_STEPS:]
    if not steps:  # A script or a callback can end a run early.
        return TimedTrial(row.run_dir, error=f"it ended after {row.steps} steps, before any could be timed")
    return TimedTrial(row.run_dir, median(step["step_seconds"] for step in steps), row.peak_memory_bytes)
