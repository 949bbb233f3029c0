from dataclasses import dataclass

from launcher.config.schema.fields import number


@dataclass
class CheckpointConfig:
    """Saving and resuming."""

    enabled: bool = True
    """Save the last step, and those that `every` or `minutes` asks for."""
    every: int | None = number(None, least=1)
    """Steps between checkpoints. Default: go by `minutes`."""
    minutes: float = number(30.0, above=0)
    """Time between checkpoints, unless `every` is set."""
    keep: int | None = number(None, least=1)
    """How many of the newest checkpoints to keep. Default: all."""
    keep_best: bool = False
    """Also save each step with the lowest validation loss so far. The latest is kept, as `checkpoints/best`."""
    background: bool = True
    """Write while training goes on. It costs host memory for one copy of the state, spread over the ranks."""
    resume: str | None = "auto"
    """`auto`: the newest checkpoint in `run.dir`. A path: where a run with none starts. null: start anew."""
    weights_only: bool = False
    """Take only the weights from the path in `resume`, and start at step 0 with a new optimizer."""
    restart_data: bool = False
    """If the data is not what the checkpoint was trained on, go on from its first sample instead of refusing."""
    rollback: int | None = number(None, least=0)
    """Go back to this step's checkpoint, once. Later checkpoints and metrics are moved aside, and none is deleted."""
    mirror: str | None = None
    """A URL such as `s3://bucket/runs/a`. Each checkpoint is copied there, and a run with none resumes from there."""
