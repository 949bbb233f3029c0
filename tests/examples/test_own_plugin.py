import shutil
import subprocess
import sys

import pytest

from launcher.cli.main import main
from launcher.plugin import installed_plugins
from launcher.testing import assert_parity
from tests.examples.commands import EXAMPLES, install, launch

SMALL = ("data.seq_len=20", "cluster.device=cpu")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install("own_plugin", tmp_path_factory.mktemp("plugin"))


@pytest.fixture
def installed(site, tmp_path, monkeypatch):
    copy = shutil.copytree(site, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.syspath_prepend(copy)
    installed_plugins.cache_clear()
    yield copy
    installed_plugins.cache_clear()
    sys.modules.pop("tiled_mlp", None)


def test_it_matches_one_process_beside_a_built_in_plugin(installed):
    assert_parity("plugins.tiled_mlp.tiles=3", "parallel.mp=2", *SMALL, plugin="tiled_mlp", steps=1)


def test_a_fault_in_it_is_found_and_placed(installed):
    module = installed / "tiled_mlp.py"
    module.write_text(module.read_text().replace("in hidden.chunk(tiles, dim=1)", "in hidden.chunk(tiles, 1)[::-1]"))
    with pytest.raises(AssertionError, match=r"layers\.0\.mlp"):
        assert_parity("plugins.tiled_mlp.tiles=3", *SMALL, plugin="tiled_mlp", steps=1)


def test_a_check_that_it_took_no_part_in_fails(installed):
    with pytest.raises(AssertionError, match="not wanted"):
        assert_parity(*SMALL, plugin="tiled_mlp", steps=1)


def test_its_refusals_reach_the_user(installed, tmp_path, capsys):
    assert main(["plugins.tiled_mlp.tiles=0", f"run.dir={tmp_path / 'run'}"]) == 2
    assert "plugins.tiled_mlp.tiles: cannot be 0" in capsys.readouterr().err


def test_without_it_its_settings_are_refused(tmp_path, capsys):
    assert main(["plugins.tiled_mlp.tiles=2", f"run.dir={tmp_path / 'run'}"]) == 2
    assert "plugins.tiled_mlp: no plugin of that name is installed" in capsys.readouterr().err
    with pytest.raises(AssertionError, match="no plugin named tiled_mlp"):
        assert_parity(plugin="tiled_mlp")


@pytest.mark.slow
@pytest.mark.timeout(900)  # It starts a second pytest, which imports everything anew.
def test_its_own_command_and_tests_pass(installed, tmp_path, monkeypatch):
    steps = launch(monkeypatch, "own_plugin/tiled_mlp.py", tmp_path / "run", "train.steps=5")
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.5
    monkeypatch.setenv("PYTHONPATH", str(installed))
    shutil.copy(EXAMPLES / "own_plugin/test_tiled_mlp.py", tmp_path)
    subprocess.run([sys.executable, "-m", "pytest", "test_tiled_mlp.py"], cwd=tmp_path, check=True, timeout=720)
