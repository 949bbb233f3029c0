import json
import subprocess
import sys

import pytest

from launcher.cli.main import main

TWO_NODES = ["cluster.nodes=2", "cluster.ranks_per_node=4"]


def document(capsys, *overrides):
    assert main(["topology", "--json", *overrides]) == 0
    return json.loads(capsys.readouterr().out)


def test_json_holds_the_world_the_degrees_and_the_groups(capsys):
    found = document(capsys, *TWO_NODES, "parallel.mp=2", "parallel.pp=2")
    assert (found["world"], found["degrees"]["dp"], found["warnings"]) == (8, 2, [])
    assert found["groups"]["pp"] == [[0, 2], [1, 3], [4, 6], [5, 7]]


def test_neither_model_nor_batch_is_checked(capsys):
    assert document(capsys, "model=hf", "parallel.mp=64", "parallel.dp=3", "train.global_batch=7")["world"] == 192


def test_the_grid_is_drawn_by_node(capsys):
    assert main(["topology", *TWO_NODES, "parallel.mp=4"]) == 0
    out, err = capsys.readouterr()
    words = " ".join(out.split())
    assert "node 1 rank 4 5 6 7 dp 1 1 1 1 mp 0 1 2 3" in words
    assert "dp 2 4 2 [0,4] [1,5] [2,6] [3,7] mp 4 2 1 [0,1,2,3] [4,5,6,7]" in words
    assert not err


def test_a_large_grid_is_abridged_unless_all_is_asked_for(capsys):
    for flags, drawn in (([], 3), (["--all"], 20)):
        assert main(["topology", "cluster.nodes=20", "cluster.ranks_per_node=2", *flags]) == 0
        assert capsys.readouterr().out.count("\nnode ") == drawn


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["parallel.mp=8"], "parallel.mp=4"),
        (["parallel.mp=2", "parallel.order=[mp,dp]"], "put mp last"),
        (["parallel.mp=3", "cluster.nodes=3"], "2 of 4 mp groups cross nodes"),
    ],
)
def test_an_mp_group_across_nodes_is_warned_of(overrides, said, capsys):
    assert main(["topology", "--json", *TWO_NODES, *overrides]) == 0
    out, err = capsys.readouterr()
    assert said in err
    assert said in json.loads(out)["warnings"][0]


def test_nodes_share_the_ranks_equally(capsys):
    assert document(capsys, "cluster.nodes=3", "parallel.mp=2")["degrees"]["dp"] == 3
    assert document(capsys, "cluster.nodes=3", "cluster.gpus_per_node=8")["world"] == 24
    assert main(["topology", "cluster.nodes=5", "parallel.dp=4"]) == 2
    assert "cluster.nodes=4" in capsys.readouterr().err


def test_sixteen_thousand_ranks_need_no_torch():
    script = "import sys; from launcher.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    layout = ["cluster.nodes=2048", "cluster.ranks_per_node=8", "parallel.mp=8", "parallel.pp=16"]
    command = [sys.executable, "-c", script, "topology", "--json", *layout]
    found = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)
    assert found["groups"]["mp"][-1] == list(range(16376, 16384))
