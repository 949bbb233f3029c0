"""What each axis splits. The rest of the core asks this table, and names no axis."""

from typing import Literal, NamedTuple

Splits = Literal["samples", "tokens", "weights", "experts", "layers"]


class Axis(NamedTuple):
    splits: Splits
    traffic: Literal["collectives", "all_to_all", "ring", "neighbours"] = "collectives"
    is_carved: bool = False
    """Whether it regroups the ranks of other axes, and so adds none to the world."""


# Dropout's seeds follow this order, so it must stay as it is.
AXES = {
    "dp": Axis("samples"),
    "sharding": Axis("samples"),
    "sep": Axis("tokens", "all_to_all"),
    "pp": Axis("layers", "neighbours"),
    "mp": Axis("weights"),
    "cp": Axis("tokens", "ring", is_carved=True),
    "ep": Axis("experts", "all_to_all", is_carved=True),
}


def axes_that_split(*what: Splits, carved_too: bool = True) -> tuple[str, ...]:
    return tuple(name for name, axis in AXES.items() if axis.splits in what and (carved_too or not axis.is_carved))


def traffic_of(kind: str) -> str:
    """How the ranks of a kind of group talk to each other."""
    return AXES[kind].traffic if kind in AXES else "collectives"


FILL_AXIS = "dp"
"""Takes the ranks that the other axes leave, and needs no plugin."""
STATE_AXIS = "sharding"
"""Its ranks may each keep a part of the weights, the gradients and the optimizer's state."""
(LAYER_AXIS,) = axes_that_split("layers")
TOKEN_AXES = axes_that_split("tokens")
WEIGHT_AXES = axes_that_split("weights")
MODEL_AXES = axes_that_split("weights", "layers")
"""Their ranks compute with different parts of the model."""
DATA_AXES = axes_that_split("samples", "tokens", carved_too=False)
"""Their ranks compute with the same part of the model, on different tokens."""
REPLICA_AXES = tuple(axis for axis in DATA_AXES if axis != STATE_AXIS)
"""Their ranks keep the same state."""
SAME_ROWS_AXES = axes_that_split("tokens", "weights", "layers")
"""Their ranks read the same samples."""
IN_LAYER_AXES = axes_that_split("tokens", "weights", "experts")
"""They change what a rank runs inside a layer."""
SEED_AXES = axes_that_split("samples", "tokens", "layers", carved_too=False)
"""Their ranks draw different dropout masks. Ranks that split weights must agree on what they all compute."""
COLLECTIVE_KINDS = ("mp", "sep", "cp", "sharding", "moe_sharding", "dp", "dp_sep")
"""The kinds of group that run all-reduces, all-gathers and reduce-scatters in a step."""
