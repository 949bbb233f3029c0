"""The checks that need the model or the data. They run before any rank starts."""

import logging
from collections.abc import Iterator
from math import prod

from launcher.checkpoint.published.weights import PretrainedWeights
from launcher.config import Config, tasks
from launcher.data import Dataset, open_dataset
from launcher.data.task import with_task
from launcher.errors import Problem, collect, refuse
from launcher.models.analysis.soundness import soundness_problems
from launcher.models.blueprint import Blueprint
from launcher.objectives.base import Objective, make_objective
from launcher.optim.assignment import assignment_problems
from launcher.optim.trial import optimizer_problems
from launcher.plugin import plugins_for
from launcher.topology import Degrees, Topology
from launcher.training.balancing import aux_loss_problems, balancing_problems, unbalanced_warning
from launcher.training.blueprints import blueprint_of
from launcher.training.checkpointing import check_resume
from launcher.training.custom_callbacks import callback_problems
from launcher.training.dropout import dropout_problems, dropout_warning
from launcher.training.evaluation import check_validation, log_notes
from launcher.training.loss import loss_problems
from launcher.training.objective_checks import objective_problems, of_teacher, teacher_blueprint
from launcher.training.predictions import prediction_problems
from launcher.training.row_checks import check_rows, checked_rows
from launcher.training.teacher import frozen_config, frozen_degrees
from launcher.training.tracking import tracking_problems

log = logging.getLogger(__name__)


def preflight(config: Config, topology: Topology) -> Blueprint:
    """Raise every problem together. On the way, the data is tokenised and the weights are downloaded."""
    problems = [*optimizer_problems(config.optim), *callback_problems(config), *tracking_problems(config)]
    blueprint = dataset = teacher = None
    with collect(problems):
        config = with_task(config)
        blueprint = blueprint_of(config)
        problems += model_problems(config, topology.degrees, blueprint)
        teacher = check_objective(make_objective(config.objective), config, topology.degrees, blueprint)
    if blueprint:
        with collect(problems):
            dataset = open_dataset(config, blueprint.vocab_size)
            log_notes(dataset)
            check_rows(config, blueprint, checked_rows(dataset))
            if config.loss._target_ or (blueprint.task == tasks.CUSTOM and config.data.kind != "slots"):
                problems += loss_problems(config.loss, blueprint, dataset.take(0, 4))
            resumes = check_resume(config, blueprint, dataset.fingerprint)
        if dataset and any(problem.key == "data" for problem in problems):
            problems += _date_problems(config, dataset)
        with collect(problems):
            check_validation(config, blueprint.vocab_size, dataset)
        # A download can take hours, so it waits until all else is right.
        if not problems and not resumes and config.model.path and config.model.pretrained:
            for note in PretrainedWeights(config.model.path, blueprint).check():
                log.info("%s", note)
        if not problems and teacher and teacher.config.path:
            PretrainedWeights(teacher.config.path, teacher).check()
        if not problems and blueprint.starting_adapter:
            for note in blueprint.starting_adapter.notes(config.model.path, blueprint.lora, blueprint.shapes, resumes):
                log.info("%s", note)
        _log_untrained_parts(blueprint)
        if not problems and (warning := dropout_warning(config, topology.degrees, blueprint)):
            log.warning("%s", warning)
        if not problems and (warning := unbalanced_warning(config, blueprint)):
            log.warning("%s", warning)
    refuse(problems)
    assert blueprint is not None
    return blueprint


def check_objective(objective: Objective, config: Config, degrees: Degrees, blueprint: Blueprint) -> Blueprint | None:
    """Raise why the objective cannot be trained on this layout, or return its teacher if it has one."""
    refuse(objective_problems(objective, config, degrees, blueprint))
    if not objective.teacher:
        return None
    teacher = teacher_blueprint(config, objective.teacher, blueprint)
    refuse(teacher_problems(config, degrees, teacher))
    return teacher


def teacher_problems(config: Config, degrees: Degrees, teacher: Blueprint) -> Iterator[Problem]:
    problems = model_problems(frozen_config(config, teacher.config), frozen_degrees(degrees, teacher), teacher)
    return map(of_teacher, problems)


def _log_untrained_parts(blueprint: Blueprint) -> None:
    if blueprint.idle:
        log.info(
            "%s does not reach these parts of the model, so they are frozen: %s",
            "the loss" if blueprint.inputs else "text",
            ", ".join(blueprint.idle),
        )
    if blueprint.indexers:
        log.info("%s and its like only choose tokens: no gradient reaches them", blueprint.indexers[0])
    if blueprint.frozen:
        sizes = {name: prod(shape) for name, shape in blueprint.shapes.items() if name not in blueprint.buffers}
        trained = sum(size for name, size in sizes.items() if name not in blueprint.frozen)
        log.info("training %s of %s parameters", f"{trained:,}", f"{sum(sizes.values()):,}")


def _date_problems(config: Config, dataset: Dataset) -> Iterator[Problem]:
    """For a resume that was refused. A checkpoint from before `data.chat_date` does not say which day it saw."""
    if dataset.chat and dataset.chat.writes_date:
        cause = f"the chat template writes {config.data.chat_date} into the tokens; the run may have seen another day"
        fix = "set it to the day on which the run's data was tokenised, usually that of its first start"
        yield Problem("data.chat_date", cause, fix)


def model_problems(config: Config, degrees: Degrees, blueprint: Blueprint) -> Iterator[Problem]:
    """Why this model cannot be trained on this layout."""
    for plugin in plugins_for(config, degrees):
        yield from plugin.check(blueprint)
    positions = getattr(blueprint.hf_config, "max_position_embeddings", None)
    learned = any(name != blueprint.parts.embedding for name in blueprint.parts.before)
    if blueprint.inputs:  # A tower or an encoder runs ahead of the layers, and a short row may have a long limit.
        learned = False
    if learned and positions and config.data.seq_len > positions:
        cause = f"{config.data.seq_len} tokens are more than the model's {positions} learned positions"
        yield Problem("data.seq_len", cause, f"use data.seq_len={positions} or less")
    yield from assignment_problems(config.optim, blueprint)
    yield from soundness_problems(config, degrees, blueprint)
    yield from dropout_problems(config, degrees, blueprint)
    yield from balancing_problems(config, blueprint)
    yield from prediction_problems(config, blueprint)
    yield from aux_loss_problems(config, blueprint)
