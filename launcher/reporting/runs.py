"""Reading what a run or a sweep left in its folder. A killed run may have left anything half written."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.config import Config, thaw
from launcher.errors import Problem, RequestError
from launcher.run.folder import CONFIG, METRICS, STATUS, parse_metrics, read_metrics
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
    """The newest line of `ranks.jsonl`."""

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

    def series(self, key: str) -> tuple[list[int], list[float]]:
        # The first step's line also holds the validation loss from before it.
        before = [{"step": 0, "val_loss": line.get("initial_val_loss")} for line in self.metrics[:1]]
        known = [line for line in (*before, *self.metrics) if isinstance(line.get(key), int | float)]
        return [line["step"] for line in known], [line[key] for line in known]


def read_runs(folder: Path) -> tuple[list[ReportedRun], bool]:
    """The runs, and whether they are a sweep's."""
    if (folder / "sweep.json").is_file():
        return _sweep(folder), True
    if (folder / METRICS).is_file() or (folder / STATUS).is_file():
        return [_run(folder, folder.resolve().name)], False
    if inside := sorted(path.parent for path in folder.glob(f"*/{METRICS}")):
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
        # The sweep may have been copied from the cluster.
        found = [path for path in (folder / Path(run_dir).name, Path(run_dir)) if path.is_dir()] if run_dir else []
        runs.append(_run(found[0], name or found[0].name) if found else ReportedRun(name, status, said))
    return runs


def _run(folder: Path, name: str) -> ReportedRun:
    status = read_status(folder)
    state = status.state if (folder / STATUS).exists() else "unknown"
    run = ReportedRun(name, state, status.error, metrics=read_metrics(folder))
    with suppress(RequestError):
        run.config = thaw(folder / CONFIG)
        run.config_text = (folder / CONFIG).read_text(encoding="utf-8", errors="replace")
    run.starts = _lines(folder / "starts.jsonl")
    world = run.topology.world if run.topology else None
    measured = [line for line in _lines(folder / "ranks.jsonl") if len(line["ranks"]) == world]
    run.measured = measured[-1] if measured else None
    return run


def _lines(path: Path) -> list[Json]:
    return parse_metrics(path.read_bytes().splitlines()) if path.is_file() else []
