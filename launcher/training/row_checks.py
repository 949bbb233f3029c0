"""Before launch, for rows that are a model's keyword arguments: whether the model takes them, alone and together."""

import logging
from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedModel

from launcher.config import Config, tasks
from launcher.data import IGNORED, Dataset
from launcher.data.keywords import KeywordSource
from launcher.errors import Problem, RequestError
from launcher.models.analysis.together import RowProbe
from launcher.models.blueprint import Blueprint
from launcher.models.named_inputs import NamedInputs

log = logging.getLogger(__name__)


def checked_rows(dataset: Dataset) -> list[NamedInputs]:
    sources = (getattr(source, "whole", source) for source in dataset.sources)
    return [row for source in sources if isinstance(source, KeywordSource) for row in source.checked_rows()]


def check_rows(config: Config, blueprint: Blueprint, rows: Sequence[NamedInputs]) -> None:
    inputs = blueprint.inputs
    if inputs is None or not rows:
        return
    for row in rows:
        inputs.check(row)
    if unused := dict.fromkeys(name for row in rows for name in inputs.unused(row)):
        log.warning("the model does not take these entries of the rows, so they are not used: %s", ", ".join(unused))
    if config.model.input_shape:
        return
    probe = RowProbe(blueprint.model, blueprint.trace, blueprint.parts, inputs)
    if config.train.micro_batch > 1:
        some = _unlike_each_other(rows)
        masked = blueprint.task == tasks.IMAGE_TEXT and blueprint.needs_padding_mask
        if fault := probe.differs_together(some, masked):
            cause = f"the model cannot take {' and '.join(row.where for row in some)} in one microbatch: {fault}"
            fix = "use train.micro_batch=1"
            if "padding token" in fault:
                fix += ", or set model.config.pad_token_id to a token with which no row ends"
            raise RequestError(Problem("train.micro_batch", cause, fix))
    labelled = next((row for row in rows if (row["labels"] != IGNORED).any()), None)
    has_own_loss = isinstance(blueprint.model, PreTrainedModel) and not config.loss._target_
    if labelled and blueprint.labels and has_own_loss and probe.has_other_loss(labelled, blueprint.labels):
        cause = f"the loss of {type(blueprint.model).__name__} is more than a mean over its logits and labels"
        raise RequestError(Problem("model", cause, "name the loss to take from its logits, with loss._target_"))


def _unlike_each_other(rows: Sequence[NamedInputs]) -> list[NamedInputs]:
    """The smallest row, and the smallest of another shape; with images, also the smallest row without."""
    by_shape: dict[object, NamedInputs] = {}
    for row in sorted(rows, key=lambda row: sum(map(np.size, row.values()))):
        by_shape.setdefault(tuple(map(np.shape, row.values())), row)
    with_images = [row for row in by_shape.values() if row.has_images][:2]
    others = [row for row in by_shape.values() if not row.has_images]
    some = others[:1] + (with_images or others[len(others) // 2 :][:1])
    return some if len(some) > 1 else [*some, rows[-1]]
