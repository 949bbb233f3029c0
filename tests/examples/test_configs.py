"""The examples that are one config each."""

import json

import pytest

from launcher.checkpoint import open_checkpoint
from tests.examples.commands import launch
from tests.training.test_tracking import offline, wandb_records  # noqa: F401


def test_packing(monkeypatch, tmp_path):
    """Two packed samples hold all six chats, so they teach what a batch of six does."""
    packed = launch(monkeypatch, "packing/packed.yaml", tmp_path / "packed")
    unpacked = ["data.pack=false", "train.global_batch=6", "parallel.cp=1"]
    alone = launch(monkeypatch, "packing/packed.yaml", tmp_path / "alone", *unpacked)
    assert [step["tokens"] for step in packed] == [step["tokens"] for step in alone]
    assert [step["loss"] for step in packed] == pytest.approx([step["loss"] for step in alone], rel=1e-4)
    assert packed[-1]["loss"] < packed[0]["loss"]


def test_mixture(monkeypatch, tmp_path):
    steps = launch(monkeypatch, "mixture/mixed.yaml", tmp_path)
    text, answers = len("Owls hunt at night.") - 1, (len("At night.\n"), len("Honey.\n"))
    assert sorted(step["tokens"] - 3 * text for step in steps) == sorted(2 * answers)


def test_freezing(monkeypatch, tmp_path):
    steps = launch(monkeypatch, "freezing/top_layers.yaml", tmp_path)
    assert steps[-1]["loss"] < steps[0]["loss"]
    tensors = open_checkpoint(tmp_path).metadata.cuts["tensors"]
    early = ("model.embed_tokens", "model.layers.0.", "model.layers.1.")
    frozen = {name for name, cut in tensors.items() if cut.get("frozen")}
    assert frozen == {name for name in tensors if name.startswith(early) and "norm" not in name} != set()


@pytest.mark.usefixtures("offline")
def test_weights_and_biases(monkeypatch, tmp_path):
    steps = launch(monkeypatch, "weights_and_biases/tracked.yaml", tmp_path / "run")
    (log,) = tmp_path.glob("run/wandb/offline-*/*.wandb")
    records = list(wandb_records(log))
    assert {record.run.project for record in records if record.HasField("run")} == {"first-steps"}
    items = [item for record in records for item in record.history.item]
    losses = [json.loads(item.value_json) for item in items if (item.key or item.nested_key[0]) == "loss"]
    assert losses == [step["loss"] for step in steps]
