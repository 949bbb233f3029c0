"""The layouts that a search may choose from."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import product
from math import isqrt
from typing import Any

from launcher.config import Config
from launcher.config.changes import changed, value_of
from launcher.config.keys import schema_keys
from launcher.errors import RequestError
from launcher.planning.model import Model
from launcher.planning.plan import Nodes, layout_problems
from launcher.topology import Degrees, Topology

AXES = ("dp", "pp", "sharding", "sep", "mp", "cp", "ep")
SEARCHED = (
    *(f"parallel.{axis}" for axis in AXES),
    *("parallel.sharding_stage", "parallel.sequence_parallel", "parallel.schedule", "parallel.stages_per_rank"),
    *("train.micro_batch", "train.recompute"),
)
Choice = dict[str, Any]
_STAGES_PER_RANK = (2, 4)
RECOMPUTING = (False, "selective", True)
"""Each saves more memory than the one before."""


def fixed_keys(config: Config, argv: Sequence[str]) -> set[str]:
    """What the user chose: keys on the command line, and keys that a file moved off their default."""
    named = {word.lstrip("+").partition("=")[0] for word in argv}
    values = {key: value_of(config, key) for key in SEARCHED}
    return {
        key
        for key, value in values.items()
        if value != "auto" and (key in named or value != schema_keys()[key].default)
    }


def divisors(number: int) -> list[int]:
    return sorted({one for n in range(1, isqrt(number) + 1) if number % n == 0 for one in (n, number // n)})


def _alone(axis: str, size: int) -> Degrees:
    return Degrees(**{axis: size, "sharding": size if axis in ("cp", "ep") else 1})


class Space:
    """The model's and the plugins' own checks say what is valid, one axis at a time."""

    def __init__(self, config: Config, nodes: Nodes, model: Model, fixed: Collection[str]) -> None:
        self._config, self._nodes, self._model, self._fixed = config, nodes, model, fixed
        self._verdicts: dict[Any, bool] = {}

    def degrees(self) -> Iterator[Degrees]:
        world, batch = self._nodes.world, self._config.train.global_batch
        sizes = {axis: self._values(f"parallel.{axis}", divisors(world)) for axis in AXES}
        # mp talks in every layer and cannot hide it, so it stays inside a node unless the user says otherwise.
        sizes["mp"] = self._values("parallel.mp", divisors(self._nodes.ranks_per_node))
        for axis in ("mp", "sep", "cp", "ep"):
            sizes[axis] = [size for size in sizes[axis] if self._allows(_alone(axis, size))]
        for pp, sep, mp in product(sizes["pp"], sizes["sep"], sizes["mp"]):
            for sharding, cp, ep in (
                product(sizes["sharding"], sizes["cp"], sizes["ep"]) if world % (pp * sep * mp) == 0 else ()
            ):
                dp, rest = divmod(world, pp * sep * mp * sharding)
                carved = sharding % cp == 0 and sharding * sep * mp % ep == 0
                if carved and not rest and dp in sizes["dp"] and batch % (dp * sharding // cp) == 0:
                    degrees = Degrees(dp, pp, sharding, sep, mp, cp, ep)
                    with suppress(RequestError):  # `parallel.order` may have no place for an axis.
                        yield Topology(degrees, self._config.parallel.order).degrees

    def choices(self, degrees: Degrees) -> Iterator[Choice]:
        """The valid ways to run these degrees, but for `savings`."""
        rows = self._config.train.global_batch // degrees.data_parallel_size
        by_sequence = [on for on in self._values("parallel.sequence_parallel", (True, False)) if degrees.mp > 1]
        splits = [{"parallel.sequence_parallel": on} for on in by_sequence] or [{}]
        splits = [split for split in splits if self._allows(Degrees(mp=degrees.mp), split)]
        for micro, schedule in product(self._values("train.micro_batch", divisors(rows)), self._schedules(degrees)):
            batch = {"train.global_batch": rows // micro, "train.micro_batch": 1}
            if rows % micro == 0 and self._allows(Degrees(pp=degrees.pp), schedule | batch):
                yield from (split | schedule | {"train.micro_batch": micro} for split in splits)

    def savings(self, degrees: Degrees) -> list[Choice]:
        """What trades speed for memory. The last one saves most."""
        sharded = degrees.sharding > 1 or (degrees.ep > 1 and degrees.moe_sharding > 1)
        stages = [{"parallel.sharding_stage": stage} for stage in self._values("parallel.sharding_stage", (1, 2, 3))]
        if self._config.engine.name == "deepspeed":  # It takes some degrees only at some stages.
            stages = [stage for stage in stages if self._allows(degrees, stage)]
        elif not sharded:
            stages = [{}]
        return [
            stage | {"train.recompute": on} for on in self._values("train.recompute", RECOMPUTING) for stage in stages
        ]

    def _schedules(self, degrees: Degrees) -> Iterator[Choice]:
        if degrees.pp == 1:
            yield {}
            return
        for name in self._values("parallel.schedule", schema_keys()["parallel.schedule"].field.metadata["choices"]):
            counts = self._values("parallel.stages_per_rank", _STAGES_PER_RANK) if name == "interleaved" else ()
            yield from [{"parallel.schedule": name, "parallel.stages_per_rank": n} for n in counts] or [
                {"parallel.schedule": name}
            ]

    def _values(self, key: str, options: Sequence[Any]) -> Sequence[Any]:
        return [value_of(self._config, key)] if key in self._fixed else options

    def _allows(self, degrees: Degrees, choice: Choice | None = None) -> bool:
        key = (degrees, *(choice or {}).items())
        if key not in self._verdicts:
            values = {
                "parallel.pp": degrees.pp,
                "train.micro_batch": 1,
                "train.global_batch": degrees.data_parallel_size,
            }
            values |= choice or {}
            try:
                config = changed(self._config, values)
                self._verdicts[key] = not layout_problems(config, degrees, self._model, self._nodes.hardware)
            except RequestError:
                self._verdicts[key] = False
        return self._verdicts[key]
