import json
import shutil
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.cli.main import main
from launcher.config import Config
from launcher.training import tracking
from tests.jobs.runs import metrics


def train(run, *more):
    return main(["train.global_batch=2", "data.seq_len=16", "cluster.device=cpu", f"run.dir={run}", *more])


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))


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
    tracker = tracking.WeightsAndBiases(tmp_path)
    trainer = SimpleNamespace(config=Config(), groups=SimpleNamespace(rank=0), step=1)
    tracker.on_start(trainer)
    tracker.on_step(trainer, {"step": 1, "loss": 2.0})
    tracker.close()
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
