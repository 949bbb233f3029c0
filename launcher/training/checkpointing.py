"""Resume a run, and save it as it goes."""

import logging
import math
import shutil
import tempfile
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import IO, Any

from launcher.checkpoint import Checkpoint, Metadata, folders
from launcher.checkpoint.best import Best, link_best
from launcher.checkpoint.compatible import counters_for, resume_problems
from launcher.checkpoint.describe import describe_model
from launcher.checkpoint.load import load, open_together
from launcher.checkpoint.manifest import WEIGHT
from launcher.checkpoint.origin import origin_at, origin_of
from launcher.checkpoint.ranks import from_first, key_of
from launcher.checkpoint.save import Saver
from launcher.checkpoint.start import find_start
from launcher.config import Config
from launcher.config.length import known_steps
from launcher.errors import Problem, RequestError, refuse
from launcher.models.blueprint import Blueprint
from launcher.optim.assignment import Assignment
from launcher.tables import format_size
from launcher.training.callback import Callback, Metrics
from launcher.training.evaluation import Evaluation
from launcher.training.trainer import Trainer

log = logging.getLogger(__name__)

# Long enough for the ranks of a killed attempt to die, and short enough to tell a second run at once.
_LOCK_PATIENCE_SECONDS = 5
_LINGER_SECONDS = 20


def check_resume(config: Config, blueprint: Blueprint, fingerprint: str) -> bool:
    """Refuse before launch what the ranks would refuse. Returns whether a checkpoint will fill all weights."""
    start = find_start(config)
    if not start.paths:
        return False
    checkpoint = start.open_newest()
    slots = Assignment(config.optim, blueprint).state_shapes()
    refuse(resume_problems(checkpoint, config, blueprint, fingerprint, slots, start.weights_only))
    if start.weights_only:
        log.info("starting from the weights of %s", checkpoint.path)
    elif checkpoint.step == known_steps(config):
        log.info("%s has done all %d steps; raise train.steps to go on", checkpoint.path, checkpoint.step)
    else:
        log.info("resuming after step %d from %s", checkpoint.step, checkpoint.path)
    return not checkpoint.metadata.fresh


class Checkpointing(Callback):
    """`resume` gives the trainer its weights, from a checkpoint or anew. The rest saves."""

    def __init__(self, run_dir: Path, evaluation: Evaluation | None = None) -> None:
        self._run_dir, self._evaluation = run_dir, evaluation
        self._best: Best | None = None
        self._lock: IO[str] | None = None
        self._saver: Saver | None = None
        self._damaged: list[Path] = []
        self._origin: dict[str, Any] = {}
        self._chat: dict[str, Any] = {}
        """That of the checkpoint that the run goes on from."""
        self._loaded: Path | None = None
        self._saved_step = 0
        self._has_loaded_since_save = False
        self._is_known_slow = False
        self._saved_at = time.monotonic()

    def resume(self, trainer: Trainer) -> None:
        lock_file = self._run_dir / folders.LOCK
        was_there = lock_file.exists()
        try:
            self._resume(trainer)
        except RequestError:
            if self._lock and not was_there:
                lock_file.unlink(missing_ok=True)
            raise

    def _resume(self, trainer: Trainer) -> None:
        config, control = trainer.config, trainer.groups.control
        from_first(self._claim_folder, control)
        start = from_first(lambda: find_start(config), control)
        if not start.paths:
            trainer.fill_weights()
            self._origin = from_first(lambda: origin_at(config.model, has_weights=config.model.pretrained), control)
            return
        checkpoint = folders.first_whole(start.paths, partial(_read_into, trainer, start.weights_only), log.warning)
        self._inherit(trainer, checkpoint)
        fingerprint = trainer.dataset.fingerprint
        trainer.restore({} if start.weights_only else counters_for(checkpoint, config, fingerprint))
        self._loaded = checkpoint.path
        log.info("Resumed at step %d from %s", trainer.step, checkpoint.path)
        if start.is_own:
            self._saved_step = trainer.step
            self._damaged = start.paths[: start.paths.index(checkpoint.path)]
            self._best = from_first(partial(self._best_so_far, checkpoint), control)

    def prepare_reference(self, trainer: Trainer) -> None:
        def load_weights(path: Path) -> None:
            _read_into(trainer, True, path)
            trainer.engine.publish()

        if trainer.reference:
            trainer.reference.prepare(self._loaded, load_weights)

    def load_from(self, trainer: Trainer, path: Path, weights_only: bool) -> None:
        """For a script: replace the state, or only the weights, in the middle of a run."""
        checkpoint = _read_into(trainer, weights_only, path)
        self._inherit(trainer, checkpoint)
        theirs = counters_for(checkpoint, trainer.config, trainer.dataset.fingerprint)
        trainer.restore(trainer.counters() if weights_only else theirs)
        self._loaded, self._has_loaded_since_save = checkpoint.path, True
        if trainer.reference and weights_only and trainer.step == 0:
            trainer.reference.start = None  # These are the run's starting weights now.
        self.prepare_reference(trainer)

    def save_now(self, trainer: Trainer) -> Path:
        """For a script: this step's checkpoint, also where the run saves none by itself."""
        saver = self._saver or self._make_saver(trainer)
        saver.wait()
        path = self._run_dir / folders.CHECKPOINTS / f"step_{trainer.step}"
        if trainer.step == self._saved_step and from_first(path.exists, trainer.groups.control):
            if not (self._has_loaded_since_save and self._loaded and self._loaded.resolve() != path.resolve()):
                return path
            if trainer.step > 0:
                cause = f"it holds this step as it was trained, and the model has since loaded {self._loaded}"
                raise RequestError(Problem(str(path), cause, "use that checkpoint itself, or save after another step"))
        self._save(saver, trainer, background=False)
        return path

    def on_start(self, trainer: Trainer) -> None:
        if trainer.config.checkpoint.enabled:
            self._saver = self._make_saver(trainer)
            if trainer.step < trainer.config.train.steps:
                from_first(partial(self._check_disk, self._saver), trainer.groups.control)
                if _may_save_in_background(trainer):
                    self._saver.reserve(trainer.state())
        self._saved_at, minutes = time.monotonic(), trainer.config.checkpoint.minutes
        trainer.flags["save"] = lambda: time.monotonic() - self._saved_at >= 60 * minutes

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        is_best = trainer.config.checkpoint.keep_best and self._take_if_best(trainer.step, metrics)
        if self._saver and trainer.step < trainer.config.train.steps:
            self._saver.poll()
            self._warn_if_slow(self._saver, trainer)
            if is_best or self._is_due(trainer):
                self._save(self._saver, trainer, trainer.config.checkpoint.background)

    def on_end(self, trainer: Trainer) -> None:
        if self._saver:
            self._saver.wait()
            if trainer.step != self._saved_step:
                self._save(self._saver, trainer, background=False)

    def close(self) -> None:
        saver, self._saver = self._saver, None
        if saver:
            saver.linger(_LINGER_SECONDS)
        if self._lock:
            self._lock.close()

    def _inherit(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        """The weights are the checkpoint's, so what goes with them in an export lies where theirs came from."""
        origin, model = origin_of(checkpoint.metadata), trainer.config.model
        if origin and origin.has_weights:
            self._origin = asdict(origin)
        else:
            self._origin = from_first(lambda: origin_at(model, has_weights=False), trainer.groups.control)
        self._chat = checkpoint.metadata.chat

    def _best_so_far(self, checkpoint: Checkpoint) -> Best | None:
        """As the checkpoint records it, unless that one has gone. A kill may have come before the link was moved."""
        best, folder = checkpoint.metadata.best, self._run_dir / folders.CHECKPOINTS
        if not best or not (folder / f"step_{best['step']}").is_dir():
            return None
        link_best(folder, best["step"])
        return Best(**best)

    def _take_if_best(self, step: int, metrics: Metrics) -> bool:
        loss, best = metrics.get("val_loss", math.nan), self._best
        if self._evaluation is None or not math.isfinite(loss):
            return False
        if best and best.validation == self._evaluation.fingerprint and best.val_loss <= loss:
            return False
        self._best = Best(step, loss, self._evaluation.fingerprint)
        return True

    def _make_saver(self, trainer: Trainer) -> Saver:
        folder, keep = self._run_dir / folders.CHECKPOINTS, trainer.config.checkpoint.keep
        return Saver(folder, trainer.state(), trainer.groups.saving, keep, self._damaged, trainer.blueprint.frozen)

    def _claim_folder(self) -> None:
        self._lock = folders.lock(self._run_dir, _LOCK_PATIENCE_SECONDS)
        folders.clear_unfinished(self._run_dir / folders.CHECKPOINTS)

    def _check_disk(self, saver: Saver) -> None:
        """A compute node may mount the folder otherwise than the node that checked the launch."""
        folder = self._run_dir / folders.CHECKPOINTS
        nearest = folder if folder.exists() or folder.is_symlink() else self._run_dir
        try:
            tempfile.TemporaryFile(dir=nearest).close()
            free = shutil.disk_usage(nearest).free
        except OSError as error:
            cause = f"{nearest} cannot be written to: {error.strerror}"
            raise RequestError(Problem("run.dir", cause, "mend or move it, or choose another run.dir")) from None
        # Only a warning: frozen weights may be linked, and some file systems do not count what is free.
        if free < saver.nbytes:
            sizes = format_size(saver.nbytes), nearest, format_size(free)
            log.warning("a checkpoint takes %s, and %s has %s free; the run will fail at its first save", *sizes)

    def _warn_if_slow(self, saver: Saver, trainer: Trainer) -> None:
        """After a stop signal, the grace must cover a step, a save that is under way, and one more."""
        grace = trainer.config.cluster.grace
        if saver.seconds > grace / 2 > 0 and not self._is_known_slow:
            self._is_known_slow = True
            fix = f"set cluster.grace={math.ceil(3 * saver.seconds)} or more"
            log.warning("a save took %.0f s, so a stop may not be saved within %g s; %s", saver.seconds, grace, fix)

    def _is_due(self, trainer: Trainer) -> bool:
        settings = trainer.config.checkpoint
        if settings.every:
            return trainer.step % settings.every == 0
        return "save" in trainer.raised

    def _save(self, saver: Saver, trainer: Trainer, background: bool) -> None:
        started = time.monotonic()
        # A script's own batches have no dataset behind them.
        chat = getattr(trainer.dataset, "chat", None)
        metadata = Metadata(
            counters=trainer.counters(),
            degrees=asdict(trainer.groups.degrees),
            config=asdict(trainer.config),
            data_fingerprint=trainer.dataset.fingerprint,
            origin=self._origin,
            chat=asdict(chat) if chat else self._chat,
            best=asdict(self._best) if self._best else {},
        )
        saver.save(trainer.state(), describe_model(metadata, trainer.blueprint, trainer.config.model), background)
        self._saved_step, self._saved_at = trainer.step, time.monotonic()
        self._has_loaded_since_save = False
        log.info("Saving step %d held training up for %.2f s", trainer.step, self._saved_at - started)


def _may_save_in_background(trainer: Trainer) -> bool:
    settings = trainer.config.checkpoint
    return settings.background and (settings.keep_best or (settings.every or 0) < trainer.config.train.steps)


def _read_into(trainer: Trainer, weights_only: bool, path: Path) -> Checkpoint:
    config, control, fingerprint = trainer.config, trainer.groups.control, trainer.dataset.fingerprint
    checkpoint, slots = open_together(path, control), Assignment(config.optim, trainer.blueprint).state_shapes()
    refuse(resume_problems(checkpoint, config, trainer.blueprint, fingerprint, slots, weights_only))
    if checkpoint.metadata.fresh:
        trainer.fill_weights()
    # What an import has no optimizer state for starts from zero.
    wanted = {key for key in checkpoint.tensors if key.slot == WEIGHT or not weights_only}
    load(checkpoint, [held for held in trainer.state() if key_of(held) in wanted], control)
    return checkpoint
