"""RUN_DIR/data.json: the data as a launch checked it. A queued job or a later point of a sweep may start days after."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path

from launcher.config import Config
from launcher.errors import Problem, RequestError
from launcher.run.folder import DATA, write_json

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedData:
    vocab_size: int
    training: str
    validation: str | None
    """The fingerprints of the two streams."""


def data_now(config: Config, vocab_size: int) -> CheckedData | None:
    """None where the config names no files. Rows from the user's code can change unseen."""
    from launcher.data import open_dataset, open_validation

    if not (config.data.path or config.data.mixture):
        return None
    training, validation = open_dataset(config, vocab_size), open_validation(config, vocab_size)
    return CheckedData(vocab_size, training.fingerprint, validation.fingerprint if validation else None)


def save_checked(folder: Path, data: CheckedData | None) -> None:
    earlier = read_checked(folder)
    if data and earlier and None not in (data.validation, earlier.validation) and data.validation != earlier.validation:
        _log.warning("the validation data has changed since this run last started, so its losses cannot be compared")
    write_json(folder / DATA, asdict(data) if data else None)


def read_checked(folder: Path) -> CheckedData | None:
    try:
        return CheckedData(**json.loads((folder / DATA).read_text()))
    except (OSError, ValueError, TypeError):
        return None


def what_changed(config: Config, checked: CheckedData) -> str | None:
    """The path whose tokens are no longer those that were checked."""
    now, data = data_now(config, checked.vocab_size), config.data
    if now is None or now == checked:
        return None
    return data.validation_path if now.training == checked.training else data.path or "data.mixture"


def check_unchanged(config: Config, folder: Path) -> None:
    checked = read_checked(folder)
    if checked and not config.checkpoint.restart_data and (path := what_changed(config, checked)):
        cause = f"{path} gives other tokens than when this run was launched"
        raise RequestError(Problem("data", cause, "restore the data and the tokenizer, or launch the run again"))
