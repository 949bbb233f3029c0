"""Every config key. The string under a field is its documentation."""

from dataclasses import dataclass, field
from typing import Any

from launcher.config.schema.checkpoint import CheckpointConfig
from launcher.config.schema.cluster import ClusterConfig, RunConfig
from launcher.config.schema.data import DataConfig
from launcher.config.schema.model import LossConfig, ModelConfig
from launcher.config.schema.nccl import NCCL_GROUPS, NcclSettings
from launcher.config.schema.objective import ObjectiveConfig
from launcher.config.schema.parallel import EngineConfig, ParallelConfig
from launcher.config.schema.planning import BenchConfig, HardwareConfig, ProfileConfig, TuneConfig
from launcher.config.schema.train import EvalConfig, LrScheduleConfig, OptimConfig, TrackConfig, TrainConfig


@dataclass
class Config:
    """A whole request, with each `auto` still unresolved."""

    model: ModelConfig = field(default_factory=ModelConfig)
    """What to train."""
    data: DataConfig = field(default_factory=DataConfig)
    """What to train it on."""
    loss: LossConfig = field(default_factory=LossConfig)
    """The loss of each token or sample, under `objective=lm`."""
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    """The layout."""
    nccl: dict[str, NcclSettings] = field(default_factory=dict, metadata={"keys": NCCL_GROUPS})
    """NCCL settings of each process group."""
    engine: EngineConfig = field(default_factory=EngineConfig)
    """What holds the gradients and runs the optimizer."""
    train: TrainConfig = field(default_factory=TrainConfig)
    """Length, batch and precision of the run."""
    optim: OptimConfig = field(default_factory=OptimConfig)
    """The optimizer."""
    lr_schedule: LrScheduleConfig = field(default_factory=LrScheduleConfig)
    """How the learning rate moves."""
    eval: EvalConfig = field(default_factory=EvalConfig)
    """The loss on the validation set."""
    track: TrackConfig = field(default_factory=TrackConfig)
    """TensorBoard, Weights & Biases, and MLflow."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    """Your own callbacks, run in this order: `callbacks.NAME._target_=module.Class`, with its arguments beside it."""
    plugins: dict[str, Any] = field(default_factory=dict)
    """Settings of installed plugins, each under the name of its entry point."""
    script: str | None = None
    """A Python file that every rank runs in place of the built-in loop."""
    script_args: dict[str, Any] = field(default_factory=dict)
    """Settings of your own, which the script finds in its config."""
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    """Saving and resuming."""
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    """Where the ranks run."""
    run: RunConfig = field(default_factory=RunConfig)
    """Where the output goes."""
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    """What plans assume of the nodes, and the peak that MFU is a share of."""
    tune: TuneConfig = field(default_factory=TuneConfig)
    """The search for a layout."""
    bench: BenchConfig = field(default_factory=BenchConfig)
    """What `launch bench` times."""
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    """Where a step's time goes."""
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    """What training makes small."""
