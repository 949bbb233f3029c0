from dataclasses import dataclass, field
from typing import Any

from launcher.config.schema.fields import number, one_of


@dataclass
class ClusterConfig:
    """Where the ranks run."""

    name: str = one_of("local", "slurm")
    """Set by `cluster=local|slurm`."""
    nodes: int = number(1, least=1)
    """Nodes of the run. Inside a Slurm allocation the default is all of its nodes."""
    min_nodes: int | None = number(None, least=1)
    """Go on with as few nodes as this when some are lost. Default: all of `nodes` are needed."""
    ranks_per_node: int | str = number("auto", least=1)
    """`auto`: one a GPU, or on CPUs as many as the degrees need."""
    device: str = one_of("auto", "cuda", "cpu")
    """`auto`: CUDA where there are GPUs."""
    backend: str = one_of("auto", "nccl", "gloo")
    """`auto`: NCCL on GPUs; on CPUs gloo, and shared memory on one host. With `gloo`, ranks may share a GPU."""
    rendezvous: str | None = None
    """`HOST:PORT` of the first node, for several nodes without a scheduler. Run the same command on each."""
    timeout: float = number(600.0, above=0)
    """Seconds that a collective may wait for its other ranks."""
    startup_timeout: float = number(1800.0, above=0)
    """Seconds for the nodes to arrive, to load the model, for the first step, and for the last save, each."""
    node_timeout: float = number(30.0, above=0)
    """Seconds of silence after which a node counts as lost."""
    grace: float = number(120.0, least=0)
    """Seconds to finish the step and save after a stop signal. Slurm warns this long before its time limit."""
    max_restarts: int = number(3, least=0)
    """How often a run whose rank died is started again from its last checkpoint."""
    time: str | None = None
    """Slurm's time limit, such as `12:00:00`. A bare number is minutes."""
    partition: str | None = None
    """Slurm's partition."""
    account: str | None = None
    """Slurm's account."""
    qos: str | None = None
    """Slurm's quality of service."""
    constraint: str | None = None
    """Features that Slurm's nodes must have."""
    gpus_per_node: int | None = number(None, least=0)
    """GPUs to ask Slurm for on each node."""
    cpus_per_node: int | None = number(None, least=1)
    """CPUs to ask Slurm for on each node. Default: eight a GPU, or as few as two if it must; else one a rank."""
    mem: str | None = None
    """Host memory to ask Slurm for on each node, such as `480G`. Default: twice what the run is likely to need."""
    setup: list[str] = field(default_factory=list)
    """Shell lines that the batch script runs first, such as `module load cuda`."""
    sbatch: dict[str, Any] = field(default_factory=dict)
    """Any other sbatch option, such as `cluster.sbatch.mail-type=END`. `true` is a bare flag."""
    srun: dict[str, Any] = field(default_factory=dict)
    """Options of the Slurm step that runs the ranks, such as `cluster.srun.container-image=IMAGE`."""
    python: str | None = None
    """The interpreter on Slurm's compute nodes, or a command that ends in it. Default: the one that runs `launch`."""
    array_parallelism: int | None = number(None, least=1)
    """How many points of a sweep Slurm may run at once. Default: all."""
    wait: bool = False
    """Follow the Slurm job and exit with its status."""
    dry_run: bool = False
    """Print the batch script and submit nothing."""
    rotate: int = number(0, least=0)
    """Move each rank so many GPUs along, and under Slurm so many nodes, to see whether a fault follows the hardware."""


@dataclass
class RunConfig:
    """Where the output goes."""

    dir: str | None = None
    """The run folder. Default: Hydra's new output folder for the job."""
    force: bool = False
    """Start a run that needs over a quarter more memory than a rank has, or more host memory than its job has."""
    sweep_metric: str = one_of("final_loss", "val_loss", "best_val_loss")
    """The field of a sweep's table that a sweeper minimises."""
