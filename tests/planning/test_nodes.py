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
from tests.planning.test_doctor import doctor

QUEUED = "cluster=slurm cluster.dry_run=true"
# Its weights, gradients and AdamW's state take 60 MiB.
MODEL = "model.config.intermediate_size=5000 data.seq_len=8"


def hardware(words):
    config = compose(words.split())
    return hardware_of(find_site(config), config)


def launch_of(words, folder):
    return prepare_launch(Request(compose([*words.split(), f"run.dir={folder}"])))[1]


def allocate(monkeypatch, nodes):
    """The shell that `salloc` opens on a login node, for nodes of two GPUs."""
    for name, value in {
        "JOB_ID": 1,
        "JOB_NODELIST": f"n[1-{nodes}]",
        "JOB_NUM_NODES": nodes,
        "GPUS_PER_NODE": 2,
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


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


def test_a_job_gets_no_more_ranks_than_the_gpus_of_its_gres(tmp_path):
    words = f"{QUEUED} cluster.sbatch.gres=gpu:2 train.global_batch=8 data.seq_len=8"
    assert launch_of(f"{words} parallel=auto parallel.dp=1", tmp_path).ranks_per_node == 2
    with pytest.raises(RequestError, match="4 ranks on a node need as many GPUs"):
        launch_of(f"{words} parallel.dp=4", tmp_path)


@pytest.mark.parametrize("command", ["topology", "plan", "tune"])
def test_sallocs_shell_plans_for_the_allocation_and_not_for_its_own_card(command, monkeypatch, nvidia_smi, capfd):
    nvidia_smi("Tesla T4, 15360")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    allocate(monkeypatch, nodes=2)
    assert main([command, "--json", "data.seq_len=8", "train.global_batch=4", "tune.top=1"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert found["world"] == 4 and "T4" not in str(found)


def test_a_step_in_a_container_has_the_cards_of_the_node_that_starts_it(monkeypatch, nvidia_smi):
    nvidia_smi("Tesla T4, 15360")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    allocate(monkeypatch, nodes=1)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    assert hardware("cluster.python=python3").memory_gib == 15


def test_doctor_examines_the_run_on_the_whole_allocation(monkeypatch, nvidia_smi, capsys):
    nvidia_smi("NVIDIA H200, 143771")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 29, 7))
    allocate(monkeypatch, nodes=2)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "nope0")
    found = doctor(capsys, "parallel.mp=2", "parallel.pp=2")
    assert ("devices", "error") not in found and ("interfaces", "error") in found
    for name, value in {"STEP_ID": 0, "PROCID": 1, "STEP_NUM_TASKS": 2, "LOCALID": 0, "STEP_NUM_NODES": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert ("interfaces", "error") in doctor(capsys)


@pytest.mark.parametrize("more", ["", "cluster.sbatch.gres=gpu:4"])
def test_the_drawn_grid_is_the_queued_one(more, capfd, tmp_path):
    words = f"{QUEUED} hardware=h100 cluster.nodes=2 train.global_batch=8 {more}"
    assert main(["topology", "--json", *words.split()]) == 0
    assert json.loads(capfd.readouterr().out)["ranks_per_node"] == launch_of(words, tmp_path).ranks_per_node


@pytest.mark.usefixtures("small_login_node")
@pytest.mark.parametrize("more", ["", "hardware=h100", "cluster.device=cuda", "parallel.dp=2"])
def test_a_run_from_sallocs_shell_is_not_held_against_the_login_node(more, monkeypatch, tmp_path):
    allocate(monkeypatch, nodes=1)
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


def test_a_cpu_job_that_lacks_memory_is_told_to_ask_for_more(tmp_path):
    with pytest.raises(RequestError, match=r"cluster\.mem: the job asks for 20"):
        launch_of(f"{QUEUED} {MODEL} cluster.mem=20M", tmp_path)


@pytest.mark.parametrize(("backend", "share"), [("auto", 1), ("gloo", 1 / 8)])
def test_a_task_that_sees_one_gpu_has_all_of_it_under_nccl(backend, share, monkeypatch, nvidia_smi):
    nvidia_smi("NVIDIA H100 80GB HBM3, 81559")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert find_hardware(compose([f"cluster.backend={backend}"]), ranks_per_node=8).share(8) == share


def test_a_displays_card_is_not_the_one_that_is_planned_for(monkeypatch, nvidia_smi):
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
