import json
import resource
import sys

import pytest
import torch

from launcher.cli.main import main
from launcher.config import compose
from launcher.diagnostics.doctor import environment_findings
from launcher.hardware import find_hardware

TOPICS = ["versions", "devices", "nccl", "interfaces", "shared memory", "limits", "slurm", "deepspeed", "environment"]


def doctor(capsys, *words):
    status = main(["doctor", "--json", *words])
    document = json.loads(capsys.readouterr().out)
    assert status == (not document["ok"])
    assert list(dict.fromkeys(finding["topic"] for finding in document["findings"])) == TOPICS
    assert all(finding["fix"] for finding in document["findings"] if finding["status"] != "ok")
    return {(one["topic"], one["status"]): one["text"] for one in document["findings"]}


def test_the_test_machine_has_no_error(capsys):
    assert not [key for key in doctor(capsys) if key[1] == "error"]


def test_what_is_missing_is_an_error_only_if_the_run_needs_it(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert ("slurm", "ok") in doctor(capsys)
    assert "sbatch" in doctor(capsys, "cluster=slurm")["slurm", "error"]


def test_gpus_that_torch_cannot_see(capsys, monkeypatch, nvidia_smi):
    nvidia_smi("NVIDIA H200, 143771")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "2 GPUs" in doctor(capsys)["devices", "warning"]
    assert "2 GPUs" in doctor(capsys, "cluster.device=cuda")["devices", "error"]


@pytest.mark.parametrize(
    ("name", "peak"), [("NVIDIA A100-SXM4-40GB", 312), ("NVIDIA H100 PCIe", None), ("NVIDIA RTX A1000", None)]
)
def test_the_peak_is_known_only_for_the_presets_cards(name, peak, monkeypatch, nvidia_smi):
    nvidia_smi(f"{name}, 40960")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    hardware = find_hardware(compose([]))
    assert (hardware.peak_tflops, hardware.memory_gib, hardware.devices_per_node) == (peak, 40, 2)


@pytest.mark.parametrize(
    ("name", "value", "wrong"),
    [("GLOO_SOCKET_IFNAME", "nope0", True), ("NCCL_SOCKET_IFNAME", "=l", True), ("NCCL_SOCKET_IFNAME", "^nope", False)],
)
def test_interfaces_that_are_not_there(name, value, wrong, capsys, monkeypatch):
    monkeypatch.setenv(name, value)
    assert (name in doctor(capsys, "cluster.nodes=2").get(("interfaces", "error"), "")) == wrong
    on_one_node = doctor(capsys)
    assert ("interfaces", "error") not in on_one_node and (("interfaces", "warning") in on_one_node) == wrong


def test_too_few_gpus_and_no_nccl_are_errors_until_their_fix_is_taken(capsys, monkeypatch, nvidia_smi):
    nvidia_smi("NVIDIA H200, 143771")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    assert ("nccl", "error") in doctor(capsys)
    assert not [key for key in doctor(capsys, "cluster.backend=gloo", "parallel.mp=8") if key[1] == "error"]
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 29, 7))
    assert "need 8 GPUs" in doctor(capsys, "parallel.mp=8")["devices", "error"]


def test_a_checkout_that_was_never_installed_is_examined_too(capsys, monkeypatch):
    monkeypatch.setattr("launcher.diagnostics.doctor._PACKAGE", "not-installed-here")
    monkeypatch.setattr("launcher.plugin.entry_points", lambda group: [])
    assert ("versions", "error") not in doctor(capsys)
    monkeypatch.setattr("launcher.diagnostics.doctor._version", lambda name: "0.1")
    assert "is 0.1, and" in doctor(capsys)["versions", "error"]


@pytest.mark.parametrize(("hard", "status"), [(1000, "warning"), (65536, "ok")])
def test_only_a_file_limit_that_a_launch_cannot_raise_is_too_low(hard, status, capsys, monkeypatch):
    real = resource.getrlimit
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: (1000, hard) if kind == resource.RLIMIT_NOFILE else real(kind)
    )
    assert "open files" in doctor(capsys)["limits", status]


def test_variables_that_override_the_config():
    (finding,) = environment_findings({"NCCL_MAX_NCHANNELS": "4", "NCCL_P2P_DISABLE": "0", "RANK": "0"})
    assert "NCCL_MAX_NCHANNELS=4 overrides nchannels" in finding.text and "unset NCCL_MAX_NCHANNELS" in finding.fix


def test_variables_that_add_to_a_slurm_job(capsys, monkeypatch):
    monkeypatch.setenv("SBATCH_TIMELIMIT", "10")
    assert "--time=10" in doctor(capsys)["slurm", "warning"]


def test_a_package_that_does_not_load_is_a_finding(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "launcher.diagnostics.doctor")
    monkeypatch.setitem(sys.modules, "psutil", None)
    assert main(["doctor"]) == 1
    said = capsys.readouterr().out
    assert "psutil" in said and "fix: install it again" in said
