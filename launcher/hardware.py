"""The hardware profile with every figure filled in: from a preset, or from what this machine shows."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import psutil
import torch
import yaml

from launcher.config import Config

GIB = 2**30

# A core of a recent server, and gloo over loopback. The runtime is a tiny model's peak, less its tensors.
_CPU: dict[str, Any] = {
    "name": "this machine's CPUs",
    "device": "cpu",
    "reserved_gib": 0,
    "runtime_mib": 342,
    "matmul_tflops": 0.08,
    "attention_tflops": 0.04,
    "memory_gbps": 10,
    "op_microseconds": 10,
    "intra_node_gbps": 1,
    "intra_node_microseconds": 300,
    "inter_node_gbps": 1,
    "inter_node_microseconds": 500,
    "host_gbps": 10,
}
# The PCIe and NVL cards have other peaks than the presets' SXM ones.
_PRESET_OF = {"A100": "a100", "H100 80GB HBM3": "h100", "H200": "h200", "GH200": "h200"}
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    """The keys of the `hardware` section."""

    name: str
    device: str
    devices_per_node: int
    memory_gib: float
    reserved_gib: float
    runtime_mib: float
    matmul_tflops: float
    attention_tflops: float
    memory_gbps: float
    op_microseconds: float
    intra_node_gbps: float
    intra_node_microseconds: float
    inter_node_gbps: float
    inter_node_microseconds: float
    host_gbps: float
    peak_tflops: float | None = None
    fp32_tflops: float | None = None

    def share(self, ranks_per_node: int) -> float:
        """The devices that a rank computes on: a GPU or a part of one, or some cores."""
        each = self.devices_per_node / ranks_per_node
        return min(each, 1.0) if self.device == "cuda" or each < 1 else float(int(each))

    def capacity(self, ranks_per_node: int) -> int:
        """The bytes that a rank's peak may reach."""
        usable = max(0.0, self.memory_gib - self.reserved_gib) * GIB
        return int(usable * (self.share(ranks_per_node) if self.device == "cuda" else 1 / ranks_per_node))

    def peak_flops(self, dtype: torch.dtype, ranks_per_node: int) -> float | None:
        """A rank's peak, where it is known."""
        peak = self.fp32_tflops if dtype == torch.float32 else self.peak_tflops
        return peak and peak * 1e12 * self.share(ranks_per_node)


def find_hardware(config: Config, device: torch.device | None = None, ranks_per_node: int = 1) -> Hardware:
    """The config's profile over this machine's. A rank passes its `device`; other callers leave CUDA alone."""
    given = {key: value for key, value in vars(config.hardware).items() if value not in (None, "auto")}
    cluster = config.cluster
    kind = device.type if device else given.get("device", cluster.device)
    if kind == "auto":
        kind = "cuda" if cluster.gpus_per_node or cluster.backend == "nccl" or torch.cuda.device_count() else "cpu"
    if given.get("device", kind) != kind:  # A profile of GPUs says nothing of a rank that runs on a CPU.
        given = {}
    if kind == "cpu":
        here: dict[str, Any] = {"devices_per_node": count_cores(), "memory_gib": host_memory() / GIB}
        return Hardware(**_CPU | here | given)
    elsewhere = cluster.name != "local" and device is None
    hardware = Hardware(**_gpu_profile(None if elsewhere else _gpu_here(device)) | given)
    if cluster.backend == "gloo":
        return hardware
    # Under NCCL each rank has a GPU, though Slurm may show a task only its own.
    return replace(hardware, devices_per_node=max(hardware.devices_per_node, ranks_per_node))


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_memory() -> int:
    """This machine's memory, or the container's limit."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def list_gpus() -> list[tuple[str, int]]:
    """The name and the bytes of each GPU. Asking torch would leave a CUDA context on the first."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout.splitlines()
        return [(name, int(mib) * 2**20) for name, mib in (line.rsplit(",", 1) for line in lines)]
    return []


def _gpu_here(device: torch.device | None) -> tuple[str, int] | None:
    if device:
        properties = torch.cuda.get_device_properties(device)
        return properties.name, properties.total_memory
    # nvidia-smi also lists hidden cards and a display's, in an order that is not CUDA's.
    return max(list_gpus(), key=lambda gpu: gpu[1], default=None) if torch.cuda.device_count() else None


def _gpu_profile(gpu: tuple[str, int] | None) -> dict[str, Any]:
    if gpu is None:
        return _preset("h100") | {"name": "h100 (assumed)"}
    name, memory = gpu
    found = {"name": name, "memory_gib": memory / GIB, "devices_per_node": torch.cuda.device_count()}
    found["reserved_gib"] = 1 + 0.0375 * memory / GIB
    for words, preset in _PRESET_OF.items():
        if re.search(rf"\b{words}\b", name) and "NVL" not in name:
            return _preset(preset) | found
    return _preset("a100") | found | {"name": f"{name} (at an A100's speeds)", "peak_tflops": None, "fp32_tflops": None}


def _preset(name: str) -> dict[str, Any]:
    return yaml.safe_load((files("launcher.conf") / "hardware" / f"{name}.yaml").read_text())
