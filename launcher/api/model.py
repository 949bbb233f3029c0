"""A model that is cut over the ranks, as a script drives it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.api.batches import KEYS, OwnData, as_samples, as_tensors, twice_over
from launcher.api.classes import name_classes, with_own_classes
from launcher.api.keyword_batches import as_keyword_batch, as_keyword_samples
from launcher.api.sameness import check_same_batch, check_same_model
from launcher.api.script import Preempted, ScriptRank
from launcher.checkpoint import folders
from launcher.comm.collectives import largest
from launcher.comm.groups import Groups
from launcher.config import Config, tasks
from launcher.config.changes import changed
from launcher.config.schema.model import LoraConfig, PlanConfig
from launcher.data import Samples, open_dataset
from launcher.data.keywords import named_row
from launcher.data.task import task_of_class, with_task
from launcher.errors import Problem, RequestError, refuse
from launcher.models.blueprint import Blueprint
from launcher.models.tasks import described, saved_task
from launcher.objectives.base import Objective, make_objective, objective_class
from launcher.training.blueprints import blueprint_of
from launcher.training.callback import Metrics
from launcher.training.custom_callbacks import make_plain
from launcher.training.dropout import dropout_warning
from launcher.training.loop import Loop
from launcher.training.loss import loss_problems
from launcher.training.preflight import check_objective, model_problems
from launcher.training.rank_model import RankModel
from launcher.training.row_checks import check_rows, checked_rows
from launcher.training.teacher import frozen_config, frozen_degrees, frozen_model
from launcher.training.trainer import Trainer

log = logging.getLogger(__name__)

ScriptBatch = Mapping[str, Any] | Sequence[Any]
"""Named tensors with a batch dim; or for a model that takes more than tokens, also a list of rows."""


class ParallelModel:
    """This rank's share of a model and its optimizer. All ranks call each method together."""

    def __init__(
        self,
        rank: ScriptRank,
        groups: Groups,
        cleanup: ExitStack,
        model: nn.Module | str | None,
        objective: Objective | None,
        example: Mapping[str, Any] | None = None,
    ) -> None:
        config, made = _config_for(rank.config, model), _made(model, groups)
        config = with_own_classes(config, rank.config.model.config, made)
        config = _with_task(config, made, has_example=example is not None)
        name_classes(made, config)
        row = None if example is None else named_row("parallelize's example", example, str(config.model.task))
        blueprint = blueprint_of(config, made, example=row)
        refuse(_problems(config, groups, blueprint))
        objective = objective or make_objective(config.objective)
        check_objective(objective, config, groups.degrees, blueprint)
        names_data = config.data.path or config.data.mixture or config.data._target_
        named = objective_class(config.objective)
        reads_alike = (named.rows_per_example, named.columns) == (objective.rows_per_example, objective.columns)
        if (names_data or config.data.validation_path) and not reads_alike:
            cause = f"{type(objective).__name__} reads other rows than the config's data is opened for"
            raise RequestError(
                Problem("parallelize", cause, "name the objective in the config too: objective._target_")
            )
        if row is not None and blueprint.inputs is None:
            cause = "a causal language model takes tokens alone, and has no use for an example"
            raise RequestError(Problem("parallelize", cause, "leave it out, or set model.task"))
        if blueprint.inputs and names_data:
            check_rows(config, blueprint, checked_rows(open_dataset(config, blueprint.vocab_size)))
        elif row is not None:
            check_rows(config, blueprint, [row])
        own_data: Any = None if names_data else OwnData(config, blueprint.vocab_size)
        self._trainer = Trainer(config, groups, blueprint=blueprint, dataset=own_data, objective=objective)
        self._supervision = rank.supervise()
        self._loop = Loop(self._trainer, rank.placement, cleanup, [self._supervision])
        if made is not None:
            blueprint.init_ops.clear()  # They hold the whole model.
        if getattr(self._supervision, "stopped_early", False):
            raise Preempted
        self._resumed_at = self.step
        self._unrecorded: Metrics | None = None

    @property
    def step(self) -> int:
        """Steps done, those before a resume included."""
        return self._trainer.step

    @property
    def total_steps(self) -> int:
        """`train.steps`, or the steps that `train.epochs` or `train.tokens` make."""
        return self._trainer.config.train.steps

    def steps(self) -> Iterator[int]:
        """The numbers of the steps that are left, up to `train.steps`. Each needs one `train_step`."""
        trainer = self._trainer
        while trainer.step < trainer.config.train.steps and not trainer.stopping:
            step = trainer.step + 1
            yield step
            if trainer.step < step:
                raise RuntimeError(f"the loop did not call train_step in step {step}")
            self._record()
        self._loop.checkpointing.on_end(trainer)  # What the script does next may fail.

    def next_batch(self) -> Any:
        """This rank's slice of the next step's batch, from the config's `data`."""
        trainer = self._trainer
        samples = trainer.dataset.take(trainer.samples + trainer.my_rows.start, len(trainer.my_rows))
        if samples.inputs and not trainer.config.model.input_shape:
            return as_keyword_batch(samples, trainer.blueprint)
        return as_tensors(trainer.with_reference(samples))

    def train_step(self, batch: ScriptBatch, *, lr: float | None = None, clip_norm: float | None = None) -> Metrics:
        """Run the passes on this rank's slice, clip the unsplit model's gradient to `clip_norm`, and update.

        `lr` and `clip_norm` default to the config's. The metrics are those of the global batch, alike on all ranks.
        They are logged at the end of the step, so numbers that the script adds to them are logged too.
        """
        self._record()
        trainer = self._trainer
        if trainer.step >= trainer.config.train.steps:
            raise RequestError(Problem("train.steps", f"the script wants more than {trainer.step} steps", "raise it"))
        if not all(value is None or 0 <= value < float("inf") for value in (lr, clip_norm)):
            raise ValueError(f"lr is {lr} and clip_norm is {clip_norm}: each must be a finite number from 0 up")
        samples = self._samples(batch, may_be_short=False)
        if trainer.blueprint.task == tasks.CUSTOM and trainer.step == self._resumed_at:
            refuse(loss_problems(trainer.config.loss, trainer.blueprint, twice_over(samples)))
        check_same_batch(samples, (lr, clip_norm), trainer.groups)
        with self._own_randomness():
            self._unrecorded = self._loop.step(partial(trainer.train_step, samples=samples, lr=lr, clip=clip_norm))
        return self._unrecorded

    def evaluate(self, batch: ScriptBatch) -> Metrics:
        """A global batch's `loss`, predicted `tokens` and objective's metrics, from a slice that may be short."""
        trainer = self._trainer
        samples = self._samples(batch, may_be_short=True)
        check_same_batch(samples, (), trainer.groups)
        if trainer.interrupted():
            self._record()
        with self._own_randomness():
            sums = trainer.evaluate(samples)
        weight, tokens = sums.pop("weight"), int(sums.pop("tokens"))
        means = {name: total / (weight or 1) for name, total in sums.items()}
        return means | trainer.predictions.take_metrics() | {"tokens": tokens}

    def token_logprobs(self, batch: Mapping[str, Any]) -> Tensor:
        """[rows, tokens] on the CPU, with no update: each token's given those before it, and 0 if it has no label."""
        if self._trainer.interrupted():
            self._record()
        return _token_logprobs(self._trainer, batch, len(self._trainer.my_rows))

    def save(self) -> Path:
        """Write this step's checkpoint into the run folder now, and return its path."""
        self._record()
        return self._loop.checkpointing.save_now(self._trainer)

    def load(self, path: str | PathLike[str], *, weights_only: bool = False) -> None:
        """Go on from a checkpoint or a run folder of any layout. With `weights_only`, step and optimizer stay."""
        self._record()
        trainer, found = self._trainer, folders.candidates(Path(path).expanduser())[0]
        if 0 < self._resumed_at == trainer.step < trainer.config.train.steps:
            cause = f"loading it would undo the {trainer.step} steps that this run has just resumed"
            raise RequestError(Problem(str(path), cause, "load it only `if model.step == 0`"))
        if not weights_only and (step := folders.open_whole(found).step) < trainer.step:
            cause = f"it is from step {step}, and a run cannot go back from step {trainer.step}"
            raise RequestError(Problem(str(path), cause, "use weights_only=True, or checkpoint.resume in a new run"))
        self._loop.checkpointing.load_from(trainer, found, weights_only)

    def _samples(self, batch: Any, may_be_short: bool) -> Samples:
        trainer, objective, data = self._trainer, self._trainer.objective, self._trainer.config.data
        if trainer.blueprint.inputs and not trainer.config.model.input_shape:
            rows = len(trainer.my_rows)
            return as_keyword_samples(batch, trainer.blueprint, rows, data.seq_len, data.pack, may_be_short)
        columns = list(objective.columns)
        if objective.needs_reference and "reference" in batch:
            columns.append("reference")
        samples = as_samples(batch, trainer, len(trainer.my_rows) * objective.rows_per_example, columns, may_be_short)
        if objective.rows_per_example > 1 and len(batch["input_ids"]) % objective.rows_per_example:
            cause = f"its slice has {len(batch['input_ids'])} rows, and an example has {objective.rows_per_example}"
            raise RequestError(Problem("the script's batch", cause, "slice the examples, and then lay out their rows"))
        return samples

    def _record(self) -> None:
        metrics, self._unrecorded = self._unrecorded, None
        if metrics is not None:
            make_plain(metrics)
            self._loop.record(metrics)
            if getattr(self._supervision, "stopped_early", False):
                raise Preempted

    def _end(self) -> None:
        try:
            self._record()
        except Preempted:
            self._loop.end()
            raise
        self._loop.end()

    def _own_randomness(self) -> AbstractContextManager[None]:
        """A step seeds each rank in its own way, for dropout. The script's generators must stay alike."""
        device = self._trainer.groups.device
        return torch.random.fork_rng([device] if device.type == "cuda" else [])


class FrozenModel:
    """This rank's share of a second model, which is never trained or saved. All ranks call each method together."""

    def __init__(self, rank: ScriptRank, groups: Groups, model: nn.Module | str | None) -> None:
        named = replace(_config_for(rank.config, model).model, lora=LoraConfig(), freeze=[], trainable=[])
        if model is not None:
            named = replace(named, plan=PlanConfig(), pretrained=isinstance(model, str))
        config = frozen_config(rank.config, named)
        blueprint = Blueprint(named, config.train.seed, _made(model, groups), trains=False)
        refuse(model_problems(config, frozen_degrees(groups.degrees, blueprint), blueprint))
        self._model = frozen_model(config, groups, blueprint)
        blueprint.init_ops.clear()  # They may hold the whole model.

    def token_logprobs(self, batch: Mapping[str, Any]) -> Tensor:
        """As `ParallelModel.token_logprobs`."""
        config, degrees = self._model.config, self._model.groups.degrees
        return _token_logprobs(self._model, batch, config.train.global_batch // degrees.data_parallel_size)


def _token_logprobs(model: RankModel, batch: Mapping[str, Any], examples: int) -> Tensor:
    """A slice may have any number of rows. All ranks pad theirs to the same multiple of a step's examples."""
    if model.blueprint.inputs:
        cause = f"it is for causal language models, and the task is {model.blueprint.task}"
        raise RequestError(Problem("token_logprobs", cause, "use evaluate, which gives the loss"))
    tokens = {key: values for key, values in batch.items() if key in KEYS}
    rows, length = torch.as_tensor(tokens.get("input_ids", [[]])).shape[:2]
    most = int(largest(torch.tensor([rows]), model.groups.world, model.groups.device))
    samples = as_samples(tokens, model, max(1, -(-most // examples)) * examples, (), may_be_short=True)
    check_same_batch(samples, (), model.groups)
    parts = [samples.rows(slice(start, start + examples)) for start in range(0, len(samples.lengths), examples)]
    return torch.cat([model.token_logprobs(part) for part in parts])[:rows, :length].cpu()


def _made(model: nn.Module | str | None, groups: Groups) -> nn.Module | None:
    if not isinstance(model, nn.Module):
        return None
    check_same_model(model, groups)
    return model.to("cpu", torch.float32)


def _config_for(config: Config, model: nn.Module | str | None) -> Config:
    """With `model` in place of the config's. How it is cut, frozen and adapted stays."""
    if model is None:
        return config
    path = model if isinstance(model, str) else getattr(model, "name_or_path", None) or None
    # The default preset reads bytes, which a model with a tokenizer of its own must not.
    tokenizer = None if path and config.model.tokenizer == "bytes" else config.model.tokenizer
    target = None if isinstance(model, str | PreTrainedModel) else type(model).__qualname__
    is_named, is_the_configs = isinstance(model, str), path == config.model.path
    # A preset's `config` describes its own model. Without a `type`, it is the user's changes to the one at `path`.
    changes = config.model.config if is_named and is_the_configs and not config.model.type else {}
    given = replace(config.model, name="script", type=None, config=changes, args={}, _target_=target)
    pretrained = is_named and config.model.pretrained
    revision = config.model.revision if is_the_configs or (is_named and not config.model.path) else None
    given = replace(given, path=path, tokenizer=tokenizer, revision=revision, pretrained=pretrained)
    return replace(config, model=given)


def _with_task(config: Config, made: nn.Module | None, has_example: bool) -> Config:
    """The class of a model that the script has made says more than the checkpoint that it came from."""
    if config.model.task or config.model.input_shape:
        return with_task(config)
    if config.model._target_:
        return changed(config, {"model.task": tasks.CUSTOM}) if has_example else with_task(config)
    if isinstance(made, PreTrainedModel):
        values = made.config.to_dict() | {"architectures": [type(made).__name__]}
    else:
        values = described(config.model)
    is_as_made = has_example or (made is not None and saved_task(values) != tasks.IMAGE_TEXT)
    task = saved_task(values) if is_as_made else task_of_class(config, values)
    if task == tasks.CAUSAL_LM and saved_task(values) == saved_task(described(config.model)) == tasks.IMAGE_TEXT:
        return config  # To set the task would say that the user means to leave any images out.
    return changed(config, {"model.task": task})


def _problems(config: Config, groups: Groups, blueprint: Blueprint) -> Iterator[Problem]:
    """What the checks before launch would have found, had they known the model."""
    yield from model_problems(config, groups.degrees, blueprint)
    if config.loss._target_ and blueprint.trace.reads_tokens:
        yield from loss_problems(config.loss, blueprint, None)  # type: ignore[arg-type]
    for key in blueprint.randomness:
        if key.endswith("layerdrop"):
            yield Problem("parallelize", f"with {key}, each rank would skip other layers", "set it to 0")
    if warning := dropout_warning(config, groups.degrees, blueprint):
        log.warning("%s", warning)
