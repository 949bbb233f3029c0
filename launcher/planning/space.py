"""The layouts that a search may choose from."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import product
from math import isqrt
from typing import Any

from launcher.config import Config
from launcher.config.changes import changed, value_of
from launcher.config.keys import schema_keys
from launcher.errors import RequestError
from launcher.planning.model import Model
from launcher.planning.plan import Nodes, layout_problems
from launcher.plugin import Overrides, Plugin, installed_plugins, plugins_for
from launcher.topology import Degrees, Topology
from launcher.topology.axes import IN_LAYER_AXES, LAYER_AXIS, WEIGHT_AXES
from launcher.topology.choices import degrees_on
from launcher.topology.nodes import is_elastic, least_nodes, shrink_to

DEGREE_KEYS = {field.name: f"parallel.{field.name}" for field in fields(Degrees)}
RECOMPUTING = (False, "selective", True)
"""Each saves more memory than the one before."""


def searched_keys() -> list[str]:
    of_plugins = {key for plugin in installed_plugins().values() for key in plugin.searched}
    in_order = [key for key in schema_keys() if key in of_plugins]
    return [*DEGREE_KEYS.values(), *in_order, "train.micro_batch", "train.recompute"]


def fixed_keys(config: Config, argv: Sequence[str], model: Model) -> set[str]:
    """What the user chose: keys on the command line, and keys that a file moved off their default."""
    named = {word.lstrip("+").partition("=")[0] for word in argv}
    if model.blueprint.running_statistics:  # A batch norm's result depends on the microbatch.
        named.add("train.micro_batch")
    values = {key: value_of(config, key) for key in searched_keys()}
    return {
        key
        for key, value in values.items()
        if value != "auto" and (key in named or value != schema_keys()[key].default)
    }


def divisors(number: int) -> list[int]:
    return sorted({one for n in range(1, isqrt(number) + 1) if number % n == 0 for one in (n, number // n)})


class Space:
    """The model's and the plugins' own checks say what is valid, one plugin at a time."""

    def __init__(self, config: Config, nodes: Nodes, model: Model, fixed: Collection[str]) -> None:
        self._config, self._nodes, self._model, self._fixed = config, nodes, model, fixed
        self._verdicts: dict[Any, bool] = {}

    def degrees(self) -> Iterator[Degrees]:
        sizes = {}
        for axis, key in DEGREE_KEYS.items():
            # Split weights talk in every layer and cannot hide it, so by default they stay inside a node.
            ranks = self._nodes.ranks_per_node if axis in WEIGHT_AXES else self._nodes.world
            sizes[axis] = self._options(key, divisors(ranks))
            if axis in IN_LAYER_AXES:
                sizes[axis] = [size for size in sizes[axis] if self._allows(Degrees(**{axis: size}).keeping([axis]))]
        for degrees in degrees_on(self._nodes.world, sizes):
            if self._config.train.global_batch % degrees.data_parallel_size == 0:
                with suppress(RequestError):  # `parallel.order` may have no place for an axis.
                    if self._can_shrink(degrees):
                        yield Topology(degrees, self._config.parallel.order).degrees

    def choices(self, degrees: Degrees) -> Iterator[Overrides]:
        """The valid ways to run these degrees, but for `savings`."""
        rows = self._config.train.global_batch // degrees.data_parallel_size
        plugins = plugins_for(self._config, degrees)
        for micro_batch in self._options("train.micro_batch", divisors(rows)):
            if rows % micro_batch == 0:
                variants = [self._variants(plugin, rows // micro_batch) for plugin in plugins]
                yield from _combined([*reversed(variants), [{"train.micro_batch": micro_batch}]])

    def savings(self, degrees: Degrees) -> list[Overrides]:
        """What trades speed for memory. The last one saves most."""
        recomputing = [{"train.recompute": on} for on in self._options("train.recompute", RECOMPUTING)]
        plugins = plugins_for(self._config, degrees)
        return _combined([recomputing, *(plugin.savings(self._options) for plugin in plugins)])

    def _can_shrink(self, degrees: Degrees) -> bool:
        """Whether the run could go on with `cluster.min_nodes`."""
        cluster = self._config.cluster
        if not is_elastic(cluster):
            return True
        config = changed(self._config, {key: getattr(degrees, axis) for axis, key in DEGREE_KEYS.items()})
        return any(shrink_to(config, self._nodes.ranks_per_node, fewer + 1) for fewer in range(least_nodes(cluster)))

    def _variants(self, plugin: Plugin, microbatches: int) -> list[Overrides]:
        variants = plugin.variants(self._options)
        if variants == [{}]:
            return variants
        alone = plugin.degrees.keeping(axis for axis in plugin.serves if axis in DEGREE_KEYS)
        # Only the split of the layers has a say in the number of microbatches.
        batch = {"train.global_batch": microbatches} if LAYER_AXIS in plugin.serves else {}
        return [variant for variant in variants if self._allows(alone, variant | batch)]

    def _options(self, key: str, values: Sequence[Any]) -> Sequence[Any]:
        return [value_of(self._config, key)] if key in self._fixed else values

    def _allows(self, degrees: Degrees, choice: Overrides | None = None) -> bool:
        key = (degrees, *(choice or {}).items())
        if key not in self._verdicts:
            values = {"train.micro_batch": 1, "train.global_batch": degrees.data_parallel_size} | (choice or {})
            try:
                config = changed(self._config, values)
                self._verdicts[key] = not layout_problems(config, degrees, self._model, self._nodes.hardware)
            except RequestError:
                self._verdicts[key] = False
        return self._verdicts[key]


def _combined(alternatives: list[list[Overrides]]) -> list[Overrides]:
    """One of each, in every way."""
    return [{key: value for one in picks for key, value in one.items()} for picks in product(*alternatives)]
