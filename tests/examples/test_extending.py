import math

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.checkpoint import open_checkpoint
from launcher.cli.main import main
from tests.examples.commands import commands_in, launch


def test_evaluation(monkeypatch, tmp_path, capsys):
    steps = launch(monkeypatch, "evaluation/experiment.yaml", tmp_path)
    losses = {step["step"]: step["val_loss"] for step in steps if "val_loss" in step}
    assert list(losses) == [5, 10, 12]
    assert losses[12] < losses[5] < math.log(256)
    assert f"val {losses[12]:.4f}" in capsys.readouterr().out
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("val_loss")
    assert {event.step: event.value for event in events} == pytest.approx(losses)


def test_own_config(monkeypatch, tmp_path):
    assert [step["lr"] for step in launch(monkeypatch, "own_config/conf/model/deep.yaml", tmp_path)] == [1e-3] * 3
    metadata = open_checkpoint(tmp_path).metadata
    assert (metadata.hf_config["num_hidden_layers"], metadata.degrees["pp"]) == (6, 2)


def test_own_optimizer(monkeypatch, tmp_path):
    steps = launch(monkeypatch, "own_optimizer/lion.py", tmp_path)
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.2
    assert open_checkpoint(tmp_path).optimizer_slots == {"momentum"}
    assert main([*commands_in("own_optimizer/lion.py")[1], "--steps=2"]) == 0


def test_own_callback(monkeypatch, tmp_path):
    steps = launch(monkeypatch, "own_callback/target_loss.py", tmp_path)
    assert steps[-1]["loss"] < 5.0 <= steps[-2]["loss"]
    assert [step["perplexity"] for step in steps] == [math.exp(step["loss"]) for step in steps]
    assert open_checkpoint(tmp_path).step == len(steps)


def test_own_data(monkeypatch, tmp_path):
    steps = launch(monkeypatch, "own_data/sums.py", tmp_path)
    assert [step["tokens"] for step in steps] == [16 * 3] * 5
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.5
