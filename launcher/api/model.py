"""A model that is cut over the ranks, as a script drives it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.api.batches import OwnData, as_samples, as_tensors, twice_over
from launcher.api.sameness import check_same_batch, check_same_model
from launcher.api.script import Preempted, ScriptRank
from launcher.checkpoint import folders
from launcher.comm.groups import Groups
from launcher.config import Config
from launcher.errors import Problem, RequestError, refuse
from launcher.models.blueprint import Blueprint
from launcher.training.callback import Metrics
from launcher.training.custom_callbacks import make_plain
from launcher.training.loop import Loop
from launcher.training.loss import loss_problems
from launcher.training.preflight import model_problems
from launcher.training.trainer import Trainer

log = logging.getLogger(__name__)


class ParallelModel:
    """This rank's share of a model and its optimizer. All ranks call each method together."""

    def __init__(self, rank: ScriptRank, groups: Groups, cleanup: ExitStack, model: nn.Module | str | None) -> None:
        config, made = _config_for(rank.config, model), model if isinstance(model, nn.Module) else None
        if made is not None:
            check_same_model(made, groups)
            made.to("cpu", torch.float32)
        blueprint = Blueprint(config.model, config.train.seed, made, rank.plan if model is None else None)
        refuse(_problems(config, groups, blueprint))
        names_data = config.data.path or config.data.mixture or config.data._target_
        own_data: Any = None if names_data else OwnData(config, blueprint.vocab_size)
        self._trainer = Trainer(config, groups, blueprint=blueprint, dataset=own_data)
        self._supervision = rank.supervise()
        self._loop = Loop(self._trainer, rank.placement, cleanup, [self._supervision])
        if made is not None:
            blueprint.init_ops.clear()  # They hold the whole model.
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

    def next_batch(self) -> dict[str, Tensor]:
        """This rank's slice of the next step's batch, from the config's `data`."""
        trainer = self._trainer
        return as_tensors(trainer.dataset.take(trainer.samples + trainer.my_rows.start, len(trainer.my_rows)))

    def train_step(
        self, batch: Mapping[str, Any], *, lr: float | None = None, clip_norm: float | None = None
    ) -> Metrics:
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
        samples = as_samples(batch, trainer, may_be_short=False)
        if trainer.config.model.input_shape and trainer.step == self._resumed_at:
            refuse(loss_problems(trainer.config.loss, trainer.blueprint, twice_over(samples)))
        check_same_batch(samples, (lr, clip_norm), trainer.groups)
        with self._own_randomness():
            self._unrecorded = self._loop.step(partial(trainer.train_step, samples=samples, lr=lr, clip=clip_norm))
        return self._unrecorded

    def evaluate(self, batch: Mapping[str, Any]) -> Metrics:
        """The `loss` and the predicted `tokens` of a global batch, from this rank's slice, which may be short."""
        trainer = self._trainer
        samples = as_samples(batch, trainer, may_be_short=True)
        check_same_batch(samples, (), trainer.groups)
        if trainer.interrupted():
            self._record()
        with self._own_randomness():
            loss, tokens = trainer.summed_loss(samples)
        return {"loss": loss / max(1, tokens), "tokens": tokens}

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


def _config_for(config: Config, model: nn.Module | str | None) -> Config:
    """With `model` in place of the config's. How it is cut, frozen and adapted stays."""
    if model is None:
        return config
    path = model if isinstance(model, str) else getattr(model, "name_or_path", None) or None
    # The default preset reads bytes, which a model with a tokenizer of its own must not.
    tokenizer = None if path and config.model.tokenizer == "bytes" else config.model.tokenizer
    target = None if isinstance(model, str | PreTrainedModel) else type(model).__qualname__
    given = replace(config.model, name="script", type=None, config={}, args={}, _target_=target, tokenizer=tokenizer)
    pretrained = isinstance(model, str) and config.model.pretrained
    revision = config.model.revision if path == config.model.path else None
    return replace(config, model=replace(given, path=path, revision=revision, pretrained=pretrained))


def _problems(config: Config, groups: Groups, blueprint: Blueprint) -> Iterator[Problem]:
    """What the checks before launch would have found, had they known the model."""
    yield from model_problems(config, groups.degrees, blueprint)
    if config.loss._target_ and blueprint.trace.reads_tokens:
        yield from loss_problems(config.loss, blueprint, None)  # type: ignore[arg-type]
    for key in blueprint.randomness:
        if key.endswith("layerdrop"):
            yield Problem("parallelize", f"with {key}, each rank would skip other layers", "set it to 0")
    if blueprint.randomness:
        log.warning("The model has dropout (%s), whose masks depend on the layout.", ", ".join(blueprint.randomness))
