"""Count the steps before launch, so that every rank and every restart follows one schedule."""

import logging

from launcher.cluster.launch import Learnt
from launcher.config import Config
from launcher.config.changes import value_of
from launcher.config.length import in_steps, uncounted_key
from launcher.data import open_dataset
from launcher.tables import plural
from launcher.training.length import count_steps

_log = logging.getLogger(__name__)


def learn_steps(config: Config, vocab_size: int) -> Learnt:
    """`train.steps` in place of `train.epochs` or `train.tokens`. Empty if the request has neither."""
    if (key := uncounted_key(config)) is None:
        return {}
    steps = count_steps(config, open_dataset(config, vocab_size))
    _log.info("%s=%s makes %s", key, value_of(config, key), plural(steps, "step"))
    return in_steps(steps)
