"""Which device and backend the ranks use, and how many ranks the devices here make."""

import numpy as np
import torch
import torch.distributed as dist

from launcher.config.schema import Config
from launcher.config.schema.cluster import ClusterConfig
from launcher.errors import Problem, RequestError
from launcher.topology import requested_ranks, resolve_degrees
from launcher.topology.nodes import fills_devices


def device_type(cluster: ClusterConfig) -> str:
    """`cuda` or `cpu`. Unlike `torch.cuda.is_available`, counting GPUs leaves CUDA usable after a fork."""
    if cluster.device == "cpu":
        return "cpu"
    if torch.cuda.device_count():
        return "cuda"
    if cluster.device == "cuda" or cluster.backend == "nccl":
        key, value = ("device", "cuda") if cluster.device == "cuda" else ("backend", "nccl")
        why = "none is visible" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
        fix = "run on a node with GPUs, or use cluster.device=cpu cluster.backend=gloo"
        raise RequestError(Problem(f"cluster.{key}", f"{value} needs a GPU, and {why}", fix))
    return "cpu"


def backend_name(cluster: ClusterConfig) -> str:
    """`nccl` or `gloo`."""
    if device_type(cluster) == "cpu" or cluster.backend == "gloo":
        return "gloo"
    if not dist.is_nccl_available():
        cause = f"torch {torch.__version__} is built without NCCL"
        raise RequestError(
            Problem("cluster.backend", cause, "install a CUDA build of torch, or use cluster.backend=gloo")
        )
    return "nccl"


def count_ranks(config: Config) -> int | None:
    """The world size that this node's devices dictate, or None for as many ranks as the degrees need."""
    cluster = config.cluster
    per_node = None if cluster.ranks_per_node == "auto" else int(cluster.ranks_per_node)
    if device_type(cluster) == "cpu":
        return requested_ranks(config)
    gpus = torch.cuda.device_count()
    needed = resolve_degrees(config.parallel).world
    wanted = per_node or -(-needed // cluster.nodes)
    if wanted > gpus and backend_name(cluster) == "nccl":
        raise RequestError(_too_few_gpus(wanted, gpus, "cluster.ranks_per_node" if per_node else "parallel"))
    if per_node:
        return per_node * cluster.nodes
    return gpus * cluster.nodes if fills_devices(config) and wanted <= gpus else requested_ranks(config)


def claim_device(cluster: ClusterConfig, local_rank: int) -> torch.device:
    """Make the rank's device the current one."""
    if device_type(cluster) == "cpu":
        return torch.device("cpu")
    # Wraps round where gloo ranks share GPUs, and where Slurm shows each task only its own.
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy from pinned memory, which does not make the host wait for the device as any other would."""
    tensor = torch.from_numpy(np.asarray(array, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def forbid_tf32() -> None:
    """For comparisons in fp32. GPUs round a convolution's inputs to 10 bits, and in NVIDIA's images a matmul's too."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def _too_few_gpus(wanted: int, gpus: int, key: str) -> Problem:
    return Problem(
        key,
        f"{wanted} ranks on a node need {wanted} GPUs under NCCL, and this one has {gpus}",
        "use fewer ranks, or cluster.device=cpu to run on CPUs, or cluster.backend=gloo to let ranks share a GPU",
    )
