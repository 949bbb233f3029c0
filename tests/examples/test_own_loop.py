import json

import pytest

from launcher.cli.main import main
from tests.examples.commands import EXAMPLES, commands_in, launch
from tests.jobs.conftest import cluster, in_scratch_folder, slurm  # noqa: F401
from tests.jobs.runs import metrics

SCRIPT = "own_loop/train.py"


def test_it_learns_in_a_sweep_of_its_own_setting(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(EXAMPLES / "own_loop")
    assert main([*commands_in(SCRIPT)[1], f"hydra.sweep.dir={tmp_path}", "cluster.device=cpu"]) == 0
    narrow, wide = json.loads((tmp_path / "sweep.json").read_text())
    assert narrow["final_loss"] != wide["final_loss"]
    assert max(narrow["final_loss"], wide["final_loss"]) < metrics(tmp_path / "0")[0]["loss"] / 2
    assert capsys.readouterr().err.count("held-out loss") == 2


@pytest.mark.slow
@pytest.mark.usefixtures("slurm")
def test_it_gives_the_same_losses_on_two_slurm_nodes(monkeypatch, tmp_path):
    here = launch(monkeypatch, SCRIPT, tmp_path / "here")
    queue = ["cluster=slurm", "cluster.nodes=2", "cluster.wait=true", "parallel.mp=1", "parallel.sharding=2"]
    there = launch(monkeypatch, SCRIPT, tmp_path / "there", *queue)
    assert [step["loss"] for step in there] == pytest.approx([step["loss"] for step in here], rel=1e-3)
    assert [step["zeros"] for step in there] == [step["zeros"] for step in here]
