"""`launch [OVERRIDES]` and `launch -m OVERRIDES`."""

import logging
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

import hydra

from launcher.config import hydra_argv
from launcher.config.composition import prepare
from launcher.config.hydra_setup import CONFIG_NAME, CONFIG_PATH, VERSION_BASE
from launcher.errors import Problem, RunError, Stopped, refuse
from launcher.run.console import log_to_console, resume_hint, say_stopped
from launcher.run.folder import folder_of
from launcher.run.status import read_status
from launcher.start import hydra_submitit
from launcher.start.hydra_app import App, config_of, hydra_job
from launcher.start.request import Request
from launcher.start.start import prepare_launch
from launcher.sweep.summary import print_summary
from launcher.sweep.sweep import Sweep

_log = logging.getLogger(__name__)


def run(argv: list[str]) -> int:
    problems: list[Problem] = []
    loader, flags = prepare(argv, problems)
    if flags.cfg or flags.info or flags.shell_completion or flags.hydra_help:
        return _let_hydra_answer(argv)
    for flag in ("resolve", "package", "experimental_rerun"):
        if getattr(flags, flag):
            problems.append(
                Problem(f"--{flag.replace('_', '-')}", "does nothing here", "leave it out, or add --cfg job")
            )
    app = App(loader, flags, problems)
    with log_to_console():
        if app.sweeps:
            refuse(problems)
            return _sweep(app, argv)
        return _train(app, Request(config_of(app.composed, problems, in_sweep=False), problems, argv))


def _train(app: App, request: Request) -> int:
    config = request.config
    try:
        with app.running(), hydra_job(app.composed, prepare_launch):
            site, launch = prepare_launch(request)
            config = launch.config  # A follower's folder is the leader's.
            site.run(launch)
    except RunError as error:
        folder = folder_of(config)
        after = f"\nlogs: {folder / 'logs'}\n{resume_hint(folder)}" if resume_hint(folder) else ""
        raise RunError(f"{error}{after}") from None
    except (Stopped, KeyboardInterrupt) as stop:
        folder = folder_of(config)
        stopped = stop if isinstance(stop, Stopped) else Stopped(signal.SIGINT, saved=False)
        if isinstance(stop, Stopped) or read_status(folder).state == "stopped":
            say_stopped(stopped, config)
            _log.info("%s", resume_hint(folder))
        return 128 + stopped.number
    return 0


def _sweep(app: App, argv: Sequence[str]) -> int:
    folder = app.sweep_folder
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    sweep = Sweep(folder, argv, needs_losses=app.composed.hydra.runtime.choices["hydra/sweeper"] != "basic")
    status = 0
    try:
        app.sweep(sweep.run_points)
    except (Stopped, KeyboardInterrupt) as stop:
        status = 128 + (stop.number if isinstance(stop, Stopped) else signal.SIGINT)
    finally:
        if new_folders and (sweep.dry_run or not sweep.rows):  # Hydra's sweeper wrote before anything was checked.
            with suppress(OSError):
                (folder / "multirun.yaml").unlink(missing_ok=True)
                for path in new_folders:
                    path.rmdir()
    if sweep.dry_run or not sweep.rows:
        return status
    sweep.save()
    print_summary(sweep.rows)
    _log.info("saved as %s and sweep.csv", folder / "sweep.json")
    states = {row.status for row in sweep.rows}
    if states == {"skipped"}:
        refuse(sweep.problems)
    unfinished = bool(states & {"failed", "stopped", "pending"})
    if unfinished:
        _log.info("finish the rest with: %s", sweep.resume)
    return status or int(unfinished)


def _let_hydra_answer(argv: list[str]) -> int:
    """`--cfg`, `--info`, `--hydra-help` and completion, none of which runs anything."""
    hydra_submitit.register()
    before, sys.argv = sys.argv, ["launch", *hydra_argv(argv)]
    try:
        hydra.main(CONFIG_PATH, CONFIG_NAME, VERSION_BASE)(run)()
    except SystemExit as exit:
        return int(exit.code or 0)
    finally:
        sys.argv = before
    return 0
