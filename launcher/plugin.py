"""The interface of a strategy, and finding the installed ones. Neither needs torch."""

from __future__ import annotations

import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.config import Config
from launcher.config.schema.parallel import EngineConfig
from launcher.config.targets import blaming
from launcher.errors import Problem, refuse
from launcher.shards import Shard
from launcher.shards.custody import Custody, PlainCustody
from launcher.shards.layout import RankLayout
from launcher.shards.model_plan import ModelPlan
from launcher.topology import Degrees
from launcher.topology.axes import FILL_AXIS

if TYPE_CHECKING:
    from torch import nn

    from launcher.models.blueprint import Blueprint
    from launcher.planning.case import Case
    from launcher.planning.costs import Costs
    from launcher.training.job import Job

_GROUP = "launcher.plugins"
Overrides = dict[str, Any]
"""Config keys, such as `train.micro_batch`, with their values."""
Options = Callable[[str, Sequence[Any]], Sequence[Any]]
"""From a key and its possible values to those that a search may try: only the user's, if the user has set it."""


class Plugin:
    """A strategy. A package offers one as an entry point in the group `launcher.plugins`."""

    order: int = 0
    """Lower runs first."""
    serves: tuple[str, ...] = ()
    """The axes and engines that it answers for, by applying them or by refusing them."""
    searched: tuple[str, ...] = ()
    """The keys that its `variants` and `savings` set."""
    preload: tuple[str, ...] = ()
    """Modules that `apply` imports. The process from which all ranks are forked imports them once."""
    keeps_dropout_exact: bool = False
    """Whether modules still run once a microbatch, on the rows and tokens that the layout names. If not, it is fast."""
    takes_joined_rows: bool = False
    """Whether a microbatch may come as fewer, packed rows without `data.pack`. If not, it keeps its padding."""

    def __init__(self, config: Config, degrees: Degrees) -> None:
        self.config, self.degrees = config, degrees

    def wanted(self) -> bool:
        """Whether this request uses the strategy. If not, a method is called only where it says so."""
        raise NotImplementedError

    # Before launch.

    def check_settings(self) -> Iterable[Problem]:
        """What is wrong with its config keys. It is called also if the plugin is not wanted."""
        return ()

    def take_custody(self, model: nn.Module, styles: Mapping[str, str]) -> dict[str, Custody]:
        """The parameters that it holds, sums and updates itself on every layout. `styles` is by the modules' names.

        They and their buffers are marked `apart` in the plan, and are in no `job.shards`. Wrap `job.make_engine`.
        """
        return {}

    def plain_custody(self, blueprint: Blueprint, model: nn.Module) -> PlainCustody | None:
        """For `launch verify`: how one process trains those parameters in its own `model`."""
        return None

    def trial_settings(self) -> Overrides:
        """For `launch verify`, whose few steps are small: changes with which they reach all that the plugin does."""
        return {}

    def check_layout(self, plan: ModelPlan) -> Iterable[Problem]:
        """Why `arrange` and `cut` cannot lay these tensors out. `launch reshard` asks only this."""
        return ()

    def check(self, blueprint: Blueprint) -> Iterable[Problem]:
        """Why the strategy cannot train this model exactly. By default, what `check_layout` finds."""
        return self.check_layout(blueprint.plan)

    def warnings(self) -> Iterable[str]:
        """What the user should hear as a launch starts."""
        return ()

    def diagnose(self) -> Iterable[tuple[str, str, str]]:
        """For `launch doctor`, also if it is not wanted: `ok`, `warning` or `error`, what it found, and a fix."""
        return ()

    # The layout.

    def arrange(self, layout: RankLayout) -> None:
        """Set what the strategy changes in a rank's layout, apart from its shards."""

    def cut(self, shard: Shard, layout: RankLayout) -> Shard | None:
        """What the rank keeps of a tensor, out of what earlier plugins have left it; None if nothing."""
        return shard

    # On the ranks.

    def group_kinds(self) -> Iterable[str]:
        """The kinds of process group that `apply` uses."""
        return ()

    def apply(self, job: Job) -> None:
        """Make the model work on the shards that `cut` has left."""
        raise NotImplementedError

    # For `launch plan` and `launch tune`.

    def costs(self, case: Case) -> Costs | None:
        """What the strategy costs outside the model's forward and backward pass, which are traced."""
        return None

    def variants(self, options: Options) -> list[Overrides]:
        """The ways to run it, for a search to choose from."""
        return [{}]

    def savings(self, options: Options) -> list[Overrides]:
        """The ways to trade speed for memory, each saving more than the one before."""
        return [{}]

    def fallbacks(self) -> Iterable[Overrides]:
        """What an `auto` may become if the run does not fit, in order."""
        return ()

    def remedies(self) -> Iterable[Overrides]:
        """Changes that may save memory on the same ranks. It is called also if the plugin is not wanted."""
        return ()

    def growth(self, ranks_per_node: int) -> Iterable[Overrides]:
        """Ways to use twice the ranks to save memory. It is called also if the plugin is not wanted."""
        return ()


def lay_out(
    plan: ModelPlan, config: Config, degrees: Degrees, at: Mapping[str, int] | None = None, device_type: str = "cpu"
) -> RankLayout:
    """The layout of the rank with the coordinates `at`; by default, of the first rank."""
    return RankLayout(plan, config, degrees, at or defaultdict(int), plugins_for(config, degrees), device_type)


def plugins_for(config: Config, degrees: Degrees) -> list[Plugin]:
    """The plugins that the request uses. An axis that none of them serves is refused: it would train wrongly."""
    everything = all_plugins(config, degrees)
    problems = [problem for plugin in everything for problem in plugin.check_settings()]
    for name in config.plugins:
        if name not in installed_plugins():
            fix = "pip install its package, on every node"
            problems.append(Problem(f"plugins.{name}", "no plugin of that name is installed", fix))
    refuse(problems)
    plugins = [plugin for plugin in everything if plugin.wanted()]
    served = {FILL_AXIS, EngineConfig.name}.union(*(plugin.serves for plugin in plugins))
    asked = {f"parallel.{axis}": axis for axis, degree in vars(degrees).items() if degree > 1}
    refuse(
        Problem(key, f"no installed plugin serves {name}", "check the name, or install parallel-launcher again")
        for key, name in (asked | {"engine": config.engine.name}).items()
        if name not in served
    )
    return plugins


def custody_of(config: Config, model: nn.Module, styles: Mapping[str, str]) -> dict[str, Custody]:
    """The parameters that plugins train themselves. They are the same on every layout."""
    plugins = [plugin for plugin in all_plugins(config, Degrees()) if plugin.wanted()]
    return {name: one for plugin in plugins for name, one in plugin.take_custody(model, styles).items()}


def all_plugins(config: Config, degrees: Degrees) -> list[Plugin]:
    """Every installed plugin, wanted or not."""
    return [kind(config, degrees) for kind in installed_plugins().values()]


@cache
def installed_plugins() -> dict[str, type[Plugin]]:
    """By the names of their entry points, in the order in which they run."""
    classes = {}
    for point in _entry_points():
        with blaming(f"plugins.{point.name}", f"repair or uninstall the package that provides {point.value}"):
            classes[point.name] = point.load()
            if not issubclass(classes[point.name], Plugin):
                raise TypeError(f"{point.value} is not derived from launcher.Plugin")
    return dict(sorted(classes.items(), key=lambda item: (item[1].order, item[0])))


def _entry_points() -> list[EntryPoint]:
    """A checkout that was never installed, as on a node with no network, names the built-in ones in pyproject.toml."""
    points, project = list(entry_points(group=_GROUP)), Path(__file__).parents[1] / "pyproject.toml"
    if project.exists() and not any(point.value.startswith(f"{_GROUP}.") for point in points):
        declared = tomllib.loads(project.read_text(encoding="utf-8")).get("project", {}).get("entry-points", {})
        points += [EntryPoint(name, value, _GROUP) for name, value in declared.get(_GROUP, {}).items()]
    return points
