"""Which hardware a run is held against, where this machine is not the run's."""

import json

import pytest
import torch

from launcher.cli.main import main
from launcher.cluster.sites import find_site
from launcher.config import compose
from launcher.errors import RequestError
from launcher.hardware import find_hardware
from launcher.start.nodes import hardware_of
from launcher.start.request import Request
from launcher.start.start import prepare_launch
from tests.planning.test_doctor import nvidia_smi  # noqa: F401

QUEUED = "cluster=slurm cluster.dry_run=true"
# Its weights, gradients and AdamW's state take 60 MiB.
MODEL = "model.config.intermediate_size=5000 data.seq_len=8"


def hardware(words):
    config = compose(words.split())
    return hardware_of(find_site(config), config)


def launch_of(words, folder):
    return prepare_launch(Request(compose([*words.split(), f"run.dir={folder}"])))[1]


@pytest.fixture
def small_login_node(monkeypatch):
    monkeypatch.setattr("launcher.hardware.host_memory", lambda: 2**20)


def test_gpus_that_are_asked_for_by_gres_are_planned_and_searched_for(capfd):
    words = f"{QUEUED} cluster.sbatch.gres=gpu:h100:2 train.global_batch=2 data.seq_len=8 tune.top=1".split()
    assert main(["plan", "--json", *words]) == 0
    plan = json.loads(capfd.readouterr().out)
    assert (plan["world"], plan["hardware"]["device"]) == (2, "cuda")
    assert main(["tune", "--json", *words]) == 0
    found = json.loads(capfd.readouterr().out)
    assert (found["world"], found["hardware"]) == (2, "h100 (assumed)")
    assert hardware(f"{' '.join(words)} parallel.dp=2").device == "cuda"


@pytest.mark.usefixtures("small_login_node")
@pytest.mark.parametrize("more", ["", "hardware=h100", "cluster.device=cuda", "parallel.dp=2"])
def test_a_run_from_sallocs_shell_is_not_held_against_the_login_node(more, monkeypatch, tmp_path):
    for name, value in {"JOB_ID": "1", "JOB_NODELIST": "n1", "JOB_NUM_NODES": "1", "GPUS_PER_NODE": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert launch_of(f"{MODEL} {more}", tmp_path).ranks_per_node == 2
    with pytest.raises(RequestError, match="does not fit"):
        launch_of(f"{MODEL} {more} hardware.memory_gib=0.01 hardware.reserved_gib=0", tmp_path)


@pytest.mark.usefixtures("small_login_node")
def test_a_cpu_job_has_the_cores_and_the_memory_that_it_asks_for(tmp_path):
    asked = hardware(f"{QUEUED} cluster.mem=480G cluster.cpus_per_node=16")
    assert (asked.device, asked.devices_per_node, asked.memory_gib) == ("cpu", 16, 480)
    assert hardware(f"{QUEUED} cluster.mem=480G hardware.memory_gib=7").memory_gib == 7
    for more in ("", "cluster.mem=480G"):
        assert launch_of(f"{QUEUED} {MODEL} {more}", tmp_path).ranks_per_node == 1


@pytest.mark.parametrize(("backend", "share"), [("auto", 1), ("gloo", 1 / 8)])
def test_a_task_that_sees_one_gpu_has_all_of_it_under_nccl(backend, share, monkeypatch, nvidia_smi):  # noqa: F811
    nvidia_smi("NVIDIA H100 80GB HBM3, 81559")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert find_hardware(compose([f"cluster.backend={backend}"]), ranks_per_node=8).share(8) == share


def test_a_displays_card_is_not_the_one_that_is_planned_for(monkeypatch, nvidia_smi):  # noqa: F811
    nvidia_smi("NVIDIA T400, 2048\nNVIDIA A100-SXM4-40GB, 40960")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert find_hardware(compose([])).memory_gib == 40


@pytest.mark.parametrize("more", ["", "parallel.dp=1", "cluster.ranks_per_node=4"])
def test_the_drawn_grid_is_the_planned_one(more, capfd):
    words, grids = f"hardware=h100 cluster.nodes=2 parallel.mp=2 {more}".split(), []
    for command in ("topology", "plan"):
        assert main([command, "--json", *words]) == 0
        found = json.loads(capfd.readouterr().out)
        grids.append((found["degrees"], found["ranks_per_node"]))
    assert grids[0] == grids[1]
