"""TensorBoard, Weights & Biases and MLflow. Each follows metrics.jsonl from a side process."""

import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from secrets import token_hex
from typing import Any, ClassVar

from launcher.config.changes import flattened
from launcher.errors import first_line
from launcher.run.folder import METRICS, parse_steps, write_whole
from launcher.run.side_process import RunEnd

_log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_RETRY_SECONDS = 30.0
_FLUSH_SECONDS = 10
_BATCH_BYTES = 1 << 18

Steps = list[dict[str, Any]]


class Tracker(ABC):
    title: ClassVar[str]
    package: ClassVar[str]

    @abstractmethod
    def __init__(self, run_dir: Path, config: dict[str, Any], step: int) -> None:
        """`step` is the one that the run goes on from."""

    @abstractmethod
    def write(self, steps: Steps) -> None: ...

    @abstractmethod
    def finish(self, is_done: bool) -> None: ...


class TensorBoard(Tracker):
    title, package = "TensorBoard", "tensorboard"

    def __init__(self, run_dir: Path, config: dict[str, Any], step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(run_dir / "tensorboard"), flush_secs=_FLUSH_SECONDS)
        # These hide what an earlier attempt wrote past its last checkpoint.
        self._writer.add_event(Event(wall_time=time.time(), step=step + 1, file_version="brain.Event:2"))
        self._writer.add_event(Event(wall_time=time.time(), step=step + 1, session_log={"status": SessionLog.START}))

    def write(self, steps: Steps) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        for metrics in steps:
            values = [{"tag": key, "simple_value": value} for key, value in metrics.items() if key != "step"]
            self._writer.add_event(Event(wall_time=time.time(), step=metrics["step"], summary={"value": values}))
        self._writer.flush()

    def finish(self, is_done: bool) -> None:
        self._writer.close()


class WeightsAndBiases(Tracker):
    title, package = "W&B", "wandb"

    def __init__(self, run_dir: Path, config: dict[str, Any], step: int) -> None:
        import wandb

        # One id for the run folder, so that restarts and resumes continue the same curves.
        path, track = run_dir / "wandb" / "run_id", config["track"]
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_whole(path, token_hex(8))
        options: dict[str, Any] = {
            "id": path.read_text().strip(),
            "project": track["project"],
            "entity": track["entity"],
            "name": _name_of(run_dir, config),
            "dir": run_dir,
            "config": config,
        }
        try:
            self._run = wandb.init(resume="allow", **options)
        except wandb.Error as error:
            _log.warning("W&B logs offline; upload later with `wandb sync %s/wandb/offline-*`: %s", run_dir, error)
            wandb.teardown()
            self._run = wandb.init(mode="offline", **options)
        # W&B's own step cannot go back, as a resume from an earlier checkpoint does.
        self._run.define_metric("*", step_metric="step")

    def write(self, steps: Steps) -> None:
        for metrics in steps:
            self._run.log(metrics)

    def finish(self, is_done: bool) -> None:
        import wandb

        self._run.finish(exit_code=0 if is_done else 1)
        wandb.teardown()


class MLflow(Tracker):
    title, package = "MLflow", "mlflow"
    # The most that every version of its server takes.
    _MOST_METRICS, _MOST_PARAMS, _MOST_CHARACTERS = 1000, 100, 500

    def __init__(self, run_dir: Path, config: dict[str, Any], step: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        folder = run_dir / "mlflow"
        folder.mkdir(exist_ok=True)
        if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            uri = f"sqlite:///{folder / 'mlflow.db'}"
            os.chdir(folder)  # Its artifacts go to the working folder.
        self._client = MlflowClient(uri)
        run = self._earlier_run(folder / "run_id")
        if run is None:
            run = self._client.create_run(self._experiment(config), run_name=_name_of(run_dir, config))
            write_whole(folder / "run_id", run.info.run_id)
        self._id = run.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        # A parameter cannot change, so a resume's other value becomes a tag.
        known = run.data.params
        given = {_mlflow_name(key): str(value)[: self._MOST_CHARACTERS] for key, value in flattened(config).items()}
        params = [Param(key, value) for key, value in given.items() if key not in known]
        changes = {key: value for key, value in given.items() if known.get(key, value) != value}
        for batch in _batches(params, self._MOST_PARAMS):
            self._client.log_batch(self._id, params=batch)
        for batch in _batches([RunTag(f"from_step_{step + 1}.{k}", v) for k, v in changes.items()], self._MOST_PARAMS):
            self._client.log_batch(self._id, tags=batch)

    def write(self, steps: Steps) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        points = [
            Metric(_mlflow_name(key), one[key], now, one["step"]) for one in steps for key in one if key != "step"
        ]
        for batch in _batches(points, self._MOST_METRICS):
            self._client.log_batch(self._id, metrics=batch, synchronous=True)

    def finish(self, is_done: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_done else "FAILED")

    def _earlier_run(self, path: Path) -> Any:
        """None also where the run has been deleted, or this is another server."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(path.read_text().strip()) if path.exists() else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment(self, config: dict[str, Any]) -> str:
        from mlflow.exceptions import MlflowException

        name = config["track"]["project"] or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException:  # Another point of a sweep may have been quicker.
            if found := self._client.get_experiment_by_name(name):
                return found.experiment_id
            raise


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
"""By their keys under `track`."""


def follow(ending: RunEnd, name: str, run_dir: str, config: dict[str, Any], step: int, offset: int) -> int:
    """Send the lines from `offset` on, until the run has ended. The file is the queue, so a slow tracker loses none."""
    kind, folder = TRACKERS[name], Path(run_dir)
    try:
        tracker = kind(folder, config, step)
        while True:
            is_over = ending.is_set()
            lines = _lines_from(folder / METRICS, offset)
            if lines:
                _write(tracker, parse_steps(lines), ending)
                offset += sum(map(len, lines))
            elif is_over:
                break
            else:
                ending.wait(_POLL_SECONDS)
        tracker.finish(ending.is_done)
    except Exception as error:
        _log.warning("%s failed, and the run goes on without it: %s", kind.title, first_line(error))
        return 1
    return 0


def _lines_from(path: Path, offset: int) -> list[bytes]:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return [line for line in file.readlines(_BATCH_BYTES) if line.endswith(b"\n")]
    except FileNotFoundError:
        return []


def _write(tracker: Tracker, steps: Steps, ending: RunEnd) -> None:
    """A server may be away for a while, so this tries for as long as the run lasts."""
    finite = [{key: value for key, value in metrics.items() if value is not None} for metrics in steps]
    while True:
        is_over = ending.is_set()
        try:
            return tracker.write(finite)
        except Exception as error:
            if is_over:
                raise
            _log.warning("%s takes no metrics now, and gets them when it does: %s", tracker.title, first_line(error))
            ending.wait(_RETRY_SECONDS)


def _name_of(run_dir: Path, config: dict[str, Any]) -> str:
    return config["track"]["name"] or "/".join(run_dir.parts[-2:])


def _mlflow_name(key: str) -> str:
    return re.sub(r"[^\w./ -]", "_", key)[:200]


def _batches(items: list[Any], most: int) -> Iterator[list[Any]]:
    return (items[first : first + most] for first in range(0, len(items), most))
