from dataclasses import dataclass

from launcher.config.schema.fields import number


@dataclass
class CheckpointConfig:
    """Saving and resuming."""

    enabled: bool = True
    """Save the last step, and those that `every` asks for."""
    every: int | None = number(None, least=1)
    """Steps between checkpoints. Default: one every 30 minutes."""
    keep: int | None = number(None, least=1)
    """How many of the newest checkpoints to keep. Default: all."""
    resume: str | None = "auto"
    """`auto`: the newest checkpoint in `run.dir`. A path: where a run with none starts. null: start anew."""
