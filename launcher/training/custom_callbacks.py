"""The user's own callbacks, named under `callbacks`."""

from collections.abc import Iterator
from typing import Any

import torch

from launcher.comm.collectives import largest
from launcher.config import Config
from launcher.config.targets import blaming, find_target
from launcher.errors import Problem, RequestError, RunError, collect
from launcher.training.callback import Callback, Metrics
from launcher.training.trainer import Trainer


def custom_callbacks(config: Config) -> list[Callback]:
    made = [_make(name, entry) for name, entry in config.callbacks.items() if entry is not None]
    return [*made, _Afterwards()] if made else []


def callback_problems(config: Config) -> Iterator[Problem]:
    problems: list[Problem] = []
    for name, entry in config.callbacks.items():
        if entry is not None:
            with collect(problems):
                _make(name, entry)
    yield from problems


def _make(name: str, entry: Any) -> Callback:
    key = f"callbacks.{name}"
    if not isinstance(entry, dict) or not isinstance(entry.get("_target_"), str):
        raise RequestError(Problem(key, "names no class", f"write {key}._target_=module.Name"))
    target = find_target(f"{key}._target_", entry["_target_"])
    with blaming(key, f"check {entry['_target_']}, whose arguments are the keys beside _target_"):
        callback = target(**{argument: value for argument, value in entry.items() if argument != "_target_"})
    if not isinstance(callback, Callback):
        cause = f"{entry['_target_']} gives a {type(callback).__name__}"
        raise RequestError(Problem(f"{key}._target_", cause, "derive it from launcher.Callback"))
    return callback


class _Afterwards(Callback):
    """Makes plain numbers of the metrics that the user's callbacks added, and stops all ranks if one was told to."""

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        make_plain(metrics)
        groups = trainer.groups
        trainer.stopping = bool(largest(torch.tensor([int(trainer.stopping)]), groups.world, groups.device))


def make_plain(metrics: Metrics) -> None:
    for key, value in metrics.items():
        try:
            metrics[key] = value if type(value) is int else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise RunError(f"the metric {key!r} is {value!r}, and a metric must be one number") from None
