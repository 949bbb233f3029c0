"""A second model that only runs forward, cut over the same ranks as the one that is trained."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from launcher.comm.groups import Groups
from launcher.config import Config
from launcher.config.schema.model import ModelConfig
from launcher.models.blueprint import Blueprint
from launcher.objectives.base import Objective
from launcher.objectives.outputs import Rows
from launcher.topology import Degrees
from launcher.topology.axes import axes_that_split
from launcher.training.batch import Batch
from launcher.training.outputs import HeadInput
from launcher.training.rank_model import RankModel
from launcher.training.task import Task


def frozen_config(config: Config, model: ModelConfig) -> Config:
    """The run's layout, batch and precision, without what belongs to the model that is trained."""
    parallel = replace(config.parallel, stage_layers=None, offload=False)
    train = replace(
        config.train, recompute=False, dropout="fast", router_aux_weight=0, router_z_weight=0, router_bias_rate=0
    )
    kept: dict[str, Any] = {name: getattr(config, name) for name in ("data", "cluster", "hardware", "run")}
    return Config(model=model, parallel=parallel, train=train, **kept)


def teacher_config(config: Config, path: str) -> Config:
    return frozen_config(config, ModelConfig(path=path, trust_remote_code=config.model.trust_remote_code))


def frozen_degrees(degrees: Degrees, blueprint: Blueprint) -> Degrees:
    """A dense model beside a mixture of experts has no experts to split."""
    return degrees if blueprint.parts.experts else replace(degrees, **dict.fromkeys(axes_that_split("experts"), 1))


def frozen_model(config: Config, groups: Groups, blueprint: Blueprint) -> RankModel:
    model = RankModel(config, groups, blueprint, frozen_degrees(groups.degrees, blueprint))
    model.fill_weights()
    return model


class Teacher:
    """It runs a step's microbatches first, and keeps their last hidden states. Its head runs beside the student's."""

    def __init__(self, student: RankModel, path: str) -> None:
        config = teacher_config(student.config, path)
        self._model = frozen_model(config, student.groups, Blueprint(config.model, trains=False))
        self._student, self._keeper = student.job.task, _KeepHeadInputs(self._model.job.task)
        student.job.task.teacher_logits = self._logits
        # Both run the same microbatches.
        student.job.tokens = replace(
            student.job.tokens, trims=student.job.tokens.trims and self._model.job.tokens.trims
        )

    @contextmanager
    def teaching(self, batches: list[Batch]) -> Iterator[None]:
        with self._model.evaluating(self._keeper):
            self._model.job.run_forward(batches)
        try:
            yield
        finally:
            self._keeper.inputs.clear()
            self._model.engine.release()

    def _logits(self, batch: Batch, span: slice) -> Tensor:
        given, words = self._keeper.inputs[id(batch)], self._model.job.task.vocabulary
        logits = given.logits(given.hidden[span], span)
        if type(words) is type(self._student.vocabulary):
            return logits
        # One of the two models is split by word, and the other is not.
        return self._student.vocabulary.own_part(words.whole(logits))


class _KeepHeadInputs(Objective):
    def __init__(self, task: Task) -> None:
        self._task = task
        self.inputs: dict[int, HeadInput] = {}

    def loss(self, outputs: Any, batch: Rows) -> Tensor:
        given = self.inputs[id(self._task.batch)] = outputs.head_input(self._task.batch.labelled)
        return given.hidden.new_zeros(())
