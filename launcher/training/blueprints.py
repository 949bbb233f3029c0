"""The blueprint of a request's model, for its task, and traced on a row of its data where that is more than tokens."""

from functools import partial
from typing import Any

from launcher.config import Config, tasks
from launcher.data.opening import example_row
from launcher.data.task import with_task
from launcher.errors import Problem, RequestError
from launcher.models.blueprint import Blueprint
from launcher.models.named_inputs import NamedInputs
from launcher.models.patterns import TABLE
from launcher.plugin import custody_of
from launcher.shards.model_plan import ModelPlan


def blueprint_of(
    config: Config, made: Any = None, plan: ModelPlan | None = None, example: NamedInputs | None = None
) -> Blueprint:
    if config.data.kind == "slots" and not config.model._target_:
        cause = "data=slots gives each slot as a keyword argument, which no transformers model takes"
        raise RequestError(Problem("model._target_", cause, "name a module of your own"))
    config = with_task(config)
    if example is None and config.model.task not in tasks.TEXT_ONLY:
        example = example_row(config)
    blueprint = Blueprint(
        config.model, config.train.seed, made, plan, example=example, find_custody=partial(custody_of, config)
    )
    if blueprint.patterns.named(TABLE) and not blueprint.custody:
        cause = f"no installed plugin serves the style {TABLE}"
        raise RequestError(Problem("model.plan.styles", cause, "install parallel-launcher again"))
    return blueprint
