"""Say what a start does with the checkpoints and the history that it finds, and what it changes."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from launcher.checkpoint import Checkpoint, folders
from launcher.checkpoint.rollback import is_repeated
from launcher.checkpoint.start import find_start
from launcher.cluster.launch import Learnt
from launcher.config import Config, thaw
from launcher.config.changes import changed, flattened
from launcher.config.length import uncounted_key
from launcher.config.values import build_config
from launcher.errors import RequestError
from launcher.optim.schedule import learning_rate
from launcher.run.folder import CONFIG, METRICS, folder_of
from launcher.run.history import REPLACED, last_metrics

_log = logging.getLogger(__name__)
# They say where this start begins. A checkpoint has the adapter's own LoRA settings, and a change to those is refused.
_NOT_SETTINGS = ("run.dir", "checkpoint.resume", "checkpoint.rollback", "checkpoint.weights_only", "model.lora.")


def spent_rollback(asked: Config, run_dir: Path) -> Learnt:
    """`checkpoint.rollback` as null, if this request has been carried out before."""
    if asked.checkpoint.rollback is None or not is_repeated(asked, run_dir):
        return {}
    again = "to do it again, change a setting outside cluster, or remove checkpoints/.rollback"
    _log.warning("this very request has rolled the run back before, so it goes on from its newest step; %s", again)
    return {"checkpoint.rollback": None}


def describe_start(config: Config) -> None:
    start, run_dir, resume = find_start(config), folder_of(config), config.checkpoint.resume
    checkpoint = start.open_newest() if start.paths else None
    if checkpoint and start.is_own and resume not in ("auto", None):
        _say_passed_over(Path(str(resume)).expanduser().resolve(), checkpoint, config)
    if start.weights_only:
        checkpoint = None
    step, logged = checkpoint.step if checkpoint else 0, last_metrics(run_dir).get("step", 0)
    if logged > step and not start.is_own:
        found = f"{run_dir} has logged {logged} steps and has no checkpoint, so this run starts at step {step + 1}"
        _log.warning("%s. The lines after step %d move from %s to %s", found, step, METRICS, REPLACED)
    elif logged > step:
        _log.info("steps %d to %d are taken again, and their lines move to %s", step + 1, logged, REPLACED)
    if checkpoint and checkpoint.metadata.config and (changes := list(_changes(checkpoint, config, start.is_own))):
        _log.info("%s", "\n  ".join([f"settings that differ from those of {checkpoint.path.name}:", *changes]))


def _say_passed_over(named: Path, checkpoint: Checkpoint, config: Config) -> None:
    own = checkpoint.path.parent.resolve()
    if named in (own, own.parent, checkpoint.path.resolve()) and not config.checkpoint.weights_only:
        return
    how = "To start from it, set another run.dir"
    if named in folders.published(own) and not config.checkpoint.weights_only:
        how = f"To go back to it, use checkpoint.rollback={folders.step_of(named)}"
    passed_over = f"checkpoint.resume={config.checkpoint.resume} is passed over"
    _log.warning("%s, since the run has its own %s. %s", passed_over, checkpoint.path, how)


def _config_of(checkpoint: Checkpoint, config: Config, is_own: bool) -> Config:
    """As it was launched. Ranks lengthen `cluster.timeout`, and a script may choose the model and the degrees."""
    saved = build_config(checkpoint.metadata.config, problems=[])  # Keys that an earlier release lacked get defaults.
    launched = config
    with suppress(RequestError):
        launched = thaw(folder_of(config) / CONFIG) if is_own else config
    if saved.script:
        saved = replace(saved, model=launched.model, parallel=launched.parallel)
    return changed(saved, {"cluster.timeout": launched.cluster.timeout})


def _changes(checkpoint: Checkpoint, config: Config, is_own: bool) -> Iterator[str]:
    earlier = _config_of(checkpoint, config, is_own)
    before, now = _settings(earlier), _settings(config)
    differing = [key for key in now | before if before.get(key) != now.get(key) and not key.startswith(_NOT_SETTINGS)]
    for key in differing:
        if key == "cluster.setup":  # Shell lines often export tokens.
            yield f"{key} has changed"
        else:
            yield f"{key}: {before.get(key, 'unset')} -> {now.get(key, 'unset')}"
    step = checkpoint.step + 1
    if differing and not uncounted_key(config) and step <= config.train.steps:
        rate, was = learning_rate(config, step), learning_rate(earlier, min(step, earlier.train.steps))
        then = "it would have been" if step <= earlier.train.steps else "the run ended at"
        comparison = "as before" if rate == was else f"where {then} {was:.4g}"
        yield f"the learning rate of step {step} is {rate:.4g}, {comparison}"


def _settings(config: Config) -> dict[str, str]:
    values = flattened(json.loads(json.dumps(asdict(config), default=str)))
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
