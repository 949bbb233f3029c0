import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import launcher
from launcher.cli.main import main
from launcher.errors import RunError
from tests.api.scripts import launch, results


def look_round():
    seen = []
    for degrees in ({}, {"sharding": 4, "cp": 2}):
        with launcher.connect(groups=["pp_mp"], **degrees) as run:
            rows = run.my_slice({"x": torch.arange(8.0)})["x"]
            part = distribute_tensor(torch.arange(4), run.mesh["mp"], [Shard(0)])
            seen.append(
                {
                    "rows": rows.tolist(),
                    "reduced": [run.reduce(rows.sum(), op).item() for op in ("sum", "mean", "max", "min")],
                    "groups": [dist.get_process_group_ranks(run.group(kind)) for kind in ("dp", "mp", "pp_mp")],
                    "mesh": [run.mesh[axis].mesh.tolist() for axis in ("dp", "mp")],
                    "dtensor": (part.to_local().tolist(), part.full_tensor().tolist()),
                }
            )
        assert not dist.is_initialized()
    return seen


def test_groups_mesh_slices_and_sums_on_two_layouts_in_turn(tmp_path):
    layout = ["parallel.dp=2", "parallel.mp=2", "parallel.order=[mp,pp,sharding,sep,dp]"]
    assert launch(tmp_path, look_round, *layout) == 0
    first, second = zip(*results(tmp_path), strict=True)
    low, high = [0, 1, 2, 3], [4, 5, 6, 7]
    assert [rank["rows"] for rank in first] == [low, high, low, high]
    assert [rank["rows"] for rank in second] == [low, low, high, high]
    assert [rank["reduced"] for rank in first + second] == [[28, 14, 22, 6]] * 8
    assert (first[3]["groups"], first[3]["mesh"]) == ([[2, 3], [1, 3], [1, 3]], [[2, 3], [1, 3]])
    assert [rank["dtensor"] for rank in first] == [([0, 1], low), ([0, 1], low), ([2, 3], low), ([2, 3], low)]
    assert second[3]["groups"] == [[3], [3], [3]]


def dawdle():
    time.sleep(16)
    print(f"rank {os.environ['RANK']} woke")


@pytest.mark.slow
def test_a_script_with_no_model_has_no_deadline_and_its_first_rank_is_heard(tmp_path, capsys):
    assert launch(tmp_path, dawdle, "parallel.dp=2", "cluster.timeout=1", "cluster.startup_timeout=15") == 0
    said = capsys.readouterr().err
    assert "rank 0 woke" in said
    assert "rank 1 woke" not in said
    assert "rank 1 woke" in (tmp_path / "run/logs/rank_1.log").read_text()


@pytest.mark.parametrize(
    ("source", "status", "expected"),
    [
        (None, 2, "cannot read"),
        ("def f(:\n", 2, "line 1"),
        ("import sys\nprint('over')\nsys.exit(0)\n", 0, "over"),
        ("import sys\nsys.exit(3)\n", 1, "exited with 3"),
        ("import launcher\nwith launcher.connect(tp=2):\n    pass\n", 2, "connect(tp=2)"),
    ],
)
def test_how_a_script_ends(tmp_path, capsys, source, status, expected):
    if source:
        (tmp_path / "mine.py").write_text(source)
    assert main([f"script={tmp_path / 'mine.py'}", f"run.dir={tmp_path / 'run'}"]) == status
    assert expected in capsys.readouterr().err


def test_outside_a_launch_it_says_how_to_run():
    with pytest.raises(RunError, match="launch script="), launcher.connect():
        pass
