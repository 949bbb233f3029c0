import json
from pathlib import Path

import pytest

from launcher.cli.main import main
from launcher.config import compose
from launcher.config.schema.planning import BenchConfig
from launcher.diagnostics.bench_results import save_profile, summarise
from launcher.hardware import find_hardware
from launcher.topology import Degrees, Topology
from tests.jobs.conftest import cluster, in_scratch_folder, slurm  # noqa: F401

QUICK = ["bench.max_bytes=4096", "bench.repeats=1", "cluster.device=cpu"]
BUS_FACTORS = {"all_reduce": 4 / 3, "all_gather": 2 / 3, "reduce_scatter": 2 / 3, "broadcast": 1, "all_to_all": 2 / 3}


def test_it_times_each_group_misses_a_threshold_and_writes_a_profile(capfd):
    # Three ranks, which neither the batch nor the sizes divide by.
    assert main(["bench", "--json", *QUICK, "parallel.dp=3", "bench.min_gbps.dp=1e6"]) == 1
    results = json.loads(capfd.readouterr().out)
    assert list(results["groups"]) == ["dp", "world"]
    for operation, factor in (BUS_FACTORS | {"send": 1}).items():
        rows = results["groups"]["dp"]["operations"][operation]
        assert [row["bytes"] for row in rows] == [1020, 4092]
        assert rows[-1]["bus_gbps"] == pytest.approx(factor * 4092 / rows[-1]["microseconds"] / 1000)
    assert len(results["missed"]) == 6 and all(line.startswith("dp ") for line in results["missed"])
    hardware = find_hardware(compose(["--config-dir", str(Path(results["profile"]).parents[1]), "hardware=measured"]))
    assert hardware.matmul_tflops * hardware.share(3) == pytest.approx(results["rates"]["matmul_tflops"], rel=1e-3)
    assert hardware.intra_node_gbps == find_hardware(compose(QUICK)).intra_node_gbps  # 4 KiB show no bandwidth.


def test_one_rank_does_not_pass_a_default_threshold(capfd):
    assert main(["bench", "--json", *QUICK, "parallel.dp=1", "bench.min_gbps.default=200"]) == 1
    assert "no collective" in json.loads(capfd.readouterr().out)["missed"][0]


def test_a_sweep_refuses_the_flag_that_it_would_not_use(capsys):
    assert main(["bench", "-m", "--sizes", "parallel.dp=2,3"]) == 2
    assert "--json" in capsys.readouterr().err


def test_a_training_runs_folder_is_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    assert main(["bench", f"run.dir={tmp_path}"]) == 2
    assert not (tmp_path / "config.yaml").exists()


def test_a_threshold_without_its_group_is_shown_how_to_name_one(capsys):
    assert main(["bench", "bench.min_gbps=200"]) == 2
    assert "bench.min_gbps.NAME=NUMBER" in capsys.readouterr().err


def test_a_flag_that_promises_to_run_nothing_starts_no_ranks(tmp_path):
    assert main(["bench", "--cfg", "job", f"run.dir={tmp_path / 'run'}"]) == 2
    assert not (tmp_path / "run").exists()


def timings(slow_matmul=(), slow_link=()):
    rates = {"memory_gbps": 2000, "op_microseconds": 5}
    return [
        {
            "host": f"n{rank // 4}",
            "rates": rates | {"matmul_tflops": 300 if rank in slow_matmul else 600},
            "seconds": {
                ("mp", "all_reduce", 10**9): 0.03 if rank in slow_link else 0.01,
                ("dp", "all_reduce", 10**9): 0.1,
            },
        }
        for rank in range(8)
    ]


def test_slow_ranks_and_groups_are_named():
    topology = Topology(Degrees(dp=2, mp=4))
    assert summarise(timings(), BenchConfig(), topology, 4)["slow"] == []
    rank, group = summarise(timings([5], range(4)), BenchConfig(), topology, 4)["slow"]
    assert "rank 5 (dp=1 mp=1) on n1 takes 2.0x" in rank
    assert "mp group [0, 1, 2, 3] on n0 takes 3.0x" in group


def test_the_profile_tells_the_links_apart(tmp_path):
    results = summarise(timings(), BenchConfig(), Topology(Degrees(dp=2, mp=4)), 4)
    save_profile(results, find_hardware(compose(["hardware=h100"])), 4, tmp_path)
    hardware = compose(["--config-dir", str(tmp_path / "presets"), "hardware=measured"]).hardware
    assert (hardware.intra_node_gbps, hardware.inter_node_gbps, hardware.matmul_tflops) == (150, 10, 600)
    assert hardware.peak_tflops == 989
    assert hardware.intra_node_microseconds == 20  # As assumed: a gigabyte's time is no latency.


def test_a_threshold_that_nothing_is_held_to_does_not_pass():
    assert not summarise(timings(), BenchConfig(min_gbps={"pp": 1}), Topology(Degrees(dp=2, mp=4)), 4)["ok"]
    assert main(["bench", "bench.min_gbps.tp=1"]) == 2


@pytest.mark.slow
def test_a_sweep_is_one_table(capfd):
    assert main(["bench", "-m", *QUICK, "parallel.mp=2", "nccl.mp.nchannels=2,4"]) == 0
    rows = [line.split()[:2] for line in capfd.readouterr().out.splitlines() if line.startswith("mp ")]
    assert rows == [["mp", "nccl.mp.nchannels=2"], ["mp", "nccl.mp.nchannels=4"]]


@pytest.mark.slow
@pytest.mark.usefixtures("slurm")
def test_two_nodes_on_slurm(capfd):
    assert main(["bench", "--json", *QUICK, "cluster=slurm", "cluster.nodes=2", "parallel.dp=2"]) == 0
    assert json.loads(capfd.readouterr().out)["groups"]["dp"]["link"] == "inter_node"
