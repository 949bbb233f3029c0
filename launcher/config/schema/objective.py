from dataclasses import dataclass, field
from typing import Any

from launcher.config.schema.fields import number, one_of


@dataclass
class ObjectiveConfig:
    """What training makes small."""

    name: str = "lm"
    """Set by `objective=lm|dpo|reward|distill`."""
    _target_: str | None = None
    """In place of `name`: the dotted name of a subclass of `launcher.Objective`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `_target_`."""
    beta: float = number(0.1, above=0)
    """`dpo`: how strongly the model is held to its starting weights."""
    variant: str = one_of("sigmoid", "ipo", "hinge")
    """`dpo`: the loss of a pair's margin."""
    teacher: str | None = None
    """`distill`: the hub id or the folder of a model with the same vocabulary."""
    temperature: float = number(1.0, above=0)
    """`distill`: what both models' logits are divided by."""
