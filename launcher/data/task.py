"""The task of a request, from its keys, its checkpoint and its rows. Importing this needs no torch."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from launcher.config import tasks
from launcher.config.changes import changed
from launcher.config.schema import Config
from launcher.config.targets import find_target
from launcher.data.dataset import IGNORED
from launcher.data.encoders import TokenEncoder
from launcher.data.rows import Row
from launcher.data.user_rows import CHECKED_ROWS, UserRows
from launcher.errors import Problem, RequestError
from launcher.models.named_inputs import OF_IMAGES
from launcher.models.tasks import described, is_also_causal, saved_task
from launcher.objectives.base import objective_class

_OF_TOKENS = {"input_ids", "labels", "attention_mask", "position_ids"}
_ANY_VOCABULARY = 2**62


def task_of(config: Config) -> str:
    """One of `tasks.TASKS`. A model that can be trained as a causal LM is one, unless its rows hold other inputs."""
    model, objective = config.model, config.objective
    if config.data.kind == "slots":
        if model.input_shape or model.task not in (None, tasks.CUSTOM):
            key = "model.input_shape" if model.input_shape else "model.task"
            raise RequestError(Problem(key, "data=slots gives a module of your own named tensors", "leave it out"))
        return tasks.CUSTOM
    if model.input_shape:
        return tasks.CUSTOM
    if model.task == tasks.SEQUENCE_CLASSIFICATION and (objective._target_ or objective.name == tasks.REWARD):
        return tasks.REWARD
    if model.task:
        return model.task
    if model._target_:
        return tasks.CUSTOM if holds_other_inputs(config, tasks.CUSTOM) else tasks.CAUSAL_LM
    return task_of_class(config, described(model))


def task_of_class(config: Config, values: dict[str, Any]) -> str:
    """For a transformers model whose config has these values."""
    saved = saved_task(values)
    if saved == tasks.CAUSAL_LM or (is_also_causal(saved, values) and not holds_other_inputs(config, saved)):
        return tasks.CAUSAL_LM
    return saved


def with_task(config: Config) -> Config:
    """The config with `model.task` set, unless it is a causal LM's, and with the classes that its files have."""
    from launcher.data.processed.survey import with_classes  # Late, since the readers of files ask for the task.

    task = task_of(config)
    config = config if task in (tasks.CAUSAL_LM, config.model.task) else changed(config, {"model.task": task})
    return with_classes(config)


def holds_other_inputs(config: Config, task: str) -> bool:
    """Whether the rows are those of `task`, and more than the text or the tokens that a causal LM reads."""
    from launcher.data.processed.survey import files_are_of  # Late, since the readers of files ask for the task.

    if not config.data._target_:
        return files_are_of(task, config)
    rows, objective = UserRows(config), objective_class(config.objective)
    if objective.rows_per_example > 1 or config.data.column or config.data.columns:
        return False
    for index in rows.spread(CHECKED_ROWS if task == tasks.IMAGE_TEXT else 8):
        with rows.drawing(index, 0, "correct the dataset's __getitem__") as row:
            value = row.value
        if isinstance(value, Mapping) and _is_of(task, value, config):
            return True
    return False


def _is_of(task: str, row: Mapping[str, Any], config: Config) -> bool:
    if task == tasks.IMAGE_TEXT:
        return "input_ids" in row and any(OF_IMAGES.search(str(name)) and hasattr(row[name], "shape") for name in row)
    if row.get("labels") is None:
        return False
    if "input_ids" not in row:
        return not row.keys() & {"text", "messages"}
    if np.shape(row["labels"]) != np.shape(row["input_ids"]):
        return True
    if not config.model._target_:
        return task in (tasks.TOKEN_CLASSIFICATION, tasks.SEQ2SEQ) and _has_labels_of_its_own(task, row, config)
    # A language model's rows may have columns that it does not read.
    forward = None
    with suppress(RequestError):  # A script's own class has no dotted name.
        forward = getattr(find_target("model._target_", config.model._target_ or ""), "forward", None)
    return callable(forward) and bool((row.keys() - _OF_TOKENS) & inspect.signature(forward).parameters.keys())


def _has_labels_of_its_own(task: str, row: Mapping[str, Any], config: Config) -> bool:
    """Whether a causal LM would learn other tokens than the row's. It reads no label of padding, nor the first."""
    if described(config.model).get("is_decoder"):
        return False
    try:
        (read,) = TokenEncoder(config.data, _ANY_VOCABULARY).encode([Row("", row)])
    except RequestError:  # No causal LM can train on it.
        return True
    if read.labels is None:
        return False
    differs = (read.labels != read.input_ids)[1:][read.labels[1:] != IGNORED]
    # A target may be its source with one word mended. Labels that mostly repeat their tokens are no classes.
    return bool(differs.any() and (task == tasks.SEQ2SEQ or differs.mean() >= 0.5))
