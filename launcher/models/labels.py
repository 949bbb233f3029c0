"""What a row's labels mean, for the tasks that do not predict the next token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from launcher.config import tasks
from launcher.config.schema.model import ModelConfig
from launcher.errors import Problem, RequestError
from launcher.models.inputs import ModelInputs

SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
"""The values of `problem_type` in transformers' configs."""


class Labels(NamedTuple):
    problem: str
    is_a_class: bool
    """Whether each label is the index of a logit on the last dim."""
    by_token: bool
    """Whether they are [rows, tokens], and only the tokens that have one count."""


def find_labels(model: Any, config: ModelConfig, inputs: ModelInputs | None, logits: Sequence[int]) -> Labels | None:
    """`logits` is the shape of the example's."""
    if inputs is None or inputs.task in tasks.NEXT_TOKEN:
        return None
    example = inputs.example
    labels, outputs = example["labels"], tuple(logits[1:])
    is_a_class = labels.dtype.kind in "iu" and labels.shape == outputs[:-1] and bool(outputs) and outputs[-1] > 1
    if not isinstance(model, PreTrainedModel):
        is_a_class &= not config.input_shape
        return Labels(SINGLE_LABEL, is_a_class, is_a_class and labels.ndim == 1)
    problem = SINGLE_LABEL
    if inputs.task in (tasks.SEQUENCE_CLASSIFICATION, tasks.IMAGE_CLASSIFICATION):
        # As the model's own loss decides it.
        usual = REGRESSION if outputs == (1,) else SINGLE_LABEL if labels.dtype.kind in "iu" else MULTI_LABEL
        problem = model.config.problem_type or usual
    fits = is_a_class if problem == SINGLE_LABEL else (labels.shape or (1,)) == outputs
    if not fits and not example.is_made_up:
        cause = f"its labels are {labels.dtype} {list(labels.shape)}, and the model gives {list(outputs)} for {problem}"
        fix = "give a class as one whole number; for regression or several labels, give model.config.num_labels floats"
        raise RequestError(Problem(example.where, cause, fix))
    return Labels(problem, problem == SINGLE_LABEL, problem == SINGLE_LABEL and labels.ndim == 1)
