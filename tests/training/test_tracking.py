import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from urllib.request import ProxyHandler, build_opener

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.cli.main import main
from launcher.config import Config
from launcher.run import trackers
from launcher.run.side_process import RunEnd
from launcher.training import tracking
from tests.jobs.runs import metrics, until
from tests.ports import free_ports


def train(run, *more):
    words = ["train.global_batch=2", "data.seq_len=16", "cluster.device=cpu", "track.timeout=200"]
    return main([*words, f"run.dir={run}", *more])


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def wandb_records(path):
    """The records of a transaction log of less than one 32 KiB block. It and each record have a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = path.read_bytes(), 7
    assert len(data) < 32768
    while at < len(data):
        length = int.from_bytes(data[at + 4 : at + 6], "little")
        yield Record.FromString(data[at + 7 : at + 7 + length])
        at += 7 + length


def test_tensorboard_has_each_step_once_after_a_resume_from_an_earlier_one(tmp_path):
    assert train(tmp_path, "track.tensorboard=true", "train.steps=4", "checkpoint.every=2") == 0
    shutil.rmtree(tmp_path / "checkpoints/step_4")
    assert train(tmp_path, "track.tensorboard=true", "train.steps=5", "optim.lr=0.1") == 0
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(e.step, e.value) for e in events] == [(m["step"], pytest.approx(m["loss"])) for m in metrics(tmp_path)]


@pytest.mark.parametrize("resumed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_wandb_gets_one_run_with_the_config_and_every_step(tmp_path, offline, resumed):
    run, wanted = tmp_path / "run", ["track.wandb=true", "track.project=trials", "cluster.setup=[export SECRET]"]
    if resumed:
        assert train(run, *wanted, "train.steps=2") == 0
    assert train(run, *wanted, "train.steps=3", "parallel.dp=2") == 0
    logs = sorted(run.glob("wandb/offline-*/*.wandb"))
    assert len(logs) == 1 + resumed
    records = [record for log in logs for record in wandb_records(log)]
    runs = [record.run for record in records if record.HasField("run")]
    assert {(one.project, one.run_id) for one in runs} == {("trials", (run / "wandb/run_id").read_text())}
    config = {item.key: json.loads(item.value_json) for item in runs[-1].config.update}
    assert (config["train"]["steps"], "setup" in config["cluster"]) == (3, False)
    rows = [record.history.item for record in records if record.HasField("history")]
    logged = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]
    assert [(row["step"], row["loss"]) for row in logged] == [(m["step"], m["loss"]) for m in metrics(run)]


@pytest.mark.slow
def test_wandb_goes_offline_where_it_cannot_log_in(tmp_path, offline, monkeypatch, caplog):
    import wandb

    def only_offline(mode=None, init=wandb.init, **options):
        if mode != "offline":
            raise wandb.errors.UsageError("no API key")
        return init(mode=mode, **options)

    monkeypatch.setattr(wandb, "init", only_offline)
    tracker = trackers.WeightsAndBiases(tmp_path, asdict(Config()), step=0)
    tracker.write([{"step": 1, "loss": 2.0}])
    tracker.finish(is_done=True)
    assert "wandb sync" in caplog.text
    (log,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert sum(record.HasField("history") for record in wandb_records(log)) == 1


def test_a_tracker_that_fails_does_not_end_the_run(tmp_path, capsys):
    (tmp_path / "tensorboard").touch()
    assert train(tmp_path, "track.tensorboard=true", "train.steps=2") == 0
    assert "TensorBoard failed, and the run goes on without it" in capsys.readouterr().err
    assert len(metrics(tmp_path)) == 2


def test_without_wandb_the_error_gives_the_install_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tracking, "find_spec", lambda name: None)
    assert train(tmp_path, "track.wandb=true") == 2
    assert "pip install 'parallel-launcher[wandb]'" in capsys.readouterr().err


@pytest.fixture
def mlflow_server(tmp_path):
    (port,), direct = free_ports(1), build_opener(ProxyHandler({}))
    uri, store = f"http://127.0.0.1:{port}", f"sqlite:///{tmp_path}/server.db"
    start = "import sys; from mlflow.server import app; app.run('127.0.0.1', int(sys.argv[1]))"
    places = {"_MLFLOW_SERVER_FILE_STORE": store, "_MLFLOW_SERVER_ARTIFACT_ROOT": str(tmp_path / "artifacts")}
    server = subprocess.Popen([sys.executable, "-c", start, str(port)], cwd=tmp_path, env=os.environ | places)

    def answers():
        assert server.poll() is None
        with suppress(OSError):
            return direct.open(f"{uri}/api/2.0/mlflow/experiments/get?experiment_id=0").read()

    try:
        until(answers, "MLflow's server")
        yield uri
    finally:
        server.kill()
        server.wait()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("has_server", [False, True])
def test_mlflow_gets_one_run_with_the_config_and_every_step(tmp_path, monkeypatch, request, has_server):
    from mlflow import MlflowClient

    run, wanted = tmp_path / "run", ["track.mlflow=true", "track.project=trials", "cluster.setup=[export SECRET]"]
    uri = request.getfixturevalue("mlflow_server") if has_server else f"sqlite:///{run}/mlflow/mlflow.db"
    if has_server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert train(run, *wanted, "train.steps=2") == 0
    assert train(run, *wanted, "train.steps=3", "parallel.dp=2") == 0
    monkeypatch.chdir(tmp_path)
    client = MlflowClient(uri)
    (found,) = client.search_runs([client.get_experiment_by_name("trials").experiment_id])
    assert (found.info.status, found.info.run_name) == ("FINISHED", f"{tmp_path.name}/run")
    assert (found.data.params["train.steps"], found.data.tags["from_step_3.train.steps"]) == ("2", "3")
    assert "SECRET" not in str(found)
    logged = sorted((point.step, point.value) for point in client.get_metric_history(found.info.run_id, "loss"))
    assert logged == [(m["step"], m["loss"]) for m in metrics(run)]


def test_a_tracker_that_stalls_holds_up_neither_the_steps_nor_the_end(tmp_path, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert train(tmp_path, "track.mlflow=true", "train.steps=3", "track.timeout=1") == 0
    assert "MLflow did not finish within 1 s" in capsys.readouterr().err
    assert len(metrics(tmp_path)) == 3


def test_a_tracker_that_is_away_for_a_while_gets_every_new_step(tmp_path, monkeypatch, caplog):
    calls, ending = [], RunEnd()

    class Flaky(trackers.Tracker):
        title = "Flaky"

        def __init__(self, *_):
            pass

        def write(self, steps):
            calls.append(steps)
            if len(calls) < 3:
                raise ConnectionError("refused")
            ending.set()

        def finish(self, is_done):
            calls.append("finished")

    monkeypatch.setitem(trackers.TRACKERS, "flaky", Flaky)
    monkeypatch.setattr(trackers, "_RETRY_SECONDS", 0)
    old = '{"step": 1, "loss": 3}\n'
    (tmp_path / "metrics.jsonl").write_text(old + '{"step": 2, "loss": 2, "grad_norm": null}\n{"step": 3, "lo')
    assert trackers.follow(ending, "flaky", str(tmp_path), {}, step=1, offset=len(old)) == 0
    assert calls == [[{"step": 2, "loss": 2}]] * 3 + ["finished"] and "Flaky takes no metrics now" in caplog.text
