"""What one rank holds and runs. Training applies this record; `plan`, `tune`, `reshard` and `verify` read it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from launcher.config import Config
from launcher.errors import Problem, RequestError
from launcher.shards.model_plan import FIRST, LAST, Cut, ModelPlan, stays_fp32
from launcher.shards.shard import Shard
from launcher.topology import Degrees
from launcher.topology.axes import LAYER_AXIS, REPLICA_AXES, STATE_AXIS

if TYPE_CHECKING:
    import numpy as np

    from launcher.plugin import Plugin

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

BUCKET_ELEMENTS = 2**23
"""Whole replicas sum their gradients in buckets of at least this many."""


def compute_dtype(precision: str, device_type: str) -> str:
    """torch's name for what the model computes in."""
    return _DTYPES.get(precision, "bfloat16" if device_type == "cuda" else "float32")


def microbatch_count(config: Config, degrees: Degrees) -> int:
    """What each rank runs in a step."""
    return config.train.global_batch // degrees.data_parallel_size // config.train.micro_batch


@dataclass(frozen=True)
class TokenShare:
    """Which tokens of a row a rank runs."""

    multiple: int = 1
    """Rows are first padded to a multiple of this."""
    axes: tuple[str, ...] = ()
    """The axes whose ranks each run a part of the row, in the whole model."""
    select: Callable[[int], np.ndarray] | None = None
    """From the padded length to the indices of this rank's part. None: all of the row."""
    between_blocks: tuple[str, ...] = ()
    """The axes that split that part again, into equal runs, outside the tensor-parallel blocks."""
    trims: bool = True
    """Whether a microbatch may end with its longest row."""
    longest_joined: int = 0
    """It may also run as fewer, packed rows of at most so many tokens."""

    def padded(self, length: int) -> int:
        return -(-length // self.multiple) * self.multiple


class DataGroups(NamedTuple):
    """The ranks that compute with the same shard of a tensor on other tokens, and so sum its gradient."""

    state_axis: str = STATE_AXIS
    """Those that may each keep a part of its state."""
    replica_axes: tuple[str, ...] = REPLICA_AXES
    """Those that keep the same part."""


class RankLayout:
    """A pure function of its arguments. It starts as one process's, and each plugin's `arrange` sets its own fields."""

    def __init__(
        self,
        plan: ModelPlan,
        config: Config,
        degrees: Degrees,
        at: Mapping[str, int],
        plugins: Sequence[Plugin],
        device_type: str,
    ) -> None:
        self.plan, self.config, self.degrees, self.plugins = plan, config, degrees, plugins
        self.at = at
        """The rank's index on each axis."""
        self.dtype = compute_dtype(config.train.precision, device_type)
        self.microbatches = microbatch_count(config, degrees)
        self.tokens = TokenShare()
        self.whole_row_axes: tuple[str, ...] = ()
        """Axes that would split the tokens, and that a plugin has taken to split something inside the model instead.

        Their ranks all read whole rows and compute the same loss, and each goes back from an equal part of it.
        """
        self.stage_layers: Sequence[range] = [range(len(plan.layer_costs))]
        """The layers of each pipeline stage, also of those that other ranks run."""
        self.stage_ranks: Sequence[int] = [0]
        """For each stage, the index of its rank on the axis that splits the layers."""
        self.data_groups: Callable[[Cut], DataGroups] = lambda cut: DataGroups()
        self.split_state: Callable[[Shard, RankLayout], Shard] | None = None
        """Gives this rank's part of a parameter along its state axis. None: those ranks keep the same."""
        self.placed: set[str] = set()
        """The tensors whose `cut` also says what is kept between steps, and who owns it."""
        self.leaves_forward_early = True
        """Whether the loss may leave the model's forward pass, as it must to run the head in chunks."""
        for plugin in plugins:
            plugin.arrange(self)

    @cached_property
    def stages(self) -> list[int]:
        """The stages that this rank runs."""
        return [stage for stage, rank in enumerate(self.stage_ranks) if rank == self.at[LAYER_AXIS]]

    @cached_property
    def rank_of_place(self) -> dict[int | str, int]:
        """`stage_ranks` for each layer, and for the two ends."""
        ranks: dict[int | str, int] = {FIRST: self.stage_ranks[0], LAST: self.stage_ranks[-1]}
        for layers, rank in zip(self.stage_layers, self.stage_ranks, strict=True):
            ranks.update(dict.fromkeys(layers, rank))
        return ranks

    @cached_property
    def recomputed(self) -> frozenset[int]:
        """The layers that run again in the backward pass: all, none, or the first so many of each stage."""
        recompute = self.config.train.recompute
        if isinstance(recompute, bool | str):
            return frozenset(range(len(self.plan.layer_costs)) if recompute else ())
        return frozenset(layer for layers in self.stage_layers for layer in layers[:recompute])

    @property
    def cuts_documents(self) -> bool:
        """Whether a rank's rows are anything but whole documents."""
        return self.config.data.pack or bool(self.tokens.axes)

    def dtype_of(self, name: str) -> str:
        """What a parameter is computed with: the run's type, unless the model's class keeps it in fp32."""
        return "float32" if stays_fp32(self.plan.tensors[name], self.dtype) else self.dtype

    def activation_shape(self, rows: int, length: int) -> tuple[int, ...]:
        """What passes from one stage to the next, for a microbatch of `rows` x `length` tokens."""
        if not self.plan.reads_tokens:
            return (rows, *self.plan.hidden_shape)
        ranks = self.degrees.size(*self.tokens.axes, *self.tokens.between_blocks)
        return (rows, self.tokens.padded(length) // ranks, *self.plan.hidden_shape)

    def shard(self, name: str) -> Shard | None:
        """What the rank computes with; None if it has no part in the tensor."""
        shard: Shard | None = Shard.whole(name, self.plan.shapes[name])
        for plugin in self.plugins:
            if shard is not None:
                shard = plugin.cut(shard, self)
        return shard

    def held(self, shard: Shard) -> Shard:
        """What the rank keeps between steps, and saves, of a shard that it computes with."""
        if shard.name in self.placed:
            return shard
        cut = self.plan.tensors[shard.name]
        state_axis, copies = self.data_groups(cut)
        if summed := shard.split_over & {state_axis, *copies}:
            cause = (
                f"{shard.name} is split over {min(summed)}, whose ranks sum their gradients as if they held the same"
            )
            raise RequestError(Problem("plugins", cause, "split it over an axis that splits the model"))
        if self.split_state is None or cut.get("buffer"):
            copies += (state_axis,)
        else:
            shard = self.split_state(shard, self)
        return shard.replicated(not any(self.at[axis] for axis in copies))

    def held_shards(self) -> list[Shard]:
        return [self.held(shard) for name in self.plan.shapes if (shard := self.shard(name))]
