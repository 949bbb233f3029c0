"""The first release's examples, each by the commands in its own text."""

import math
import shutil
import subprocess
import sys

import pytest

from launcher.cli.main import main
from launcher.plugin import installed_plugins
from tests.examples.commands import commands_in
from tests.jobs.runs import metrics, status
from tests.parity.harness import slow
from tests.released.samples import RELEASED
from tests.training.test_tracking import offline  # noqa: F401

EXAMPLES = RELEASED / "examples"


def run_commands(path, folder, monkeypatch, *more, count=None):
    """Run them in a copy of the example's folder."""
    copy = shutil.copytree(EXAMPLES / path.partition("/")[0], folder / "example")
    monkeypatch.chdir(copy)
    for words in commands_in(EXAMPLES / path)[:count]:
        on_cpus = [] if words[0] == "export" else ["cluster.device=cpu"]
        assert main([*words, *on_cpus, *more]) == 0, words
    runs = [file.parent for file in copy.rglob("status.json")]
    assert runs
    for run in runs:
        assert status(run)["state"] == "done"
        assert metrics(run) and all(math.isfinite(step["loss"]) for step in metrics(run))


@pytest.fixture(autouse=True)
def _forget_the_examples_modules():
    """Today's examples have modules of the same names, and neither may stand in for the other."""
    names = {path.stem for path in EXAMPLES.glob("*/*.py")}
    others = {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
    yield
    for name in names:
        sys.modules.pop(name, None)
    sys.modules.update(others)


QUICK = [
    "mixture/mixed.yaml",
    "own_callback/target_loss.py",
    "own_loop/train.py",
    "own_model/vision.py",
    "own_optimizer/lion.py",
]
OTHERS = [
    "any_hf_model/neox.yaml",
    "evaluation/experiment.yaml",
    "freezing/top_layers.yaml",
    "own_config/conf/model/deep.yaml",
    "own_data/sums.py",
    "packing/packed.yaml",
    "weights_and_biases/tracked.yaml",
]


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("path", [*QUICK, *map(slow, OTHERS)])
def test_the_first_command_trains(path, tmp_path, monkeypatch):
    run_commands(path, tmp_path, monkeypatch, count=1)


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("path", ["own_loop/train.py", "own_optimizer/lion.py", "lora/lora.yaml"])
def test_the_later_commands_sweep_verify_and_export(path, tmp_path, monkeypatch):
    run_commands(path, tmp_path, monkeypatch)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    source = shutil.copytree(EXAMPLES / "own_plugin", tmp_path / "source")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True, timeout=200)
    monkeypatch.syspath_prepend(tmp_path / "site")
    installed_plugins.cache_clear()
    yield source
    installed_plugins.cache_clear()


def test_the_plugin_installs_and_trains(plugin, tmp_path, monkeypatch):
    run_commands("own_plugin/tiled_mlp.py", tmp_path, monkeypatch, "train.steps=2")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_plugins_own_tests_pass(plugin, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    subprocess.run([sys.executable, "-m", "pytest", "test_tiled_mlp.py"], cwd=plugin, check=True, timeout=720)
