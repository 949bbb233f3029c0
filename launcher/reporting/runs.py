"""Reading what a run or a sweep left in its folder. A killed run may have left anything half written."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.config import Config, thaw
from launcher.errors import Problem, RequestError
from launcher.run.folder import CONFIG, METRICS, RANKS, STARTS, STATUS, parse_metrics, read_metrics
from launcher.run.status import read_status
from launcher.topology import Degrees, Topology

Json = dict[str, Any]


@dataclass
class ReportedRun:
    name: str
    status: str
    error: str | None = None
    config: Config | None = None
    config_text: str = ""
    metrics: list[Json] = field(default_factory=list)
    starts: list[Json] = field(default_factory=list)
    measured: Json | None = None
    """The newest line of `ranks.jsonl` that the last start wrote."""

    @property
    def topology(self) -> Topology | None:
        """That of the last start."""
        if not self.starts or not self.config:
            return None
        return Topology(Degrees(**self.starts[-1]["degrees"]), self.config.parallel.order)

    @property
    def names_its_model(self) -> bool:
        """A script may have trained a model of its own making, whatever preset the config holds."""
        config = self.config
        return config is not None and bool(not config.script or config.model.path or config.model._target_)

    @property
    def peak_memory_bytes(self) -> int | None:
        """Of the last start, whose layout is the one that is planned."""
        steps, peaks = self.series("peak_memory_bytes")
        return int(peaks[-1]) if peaks and (not self.starts or steps[-1] > self.starts[-1]["step"]) else None

    def ended_without(self, key: str) -> bool:
        """Whether the last value was NaN or infinite, which is logged as null."""
        return next((line[key] is None for line in reversed(self.metrics) if key in line), False)

    def series(self, key: str) -> tuple[list[int], list[float]]:
        # The first step's line also holds the validation loss from before it.
        before = [{"step": 0, "val_loss": line.get("initial_val_loss")} for line in self.metrics[:1]]
        known = [line for line in (*before, *self.metrics) if isinstance(line.get(key), int | float)]
        return [line["step"] for line in known], [line[key] for line in known]


def read_runs(folder: Path) -> tuple[list[ReportedRun], bool]:
    """The runs, and whether they are a sweep's."""
    if (folder / "sweep.json").is_file():
        return _sweep(folder), True
    if _holds_a_run(folder):
        return [_run(folder, folder.resolve().name)], False
    if inside := sorted(filter(_holds_a_run, folder.glob("*"))):
        return [_run(path, path.name) for path in inside], True
    if (folder / "trials" / "sweep.json").is_file():
        return _sweep(folder / "trials"), True
    cause = "holds neither metrics.jsonl nor sweep.json" if folder.is_dir() else "is not a folder"
    raise RequestError(Problem(str(folder), cause, "name a run's folder, a sweep's, or one with run folders in it"))


def _sweep(folder: Path) -> list[ReportedRun]:
    try:
        rows = json.loads((folder / "sweep.json").read_text(encoding="utf-8"))
        points = [(dict(row["overrides"]), row["run_dir"], row["status"], row["error"]) for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        fix = "delete it, to draw the run folders beside it"
        raise RequestError(Problem(str(folder / "sweep.json"), f"cannot be read: {error!r}", fix)) from None
    runs = []
    for overrides, run_dir, status, said in points:
        varying = {
            key: value for key, value in overrides.items() if any(point[0].get(key) != value for point in points)
        }
        name = " ".join(f"{key}={value}" for key, value in (varying or overrides).items())
        found = _find_point(folder, Path(run_dir)) if run_dir else None
        runs.append(_run(found, name or found.name) if found else ReportedRun(name, status, said))
    return runs


def _run(folder: Path, name: str) -> ReportedRun:
    status = read_status(folder)
    state = status.state if (folder / STATUS).exists() else "unknown"
    run = ReportedRun(name, state, status.error, metrics=read_metrics(folder))
    with suppress(RequestError):
        run.config = thaw(folder / CONFIG)
        run.config_text = (folder / CONFIG).read_text(encoding="utf-8", errors="replace")
    run.starts = _lines(folder / STARTS)
    if topology := run.topology:
        measured = (line for line in reversed(_lines(folder / RANKS)) if len(line["ranks"]) == topology.world)
        run.measured = next((line for line in measured if _is_from(run.starts[-1], line)), None)
    return run


def _is_from(start: Json, measured: Json) -> bool:
    """Older run folders do not name the start in each line."""
    return measured["start"] == start["time"] if "start" in measured else measured["step"] > start["step"]


def _holds_a_run(folder: Path) -> bool:
    return (folder / METRICS).is_file() or (folder / STATUS).is_file()


def _find_point(sweep: Path, run_dir: Path) -> Path | None:
    """The sweep may have been copied from the cluster, and its points may lie several folders deep."""
    endings = (Path(*run_dir.parts[start:]) for start in range(1, len(run_dir.parts)))
    return next(filter(_holds_a_run, [*(sweep / ending for ending in endings), run_dir]), None)


def _lines(path: Path) -> list[Json]:
    return parse_metrics(path.read_bytes().splitlines()) if path.is_file() else []
