"""Whole runs: resuming, resharding, exporting, and the example."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from launcher.cli.main import main
from tests.checkpoint.helpers import assert_equal, manifest, tensors_of, weights_of
from tests.examples.commands import EXAMPLES, commands_in
from tests.jobs.runs import metrics
from tests.tables.harness import EVICTING, words

pytestmark = pytest.mark.slow
# Two tables take any ids, and two are plain.
MIXED = f"model.args.capacity=40 plugins.table.any_ids=[single,ragged] {EVICTING}"


def train(folder, more):
    assert main([*words(f"{MIXED} {more}"), f"run.dir={folder}"]) == 0
    return folder / "checkpoints" / f"step_{metrics(folder)[-1]['step']}"


def assert_same_state(found, expected):
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        if tensor.is_floating_point():
            assert (found[key] - tensor).norm() <= 1e-4 * tensor.norm(), key
        else:
            assert torch.equal(found[key], tensor), key


@pytest.mark.parametrize("optimizer", ["adam", "adagrad"])
def test_a_run_goes_on_on_another_layout(tmp_path, optimizer):
    chosen = f"plugins.table.optimizer={optimizer}"
    expected = tensors_of(train(tmp_path / "alone", chosen))
    saved = train(tmp_path / "run", f"{chosen} dp=3 train.steps=3")
    assert main(["reshard", str(saved), str(tmp_path / "cut"), "parallel.dp=2", "plugins.table.host=false"]) == 0
    assert_equal(tensors_of(tmp_path / "cut"), tensors_of(saved))
    table = next(entry for entry in manifest(tmp_path / "cut")["tensors"] if entry["name"] == "tables.single.ids")
    assert [chunk["size"] for chunk in table["chunks"]] == [[32], [8]]
    assert_same_state(tensors_of(train(tmp_path / "run", f"{chosen} sharding=2")), expected)
    counts = [[step["table_ids"] for step in metrics(tmp_path / run)] for run in ("run", "alone")]
    assert counts[0] == counts[1]


def test_the_ids_go_with_the_weights(tmp_path, capsys):
    saved = train(tmp_path / "run", "dp=2 train.steps=3")
    assert main(["export", str(saved), str(tmp_path / "export")]) == 0
    assert_equal(load_file(tmp_path / "export/model.safetensors"), weights_of(saved))
    ends = [
        weights_of(train(tmp_path / name, f"train.steps=1 {start}"))
        for name, start in (
            ("from_run", f"checkpoint.resume={saved} checkpoint.weights_only=true"),
            ("from_export", f"model.path={tmp_path / 'export'} dp=2"),
        )
    ]
    assert ends[0]["tables.single.clock"] == 4
    assert_same_state(*ends)
    assert main([*words(f"{MIXED} plugins.table.optimizer=adagrad"), f"run.dir={tmp_path / 'run'}"]) == 2
    assert "row_squares" in capsys.readouterr().err


def test_a_replay_on_another_layout_agrees(tmp_path):
    train(tmp_path, "dp=2 train.steps=3")
    assert main(["verify", "--replay", str(tmp_path), "parallel.dp=3"]) == 0


def test_validation_changes_no_count_and_is_the_same_on_every_layout(tmp_path):
    common = "data.validation_fraction=0.2 loss.metrics=[auc,accuracy,mae,rmse] train.steps=4"
    often, once = train(tmp_path / "often", f"{common} dp=3 eval.every=1"), train(tmp_path / "once", common)
    assert_same_state(tensors_of(often), tensors_of(once))
    names = ("val_auc", "val_accuracy", "val_mae", "val_rmse")
    found, expected = ([metrics(tmp_path / run)[-1][name] for name in names] for run in ("often", "once"))
    assert found == pytest.approx(expected, rel=1e-4)


def test_the_example_learns_who_clicks(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES / "clicks", tmp_path / "clicks"))
    subprocess.run([sys.executable, "make_log.py", "clicks.jsonl"], check=True, timeout=120)
    (command,) = commands_in("clicks/clicks.yaml")
    assert main([*command, "train.steps=40", "eval.every=2", "eval.samples=1024", "run.dir=run"]) == 0
    aucs = [step["val_auc"] for step in metrics(tmp_path / "clicks/run") if "val_auc" in step]
    assert aucs[0] < 0.65 and aucs[-1] > 0.75
    assert main(["verify", *command]) == 0
