from dataclasses import dataclass

from launcher.config.schema.fields import number, one_of


@dataclass
class ClusterConfig:
    """Where the ranks run."""

    name: str = one_of("local", "slurm")
    """Set by `cluster=local|slurm`."""
    nodes: int = number(1, least=1)
    """Nodes of the run."""
    ranks_per_node: int | str = number("auto", least=1)
    """`auto`: one a GPU, or on CPUs as many as the degrees need."""
    device: str = one_of("auto", "cuda", "cpu")
    """`auto`: CUDA where there are GPUs."""
    backend: str = one_of("auto", "nccl", "gloo")
    """`auto`: NCCL on GPUs, gloo on CPUs. With gloo, ranks may share a GPU."""
    timeout: float = number(600.0, above=0)
    """Seconds that a collective may wait for its other ranks."""
    max_restarts: int = number(3, least=0)
    """How often a run whose rank died is started again from its last checkpoint."""
    time: str | None = None
    """Slurm's time limit, such as `12:00:00`."""
    partition: str | None = None
    """Slurm's partition."""
    account: str | None = None
    """Slurm's account."""
    gpus_per_node: int | None = number(None, least=0)
    """GPUs to ask Slurm for on each node."""
    wait: bool = False
    """Follow the Slurm job and exit with its status."""
    dry_run: bool = False
    """Print the batch script and submit nothing."""


@dataclass
class RunConfig:
    """Where the output goes."""

    dir: str | None = None
    """The run folder. Default: Hydra's new output folder for the job."""
