"""Train an unmodified PyTorch model on any parallel layout, to the same weights as one process.

These names, `launcher.testing` and `launcher.toolkit` are the public API. Each is imported on first use, since torch
takes seconds.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.api.model import ParallelModel as ParallelModel
    from launcher.api.run import Run as Run
    from launcher.api.run import connect as connect
    from launcher.config import Config as Config
    from launcher.errors import Problem as Problem
    from launcher.models.blueprint import Blueprint as Blueprint
    from launcher.objectives.base import Objective as Objective
    from launcher.plugin import Plugin as Plugin
    from launcher.shards import Shard as Shard
    from launcher.training.callback import Callback as Callback
    from launcher.training.callback import Metrics as Metrics
    from launcher.training.job import Job as Job
    from launcher.training.trainer import Trainer as Trainer

# Installing maps `conf/` and `plugins/` into the package. In a bare checkout they lie beside it.
_CHECKOUT = Path(__file__).parents[1]
if (_CHECKOUT / "plugins" / "__init__.py").exists() and not Path(__file__).with_name("plugins").exists():
    __path__.append(str(_CHECKOUT))

_HOMES = {
    "Config": "config",
    # Your own loop.
    "connect": "api.run",
    "Run": "api.run",
    "ParallelModel": "api.model",
    # Your own objective.
    "Objective": "objectives.base",
    # Your own callback.
    "Callback": "training.callback",
    "Metrics": "training.callback",
    "Trainer": "training.trainer",
    # Your own plugin.
    "Plugin": "plugin",
    "Blueprint": "models.blueprint",
    "Job": "training.job",
    "Problem": "errors",
    "Shard": "shards",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'launcher' has no attribute {name!r}")
        return getattr(import_module(f"launcher.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
