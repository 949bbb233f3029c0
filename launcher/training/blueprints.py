"""The blueprint of a request's model, for its task, and traced on a row of its data where that is more than tokens."""

from typing import Any

from launcher.config import Config, tasks
from launcher.data.opening import example_row
from launcher.data.task import with_task
from launcher.models.blueprint import Blueprint
from launcher.models.named_inputs import NamedInputs
from launcher.shards.model_plan import ModelPlan


def blueprint_of(
    config: Config, made: Any = None, plan: ModelPlan | None = None, example: NamedInputs | None = None
) -> Blueprint:
    config = with_task(config)
    if example is None and config.model.task not in tasks.TEXT_ONLY:
        example = example_row(config)
    return Blueprint(config.model, config.train.seed, made, plan, example=example)
