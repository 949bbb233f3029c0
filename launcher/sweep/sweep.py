"""Run the points of a sweep: check them all, skip the impossible, and finish what an earlier call left."""

import hashlib
import json
import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from hydra.core.utils import env_override
from omegaconf import DictConfig

from launcher.cluster.launch import Launch
from launcher.cluster.signals import catch_stop_signals
from launcher.cluster.sites import find_site, jobs_using, wait_for_jobs
from launcher.cluster.sites.base import Scheduler, Site
from launcher.config import Config, thaw
from launcher.config.changes import changed, flattened
from launcher.config.schema.cluster import ClusterConfig, RunConfig
from launcher.errors import Problem, RequestError, RunError, Stopped, refuse
from launcher.run.checked_data import read_checked, what_changed
from launcher.run.folder import CONFIG, folder_of
from launcher.run.status import read_status
from launcher.start.hydra_app import Point, config_of, hydra_job, job_variables
from launcher.start.request import Request
from launcher.start.start import prepare_launch, settle
from launcher.sweep.summary import SweepRow, save_summary, varying_keys

_log = logging.getLogger(__name__)


@dataclass
class _Point:
    composed: DictConfig
    request: Request
    row: SweepRow
    site: Site
    label: str = ""
    launch: Launch | None = None
    """None if the point is skipped, done or queued already."""

    @property
    def folder(self) -> Path:
        return folder_of(self.request.config)


class Sweep:
    """`rows` grows with each batch of points."""

    def __init__(self, folder: Path, argv: Sequence[str], needs_losses: bool) -> None:
        self.folder = folder
        self.rows: list[SweepRow] = []
        self.problems: list[Problem] = []
        self.dry_run = False
        self.resume = ""
        self._argv = argv
        self._needs_losses = needs_losses
        self._taken: set[Path] = set()
        self._mirrored = Counter[str]()

    def run_points(self, batch: list[Point]) -> list[float]:
        """Their `run.sweep_metric`. A point without one gets infinity, so a sweeper goes on and never prefers it."""
        points = [self._point(overrides, composed) for overrides, composed in batch]
        _refuse_unlike_variables(points)
        self._place(points)
        self._check_earlier_data(points)
        varying = varying_keys([point.row for point in points])
        for point in points:
            shown = [key for key in point.row.overrides if key in varying]
            point.label = " ".join(f"{key}={point.row.overrides[key]}" for key in shown or point.row.overrides)
            self._check(point)
        self._skip_impossible(points)
        self.rows += [point.row for point in points]
        self.save()
        for point in points:
            self._run(point)
        self._queue(points)
        self.save()
        losses = [getattr(point.row, point.request.config.run.sweep_metric) for point in points]
        return [math.inf if loss is None else loss for loss in losses]

    def save(self) -> None:
        if not self.dry_run:
            self.folder.mkdir(parents=True, exist_ok=True)
            save_summary(self.folder, self.rows)

    def _point(self, overrides: Sequence[str], composed: DictConfig) -> _Point:
        problems: list[Problem] = []
        config = config_of(composed, problems, in_sweep=True)
        site = find_site(config, self._argv)
        if site.is_one_of_many:
            cause = "every node or rank that runs this command would run the whole sweep"
            raise RequestError(
                Problem("--multirun", cause, "start a sweep once: locally, in an allocation, or with cluster=slurm")
            )
        if config.checkpoint.rollback is not None:
            fix = "roll a point back alone, with its run.dir; or sweep from it with checkpoint.resume=PATH"
            raise RequestError(Problem("checkpoint.rollback", "is for one run, and this is a sweep", fix))
        request = settle(Request(config, problems, self._argv, "hydra.sweep.dir", str(self.folder)), site)
        self.dry_run |= config.cluster.dry_run
        self.resume = request.resume
        values = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
        return _Point(composed, request, SweepRow({key: value.strip("'") for key, value in values.items()}, None), site)

    def _place(self, points: list[_Point]) -> None:
        """Give each point its folder. A changed grid renumbers points, so numbered ones are found by their config."""
        numbered = []
        for point in points:
            config, folder = point.request.config, point.folder
            if folder == self.folder / str(point.composed.hydra.job.num):
                numbered.append(point)
            elif folder in self._taken:
                fix = "set hydra.sweep.dir with run.dir=null, or put the swept values in the folder's name"
                raise RequestError(Problem("run.dir", f"several points of the sweep would share {folder}", fix))
            else:
                self._taken.add(folder)
                if (earlier := _frozen(folder)) and _identity(earlier) != _identity(config):
                    cause = f"{folder} holds a run with another config"
                    point.request = point.request.with_problems(Problem("run.dir", cause, "sweep into another folder"))
        new = []
        for point in numbered:
            wanted = _identity(point.request.config)
            alike = [folder for folder, found in self._earlier.items() if found == wanted and folder not in self._taken]
            if alike:
                self._assign(point, point.folder if point.folder in alike else alike[0])
            else:
                new.append(point)
        for point in new:
            folders = (self.folder / str(number) for number in count(int(point.folder.name)))
            free = (path for path in folders if path not in self._taken and not _is_used(path))
            self._assign(point, next(free))

    def _assign(self, point: _Point, folder: Path) -> None:
        self._taken.add(folder)
        point.request = point.request.learning({"run.dir": str(folder)})

    @cached_property
    def _earlier(self) -> dict[Path, Config]:
        frozen = {path.parent: _frozen(path.parent) for path in sorted(self.folder.glob(f"*/{CONFIG}"))}
        return {folder: _identity(config) for folder, config in frozen.items() if config}

    def _check_earlier_data(self, points: list[_Point]) -> None:
        """Points that are done or queued stand in one table with those to come, so all must have the same data."""
        folders = [Path(row.run_dir) for row in self.rows if row.run_dir]
        folders += [point.folder for point in points]
        started = [folder for folder in folders if _needs_no_start(folder)]
        for checked, folder in {read_checked(folder): folder for folder in started}.items():
            config, path = _frozen(folder), None
            # Data that can no longer be read is the concern of the points that still need it.
            with suppress(RequestError):
                path = what_changed(config, checked) if config and checked else None
            if path:
                cause = f"{path} gives other tokens than it gave the point in {folder}"
                raise RequestError(Problem("data", cause, "restore the data, or sweep into another folder"))

    def _check(self, point: _Point) -> None:
        point.row.run_dir = str(point.folder)
        if mirror := point.request.config.checkpoint.mirror:
            point.request = point.request.learning({"checkpoint.mirror": self._own_mirror(mirror, point)})
        if not point.request.problems and _needs_no_start(point.folder):
            return
        try:
            with env_override(job_variables(point.composed)):
                point.site, point.launch = prepare_launch(point.request)
        except (RequestError, RunError) as error:
            unknown = Problem(point.label, str(error), "run this point alone to see more")
            problems = error.problems if isinstance(error, RequestError) else [unknown]
            point.request = replace(point.request, problems=problems)
            point.row = SweepRow(point.row.overrides, None, "skipped", error=str(error))

    def _own_mirror(self, mirror: str, point: _Point) -> str:
        """A point resumes from whatever its mirror holds. Its number would not do, since other sweeps have it too."""
        identity = json.dumps(flattened(asdict(_identity(point.request.config))), sort_keys=True, default=str)
        url = f"{mirror.rstrip('/')}/{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        # Points that differ only in where they run have one identity, and may run at the same time.
        self._mirrored[url] += 1
        return url if self._mirrored[url] == 1 else f"{url}-{self._mirrored[url]}"

    def _skip_impossible(self, points: list[_Point]) -> None:
        skipped = [point for point in points if point.row.status == "skipped"]
        self.problems += [problem for point in skipped for problem in point.request.problems]
        if len(skipped) == len(points) and not self.rows:
            # A sweeper that chooses by results may do better next time, unless one fault is common to all.
            common = set.intersection(*(set(point.request.problems) for point in points))
            if not self._needs_losses or (common and len({point.label for point in points}) > 1):
                refuse(self.problems)
        for point in skipped:
            _log.info("skipping %s\n  %s", point.label, str(point.row.error).replace("\n", "\n  "))

    def _run(self, point: _Point) -> None:
        if point.launch is None or isinstance(point.site, Scheduler):
            return
        number = next(number for number, row in enumerate(self.rows, start=1) if row is point.row)
        _log.info("point %d of %d: %s", number, len(self.rows), point.label)
        with catch_stop_signals() as stop:
            try:
                with hydra_job(point.composed, point.site.run):
                    point.site.run(point.launch)
            except (RunError, RequestError) as error:
                _log.info("error: %s", error)
        if stop.number:  # The signal came too late to stop this point, and must still stop the sweep.
            raise Stopped(stop.number, saved=True)
        point.row.update()

    def _queue(self, points: list[_Point]) -> None:
        queued: dict[type[Scheduler], list[Launch]] = {}
        for point in points:
            if point.launch and isinstance(point.site, Scheduler):
                queued.setdefault(type(point.site), []).append(point.launch)
        for scheduler, launches in queued.items():
            with hydra_job(points[0].composed, scheduler.submit):
                scheduler.submit(launches, self.folder)
        if not self.dry_run and (self._needs_losses or points[0].request.config.cluster.wait):
            folders = [Path(point.row.run_dir) for point in points if point.row.run_dir]
            wait_for_jobs([folder for folder in folders if read_status(folder).state != "done"])


def _is_used(folder: Path) -> bool:
    """A point that never started has no config yet, but may have fetched a checkpoint from its mirror."""
    from launcher.checkpoint.folders import CHECKPOINTS  # Late, since its readers would delay every refusal.

    return (folder / CONFIG).exists() or (folder / CHECKPOINTS).exists()


def _refuse_unlike_variables(points: list[_Point]) -> None:
    """Points are submitted together, in one environment."""
    queued = [job_variables(point.composed) for point in points if isinstance(point.site, Scheduler)]
    if any(variables != queued[0] for variables in queued):
        cause = "differs between points that are submitted together"
        raise RequestError(Problem("hydra.job.env_set", cause, "submit one sweep for each of its values"))


def _needs_no_start(folder: Path) -> bool:
    return read_status(folder).state == "done" or bool(jobs_using(folder))


def _frozen(folder: Path) -> Config | None:
    with suppress(RequestError):
        # The launch turned the revision that was asked for into a commit, epochs into steps, and so on.
        status = read_status(folder)
        asked = {"model.revision": status.revision, **(status.length or {}), **status.left_open}
        return changed(thaw(folder / CONFIG), asked)
    return None


def _identity(config: Config) -> Config:
    """The config without what may change between two starts of the same point."""
    kept = ClusterConfig(nodes=config.cluster.nodes, ranks_per_node=config.cluster.ranks_per_node)
    checkpoint = replace(config.checkpoint, resume=config.checkpoint.resume or "auto", mirror=None)
    return replace(config, cluster=kept, run=RunConfig(), checkpoint=checkpoint)
