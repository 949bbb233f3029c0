"""The interface of a strategy, and finding the installed ones."""

import tomllib
from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from launcher.config import Config
from launcher.config.targets import blaming
from launcher.errors import Problem, refuse
from launcher.models.blueprint import Blueprint
from launcher.topology import Degrees
from launcher.training.job import Job

_GROUP = "launcher.plugins"


class Plugin:
    """A strategy. A package offers one as an entry point in the group `launcher.plugins`."""

    order: int = 0
    """Lower runs first. The built-in ones: context 10, tensor 20, expert 30, pipeline 40, sharding 50, deepspeed 60."""
    serves: tuple[str, ...] = ()
    """The axes and engines that it answers for, by applying them or by refusing them."""

    def __init__(self, config: Config, degrees: Degrees) -> None:
        self.config, self.degrees = config, degrees

    def wanted(self) -> bool:
        """Whether this request uses the strategy. If not, nothing else is called."""
        raise NotImplementedError

    def group_kinds(self) -> Iterable[str]:
        """The kinds of process group that `apply` uses."""
        return ()

    def check(self, blueprint: Blueprint) -> Iterable[Problem]:
        """Before launch: why the strategy cannot train this model exactly."""
        return ()

    def apply(self, job: Job) -> None:
        """On each rank: cut the model and record what is left, with `job.keep`."""
        raise NotImplementedError


def plugins_for(config: Config, degrees: Degrees) -> list[Plugin]:
    """The plugins that the request uses. An axis that none of them serves is refused: it would train wrongly."""
    installed = installed_plugins()
    refuse(
        Problem(f"plugins.{name}", "no plugin of that name is installed", "pip install its package, on every node")
        for name in config.plugins
        if name not in installed
    )
    plugins = [plugin for kind in installed.values() if (plugin := kind(config, degrees)).wanted()]
    served = {"dp", "torch"}.union(*(plugin.serves for plugin in plugins))
    asked = {f"parallel.{axis}": axis for axis, degree in vars(degrees).items() if degree > 1}
    refuse(
        Problem(key, f"no installed plugin serves {name}", "install parallel-launcher again, to register its plugins")
        for key, name in (asked | {"engine": config.engine.name}).items()
        if name not in served
    )
    return plugins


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
    points, project = list(entry_points(group=_GROUP)), Path(__file__).parents[2] / "pyproject.toml"
    if project.exists() and not any(point.value.startswith(f"{_GROUP}.") for point in points):
        declared = tomllib.loads(project.read_text(encoding="utf-8")).get("project", {}).get("entry-points", {})
        points += [EntryPoint(name, value, _GROUP) for name, value in declared.get(_GROUP, {}).items()]
    return points
