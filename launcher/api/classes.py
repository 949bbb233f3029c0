"""The classes of a script's classifier. The labels in the config's data get their numbers from these."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from launcher.config import Config, tasks
from launcher.config.changes import changed
from launcher.data.findings import listed
from launcher.data.processed.classes import are_unnamed, class_names
from launcher.data.task import with_task
from launcher.errors import Problem, RequestError
from launcher.models.tasks import saved_task

log = logging.getLogger(__name__)

_OF_CLASSES = ("id2label", "label2id", "num_labels", "problem_type")


def with_own_classes(config: Config, requested: Mapping[str, Any], made: nn.Module | None) -> Config:
    """With the classes that the `requested` `model.config` names, or else those of the model that the script made."""
    values = {key: requested[key] for key in _OF_CLASSES if key in requested}
    if made is None:
        return changed(config, {"model.config": config.model.config | values})
    if (config.model.task or saved_task({"architectures": [type(made).__name__]})) not in tasks.CLASSIFIERS:
        return config
    if isinstance(made, PreTrainedModel):
        own = class_names(made.config.to_dict())
        for key in values.keys() & {"id2label", "num_labels"}:
            if (count := len(class_names({key: values[key]}))) != len(own):
                cause = f"it is for {count:,} classes, and the script's model has {len(own):,}"
                fix = f"leave it out, or make the model with num_labels={count}"
                raise RequestError(Problem(f"model.config.{key}", cause, fix))
        names = {str(number): name for number, name in enumerate(own)}
        values = ({"num_labels": len(own)} if are_unnamed(own) else {"id2label": names}) | values
    return changed(config, {"model.config": values})


def name_classes(made: nn.Module | None, config: Config) -> None:
    """Give the script's model the names that the request or the data has for its classes, for checkpoints to keep."""
    if not isinstance(made, PreTrainedModel) or config.model.task not in tasks.CLASSIFIERS:
        return
    own, names = class_names(made.config.to_dict()), class_names(with_task(config).model.config)
    if names == own or are_unnamed(names):
        return
    if not are_unnamed(own):
        log.warning("model.config.id2label renames the model's classes from %s to %s.", listed(own), listed(names))
    made.config.id2label = dict(enumerate(names))
    made.config.label2id = {name: number for number, name in enumerate(names)}
