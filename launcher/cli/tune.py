"""`launch tune`: search for the best layout, and time the first few."""

from __future__ import annotations

import json
import shlex
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.cluster import warm_up
from launcher.cluster.sites import as_started, find_site
from launcher.cluster.sites.base import Scheduler
from launcher.config import Config, freeze
from launcher.config.changes import as_overrides, changed
from launcher.config.composition import prepare_command
from launcher.config.schema.cluster import RunConfig
from launcher.config.schema.planning import TuneConfig
from launcher.errors import Problem, Stopped, refuse
from launcher.run.console import log_to_console
from launcher.run.folder import CONFIG, folder_of
from launcher.start.auto import search_layouts
from launcher.start.hydra_app import App, config_of
from launcher.tables import format_seconds, format_size

if TYPE_CHECKING:
    from launcher.planning.search import Search
    from launcher.sweep.trials import TimedTrial


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch tune",
        usage="%(prog)s [--json] [OVERRIDES]",
        description="Rank the layouts that fit. Keys that you set stay. tune.trials=K times the best K and saves the "
        "fastest as a config. Exits 1 if none fits.",
        epilog="example: launch tune model=llama3_70b hardware=h100 cluster.nodes=64 data.seq_len=8192 "
        "train.global_batch=1024",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    flags, overrides = parser.parse_known_args(argv)
    config = _compose(overrides)
    if config.tune.trials and not isinstance(find_site(config), Scheduler):
        warm_up()
    try:
        # Trials show their progress, which must not mix with the JSON.
        with log_to_console(), redirect_stdout(sys.stderr if flags.json else sys.stdout):
            document = _tune(config, overrides)
    except Stopped as stopped:
        return 128 + stopped.number
    print(json.dumps(document) if flags.json else _text(document))
    return 1 if document["errors"] else 0


def _compose(overrides: list[str]) -> Config:
    problems: list[Problem] = []
    app = App(*prepare_command(overrides, problems), problems)
    if app.sweeps:
        refuse([Problem("--multirun", "a search cannot be swept", "leave out the keys that it should choose")])
    config = config_of(app.composed, problems, in_sweep=False)
    if config.tune.trials and (used := folder_of(config) / "trials").exists():
        problems.append(Problem("run.dir", f"{used} holds earlier trials", "choose another run.dir"))
    refuse(problems)
    return changed(as_started(config, overrides), {"tune.top": max(config.tune.top, config.tune.trials)})


def _tune(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    from launcher.planning.text import notes, nothing_fits
    from launcher.sweep.trials import run_trials, trial_problems

    refuse(trial_problems(config) if config.tune.trials else ())
    search = search_layouts(config, overrides)
    document: dict[str, Any] = {
        "world": search.nodes.world,
        "hardware": search.nodes.hardware.name,
        "fixed": sorted(search.fixed),
        "valid": search.valid,
        "too_large": search.too_large,
        "config": None,
    }
    if not search.candidates:
        return document | {"candidates": [], "notes": [], "errors": nothing_fits(search)}
    tried, folder = [candidate.values for candidate in search.candidates[: config.tune.trials]], folder_of(config)
    trials = run_trials(config, tried, folder / "trials", overrides) if tried else []
    timed = sorted((trial.step_seconds, number) for number, trial in enumerate(trials) if trial.step_seconds)
    failed = [number for number, trial in enumerate(trials) if not trial.step_seconds]
    order = [*(number for _, number in timed), *range(len(trials), len(search.candidates)), *failed]
    if timed:
        best = changed(config, tried[order[0]] | {"parallel.auto": False})
        (folder / "best").mkdir(exist_ok=True)
        freeze(replace(best, run=RunConfig(), tune=TuneConfig()), folder / "best" / CONFIG)
        document["config"] = str(folder / "best" / CONFIG)
    return document | {
        "candidates": [_candidate(search, number, trials) for number in order],
        "notes": notes(search.candidates[0].plan),
        "errors": [f"every trial failed; their logs are in {folder / 'trials'}"] if trials and not timed else [],
    }


def _candidate(search: Search, number: int, trials: Sequence[TimedTrial]) -> dict[str, Any]:
    from launcher.planning.text import reason

    candidate, trial = search.candidates[number], trials[number] if number < len(trials) else None
    why, plan = reason(candidate.plan, search.candidates[0].plan), candidate.plan.document()
    if trial:
        result = f"took {format_seconds(trial.step_seconds)} a step" if trial.step_seconds else f"failed: {trial.error}"
        why = f"its trial {result}; by the plan, {why}"
    figures = ("degrees", "fits", "peak_memory_bytes", "step_seconds", "tokens_per_second", "mfu", "bubble")
    return {
        "overrides": as_overrides(candidate.values),
        "reason": why,
        **{name: plan[name] for name in figures},
        "trial": trial and asdict(trial),
    }


def _text(document: dict[str, Any]) -> str:
    kept = f", keeping {', '.join(document['fixed'])}" if document["fixed"] else ""
    lines = [f"{document['valid']:,} valid layouts on {document['world']:,} ranks of {document['hardware']}{kept}"]
    if document["too_large"] and document["candidates"]:
        lines.append(f"{document['too_large']:,} were dropped on the way because they do not fit")
    for place, one in enumerate(document["candidates"], start=1):
        mfu = f", MFU {one['mfu']:.1%}" if one["mfu"] else ""
        planned = "planned " if one["trial"] else ""
        peak = format_size(one["peak_memory_bytes"])
        figures = f"{planned}{format_seconds(one['step_seconds'])} a step{mfu}, peak {peak}"
        lines += ["", f"{place:>2}. {' '.join(one['overrides'])}", f"    {figures}; {one['reason']}"]
    lines += ["", *(f"note: {note}" for note in document["notes"]), *document["errors"]]
    if document["config"]:
        folder = str(Path(document["config"]).parent)
        lines.append(f"train with the fastest: {shlex.join(['launch', '--config-path', folder])}")
    return "\n".join(lines)
