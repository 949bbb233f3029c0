"""`train.epochs` and `train.tokens` as steps."""

import math
from collections.abc import Iterator
from fractions import Fraction

from launcher.checkpoint.compatible import counters_for
from launcher.checkpoint.start import find_start
from launcher.config import Config
from launcher.config.changes import changed, value_of
from launcher.config.length import in_steps, uncounted_key
from launcher.data import Dataset
from launcher.data.budget import samples_holding
from launcher.errors import Problem, RequestError, refuse


def with_steps(config: Config, dataset: Dataset) -> Config:
    """The config with its length in steps. A launch has counted them already, unless a script makes the model."""
    return changed(config, in_steps(count_steps(config, dataset))) if uncounted_key(config) else config


def count_steps(config: Config, dataset: Dataset) -> int:
    """Rounded up. Steps that a checkpoint has done count by their samples, since their batch may have been another."""
    train, key = config.train, str(uncounted_key(config))
    refuse(own_batch_problems(config, has_dataset=isinstance(dataset, Dataset)))
    if train.tokens is None:
        # In floats, 1.1 epochs of 100 samples would be a little over 110.
        samples = math.ceil(Fraction(str(train.epochs)) * len(dataset))
    else:
        samples = samples_holding(dataset, train.tokens, config.data.seq_len)
    steps_done, samples_done = _done(config, dataset)
    left = -(-(samples - samples_done) // train.global_batch)
    if left < 0:
        cause = f"{value_of(config, key)} makes {samples:,} samples, and the checkpoint has read {samples_done:,}"
        fix = "raise it, or start a new run.dir from its weights with checkpoint.resume=PATH "
        raise RequestError(Problem(key, cause, fix + "checkpoint.weights_only=true"))
    return steps_done + left


def own_batch_problems(config: Config, has_dataset: bool) -> Iterator[Problem]:
    if (key := uncounted_key(config)) and not has_dataset:
        cause = "the config names no data, and the batches that a script makes cannot be counted beforehand"
        yield Problem(key, cause, "use train.steps, or set data.path")


def _done(config: Config, dataset: Dataset) -> tuple[int, int]:
    """The steps and the samples that the run goes on from."""
    start = find_start(config)
    if not start.paths or start.weights_only:
        return 0, 0
    checkpoint = start.open_newest()
    return checkpoint.step, counters_for(checkpoint, config, dataset.fingerprint)["samples"]
